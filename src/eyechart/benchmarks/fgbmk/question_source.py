"""Detection of a row's task, data set and level. No field has them, so they come from the file's path or content."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from eyechart.benchmarks.fgbmk.attributes import detect_attribute
from eyechart.benchmarks.fgbmk.rows import Row
from eyechart.types import TAXONOMIC_RANKS

GRANULARITY = "granularity"
KNOWLEDGE_BIAS = "knowledge_bias"
ATTRIBUTES = "attributes"


# The image names of each published data set. No name matches two patterns.
IMAGE_NAME_PATTERNS = {
    "aircraft": r"images/\d{7}\.",
    "cub": r"images/\d{3}\.[^/]+/",
    "deepfashion": r"img/[^/]+/img_\d+\.",
    "flowers102": r"jpg/image_\d{5}\.",
    "food101": r"images/[a-z_]+/\d+\.",
    "iNat2021": r"val/\d{5}_",
    "mtarsi": r"(?P<directory>[^/]+)/(?P=directory)_\d+\.",
    "stanfordcar": r"car_ims/",
    "stanforddog": r"images/n\d{8}-",
    "vegfru": r"(?:veg200|fru92)_images/",
}
_IMAGE_NAME = re.compile("|".join(f"(?P<{dataset}>{pattern})" for dataset, pattern in IMAGE_NAME_PATTERNS.items()))
_LEVEL_WORDS = {level: level for level in TAXONOMIC_RANKS} | {
    "classes": "class",
    "genera": "genus",
    "fine-grained": "species",
}
_LEVEL_PATTERN = re.compile(rf"\b(?:{'|'.join(_LEVEL_WORDS)})\b")


class QuestionSource(NamedTuple):
    """An empty field is unknown."""

    task: str = ""
    dataset: str = ""
    level: str = ""

    def fill_from_row(self, image: str, prompt: str, category: str) -> QuestionSource:
        """Return a copy whose unknown fields are inferred from a row's content."""
        if all(self):
            return self
        dataset = self.dataset or detect_dataset(image) or "other"
        level = self.level or _detect_level(prompt)
        if not self.task and level is None and detect_attribute(prompt, category):
            return QuestionSource(ATTRIBUTES, dataset, "attribute")
        return QuestionSource(self.task or GRANULARITY, dataset, level or "species")


def _detect_level(prompt: str) -> str | None:
    match = _LEVEL_PATTERN.search(prompt)
    return match and _LEVEL_WORDS[match[0]]


def detect_dataset(image: str) -> str | None:
    match = _IMAGE_NAME.match(image.replace("\\", "/"))
    return match and match.lastgroup


def parse_source_path(path: Path) -> tuple[QuestionSource, Path | None]:
    """Return the source that the file's directories imply, and its data set's directory. Tasks match by prefix."""
    grandparent, parent, directory = ("", "", "", *path.absolute().parent.parts)[-3:]
    if grandparent.casefold().startswith("hierarchical_granularity"):
        return QuestionSource(GRANULARITY, parent, directory), path.absolute().parents[1]
    if parent.casefold().startswith("knowledge_bias"):
        return QuestionSource(KNOWLEDGE_BIAS, directory, "species"), path.absolute().parent
    if directory.casefold().startswith("attribute_recognition") or "attribute_questions" in directory + path.name:
        match = re.search(r"([^/]+)_attribute_questions", f"{directory}/{path.name}")
        return QuestionSource(ATTRIBUTES, match[1] if match else "cub", "attribute"), None
    return QuestionSource(), None


def detect_source(path: Path, first_rows: Sequence[Row]) -> QuestionSource:
    source, _ = parse_source_path(path)
    if not source.task and _is_knowledge_bias(first_rows):
        return QuestionSource(KNOWLEDGE_BIAS, level="species")
    return source


def _is_knowledge_bias(rows: Sequence[Row]) -> bool:
    """Only this task has two questions per image, all of them yes/no and at the species level."""
    return (
        all(str(row.gold).casefold() in ("yes", "no") for row in rows)
        and all(_detect_level(row.prompt or row.text or "") == "species" for row in rows)
        and len({row.image for row in rows}) < len({(row.image, row.question_id) for row in rows})
    )
