"""The writer of the native format. The writers in `recipes` override its paths and rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from msgspec.json import encode

from eyechart.building.config import TaskConfig
from eyechart.building.entities import Entity
from eyechart.building.generator import GOLD_ROLE, GeneratedQuestion
from eyechart.scoring.metrics.distractors import OPTION_ROLES_KEY
from eyechart.types import LETTERS


@dataclass(kw_only=True)
class NativeWriter:
    directory: Path
    dataset: str
    entity_tag: str
    languages: Sequence[str]
    translated_texts: dict[str, set[str]]  # by language
    image_names: dict[str, str] = field(default_factory=dict)  # absolute path -> name in the questions
    _counts: Counter[str] = field(default_factory=Counter)  # numbers the rows or files that share a name

    image_root = ""  # the subdirectory that image names are relative to
    needs_images_flag = False  # whether `run` needs the output directory as --images

    def make_image_name(self, entity: Entity, file_name: str) -> str:
        return f"images/{file_name}"

    def prepare_task(self, task: TaskConfig) -> bool:
        """Adapt `task` and return whether the format supports it. Raises InputError for unsupported languages."""
        return True

    def write_questions(self, task: TaskConfig, questions: Iterable[GeneratedQuestion]) -> None:
        prefix = "/".join(dict.fromkeys([task.name, task.subject, task.kind])) if task.field_type else task.name
        with self._open_for_append("questions.jsonl") as file:
            for question in questions:
                base_id = f"{prefix}/{self._counts[prefix]}"
                self._counts[prefix] += 1
                for index, language in enumerate(self.languages):
                    row = {"id": f"{base_id}/{language}", **self._make_row(task, question, index)}
                    file.write(encode(row) + b"\n")

    def _make_row(self, task: TaskConfig, question: GeneratedQuestion, language_index: int) -> dict[str, Any]:
        language = self.languages[language_index]
        tags = {"task": task.name, **task.tags, "lang": language, self.entity_tag: question.entity.key}
        texts = [value.texts[language_index] for value in question.options]
        roles = question.roles
        image_name = self.image_names[question.image_path]
        row: dict[str, Any] = {"images": [image_name], "question": format_stem(question, language_index)}
        if task.kind == "image_choice":
            row["images"] = [self.image_names[path] for path in question.option_images]
            texts = [f"<image {index + 1}>" for index in range(len(texts))]
        if task.kind == "short":
            row["answer"] = texts if len(texts) > 1 else texts[0]
            row["vocabulary"] = f"{self.dataset}/{task.subject}/{language}"
        elif task.kind in ("yesno", "pair"):
            row["answer"] = get_yes_no_answer(question)
            if roles != [GOLD_ROLE]:
                tags["distractor"] = roles[0]
        else:
            row |= {"options": texts, "answer": LETTERS[roles.index(GOLD_ROLE)], OPTION_ROLES_KEY: roles}
        if self._is_translated(task, question, language_index):
            tags["translated"] = "by machine"
        return row | {"cluster": image_name, "tags": tags}

    def _is_translated(self, task: TaskConfig, question: GeneratedQuestion, language_index: int) -> bool:
        language = self.languages[language_index]
        if language not in self.translated_texts:
            return False
        values = question.context + ([question.gold] if question.option_images else question.options)
        texts = task.get_templates(language) + [value.texts[language_index] for value in values]
        return not self.translated_texts[language].isdisjoint(texts)

    def _open_for_append(self, name: str) -> BinaryIO:
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab")


def format_stem(question: GeneratedQuestion, language_index: int) -> str:
    value = question.gold if question.option_images else question.options[0]
    return question.stems[language_index].replace("{value}", value.texts[language_index])


def get_yes_no_answer(question: GeneratedQuestion) -> str:
    return "yes" if question.roles == [GOLD_ROLE] else "no"
