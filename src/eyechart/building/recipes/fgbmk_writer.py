"""The writer of FG-BMK's file layout."""

from collections.abc import Iterable
from typing import Any

from msgspec.json import encode

from eyechart.benchmarks.result_files import sanitize_file_name
from eyechart.building.config import TaskConfig
from eyechart.building.generator import GOLD_ROLE, GeneratedQuestion
from eyechart.building.writer import NativeWriter, format_stem, get_yes_no_answer
from eyechart.errors import InputError
from eyechart.scoring.metrics.distractors import OPTION_ROLES_KEY


class FgbmkWriter(NativeWriter):
    needs_images_flag = True

    def prepare_task(self, task: TaskConfig) -> bool:
        if len(self.languages) > 1:
            raise InputError("FG-BMK's format supports one language; select it with --lang")
        return task.kind != "image_choice"

    def write_questions(self, task: TaskConfig, questions: Iterable[GeneratedQuestion]) -> None:
        file_name = f"human-oriented/{self._get_file_name(task)}"
        lines = (self._encode_line(task, question, file_name) for question in questions)
        if first_line := next(lines, None):  # do not create an empty file
            with self._open_for_append(file_name) as file:
                file.write(first_line)
                file.writelines(lines)

    def _get_file_name(self, task: TaskConfig) -> str:
        dataset = sanitize_file_name(self.dataset)
        if task.kind == "pair":
            return f"knowledge_bias_estimination/{dataset}/questions_true_false_all_class.jsonl"  # FG-BMK's spelling
        if task.field_type == "attribute":
            return f"attribute_recognition/{dataset}_attribute_questions.jsonl"
        level = sanitize_file_name(task.subject)
        kind = {"yesno": "true_false", "short": "short_answer"}.get(task.kind, task.kind)
        return f"hierarchical_granularity_recognition/{dataset}/{level}/{level}_question_{kind}.jsonl"

    def _encode_line(self, task: TaskConfig, question: GeneratedQuestion, file_name: str) -> bytes:
        self._counts[file_name] += 1
        extra: dict[str, Any] = {"machine_translated": True} if self._is_translated(task, question, 0) else {}
        if task.kind == "choice":
            names = [value.texts[0].replace('"', "″") for value in question.options]  # the format cannot escape quotes
            options = ", ".join(f'"{name}"' for name in names)
            instruction = f"Pick from the following options: {options}. Reply with that name alone."
            gold = names[question.roles.index(GOLD_ROLE)]
            extra[OPTION_ROLES_KEY] = question.roles
        elif task.kind == "short":
            instruction = "Reply with the name alone."
            gold = question.gold.texts[0]
        else:
            instruction = "Reply with yes or no."
            gold = get_yes_no_answer(question)
        row = {
            "question_id": self._counts[file_name],
            "image": self.image_names[question.image_path],
            "text": f"{format_stem(question, 0)} {instruction}",
            "class": gold,
            "category": task.subject if task.field_type == "attribute" else question.gold.texts[0],
        }
        return encode(row | extra) + b"\n"
