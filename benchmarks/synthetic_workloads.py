"""Workloads for models with random weights: distinct crops of the demo images, and questions of random letters."""

import json
import random
import string
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import Workload
from PIL import Image

import eyechart

# Qwen2.5-VL gives these sizes 378 to 486 tokens, 432 on average.
IMAGE_WIDTHS = range(600, 751, 10)
IMAGE_HEIGHT = 500
MAX_TOKENS = 16
GOLDEN_RATIO = (1 + 5**0.5) / 2


def write_questions(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_reply_lengths(count, min_length, max_length):
    """Return log-uniform lengths in a low-discrepancy order, so that every prefix has the same distribution."""
    quantiles = [index * GOLDEN_RATIO % 1 for index in range(count)]
    return [round(min_length * (max_length / min_length) ** quantile) for quantile in quantiles]


class SyntheticWorkloads:
    """An image and its questions depend only on the image's index. Images are written to `directory` once."""

    def __init__(self, directory):
        self._directory = directory.absolute() / "synthetic"
        self._directory.mkdir(parents=True, exist_ok=True)
        source_paths = sorted((Path(eyechart.__file__).parent / "demo_data").glob("*.jpg"))
        self._source_images = [Image.open(path).convert("RGB") for path in source_paths]
        self._template_path = self._directory / "wording.toml"
        self._template_path.write_text('[native]\nshort = "."')

    def create_workload(self, image_indices, questions_per_image, reply_lengths=None):
        """`reply_lengths` has one `max_tokens` for each image; by default all are MAX_TOKENS."""
        with ThreadPoolExecutor() as pool:
            image_paths = list(pool.map(self._ensure_image, image_indices))
        rows = []
        for image_index, image_path in zip(image_indices, image_paths, strict=True):
            rng = random.Random(image_index)
            # Each question starts with a different letter, so the prompts of an image diverge directly after it.
            for letter in string.ascii_lowercase[:questions_per_image]:
                # With the template's suffix, a prompt has about 47 tokens after the image.
                question = letter + "".join(rng.choices("abcdfghi", k=rng.randint(16, 46)))
                rows.append({"id": f"{image_index}{letter}", "images": [image_path], "question": question})
        path = self._directory / f"questions-{image_indices[0]}-{len(image_paths)}-{questions_per_image}.jsonl"
        settings = {"wording": self._template_path, "max_tokens": MAX_TOKENS}
        lengths_by_image = dict(zip(image_paths, reply_lengths, strict=True)) if reply_lengths else {}
        return Workload(write_questions(path, rows), settings, lengths_by_image)

    def _ensure_image(self, index):
        path = self._directory / f"{index}.jpg"
        if not path.exists():
            rng = random.Random(index)
            source = rng.choice(self._source_images)
            left, top, right, bottom = (rng.uniform(0, 60) for _ in range(4))
            box = (left, top, source.width - right, source.height - bottom)
            image = source.resize((rng.choice(IMAGE_WIDTHS), IMAGE_HEIGHT), Image.Resampling.BILINEAR, box)
            temporary_path = path.with_suffix(".partial")
            image.save(temporary_path, "JPEG")
            temporary_path.rename(path)
        return str(path)
