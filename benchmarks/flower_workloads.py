"""Workloads for real models, from the Flowers-102 data in EYECHART_TEST_DATA."""

import json
import os
import random
import tempfile
from pathlib import Path

from harness import Workload
from PIL import Image
from synthetic_workloads import MAX_TOKENS, write_questions

INSTRUCTION = (
    "You are a botanist who identifies flowers from photographs. Read the question and its five options, "
    "look closely at the picture, and choose the best option."
)
QUESTION_STEMS = (
    "Which flower is this?",
    "What is the species of this plant?",
    "Which name fits the flower in the photo?",
)
OPEN_QUESTIONS = (
    "Describe this picture in detail.",
    "Write a story about this flower.",
    "How would you paint this scene?",
)
SPECIES_DIRECTORY = "benchmark/human-oriented/hierarchical_granularity_recognition/flowers102/species"
DESCRIPTIONS = {
    "one": "FG-BMK flowers, 1 question per image",
    "three": "FG-BMK flowers, 3 questions per image",
    "ten": "10 five-option prompts per image, with a common instruction",
    "text_first": "3 questions per image, text before the image",
    "tiling": "The model's default tiling, 3 questions per image",
    "large_images": "12-megapixel images, 3 questions per image",
    "five_images": "Five images per question, sampled from eight",
    "context": "Chains of 3 in context mode",
    "long_replies": "Replies of up to 128 tokens, 3 questions per image",
}


class FlowerWorkloads:
    """No image appears in two workloads of one instance, so no run hits another run's cache."""

    def __init__(self, scratch_directory, seed, scale):
        self._scratch_directory = scratch_directory
        self._scale = scale
        self._rng = random.Random(seed)
        self._root = Path(os.environ["EYECHART_TEST_DATA"], "flowers102").absolute()
        self._class_names = (self._root / "benchmark/machine-oriented/flowers102/classes.txt").read_text().splitlines()
        self._unused_images = {str(path) for path in (self._root / "jpg").iterdir()}

    def create_workload(self, name):
        """`name` is a key of DESCRIPTIONS."""
        return getattr(self, f"_create_{name}")()

    def _create_one(self):
        return self._select_species_questions("*_choice.jsonl", 12)

    def _create_three(self):
        return self._select_species_questions("*.jsonl", 12)

    def _create_ten(self):
        return self._write_workload(self._make_rows(4, 10, INSTRUCTION + "\n{}"))

    def _create_text_first(self):
        return self._write_workload(self._make_rows(8, 3, "{}<image>"))

    def _create_tiling(self):
        return self._write_workload(self._make_rows(1, 3))

    def _create_large_images(self):
        rows = []
        for image_path in self._sample_images(self._scale_count(4)):
            large_path = str(self._scratch_directory / Path(image_path).name)
            Image.open(image_path).resize((4000, 3000)).save(large_path, quality=92)
            rows += [self._make_row([large_path]) for _ in range(3)]
        return self._write_workload(rows)

    def _create_five_images(self):
        image_paths = self._sample_images(8)
        rows = [self._make_row(self._rng.sample(image_paths, 5)) for _ in range(self._scale_count(4))]
        return self._write_workload(rows)

    def _create_context(self):
        rows = [row | {"chain": row["images"][0]} for row in self._make_rows(5, 3, "{}<image>")]
        return self._write_workload(rows, context_mode=True)

    def _create_long_replies(self):
        image_paths = self._sample_images(self._scale_count(3))
        rows = [{"images": [path], "question": question} for path in image_paths for question in OPEN_QUESTIONS]
        template_path = self._scratch_directory / "wording.toml"
        template_path.write_text('[native]\nshort = "Write at length."')
        return self._write_workload(rows, max_tokens=128, wording=template_path)

    def _scale_count(self, count):
        return max(round(count * self._scale), 1)

    def _sample_images(self, count, candidates=None):
        available_paths = self._unused_images if candidates is None else self._unused_images & candidates
        if count > len(available_paths):
            raise SystemExit(
                f"a workload needs {count} unused images and {len(available_paths)} remain; reduce --scale"
            )
        image_paths = self._rng.sample(sorted(available_paths), count)
        self._unused_images.difference_update(image_paths)
        return image_paths

    def _make_rows(self, image_count, questions_per_image, template="{}"):
        image_paths = self._sample_images(self._scale_count(image_count))
        return [self._make_row([path], template) for path in image_paths for _ in range(questions_per_image)]

    def _make_row(self, image_paths, template="{}"):
        question = template.format(self._rng.choice(QUESTION_STEMS))
        options = self._rng.sample(self._class_names, 5)
        return {"images": image_paths, "question": question, "options": options, "answer": "A"}

    def _write_workload(self, rows, **settings):
        directory = Path(tempfile.mkdtemp(dir=self._scratch_directory))
        return Workload(write_questions(directory / "questions.jsonl", rows), {"max_tokens": MAX_TOKENS} | settings)

    def _select_species_questions(self, pattern, image_count):
        """Copy the FG-BMK files that match `pattern`, with only the rows of a sample of unused images."""
        rows_by_file = {}
        for path in sorted((self._root / SPECIES_DIRECTORY).glob(pattern)):
            rows = map(json.loads, path.read_text().splitlines())
            rows_by_file[path.name] = {str(self._root / row["image"]): row for row in rows}
        candidates = set.intersection(*map(set, rows_by_file.values()))
        image_paths = self._sample_images(self._scale_count(image_count), candidates)
        directory = Path(tempfile.mkdtemp(dir=self._scratch_directory), SPECIES_DIRECTORY)
        directory.mkdir(parents=True)
        for file_name, rows_by_image in rows_by_file.items():
            write_questions(directory / file_name, [rows_by_image[path] for path in image_paths])
        return Workload(directory, {"images": self._root, "max_tokens": MAX_TOKENS})
