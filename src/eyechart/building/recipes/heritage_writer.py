"""The writer of ChinaHeritaQA's file layout."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from eyechart.benchmarks.result_files import sanitize_file_name
from eyechart.building.config import TaskConfig
from eyechart.building.entities import Entity
from eyechart.building.generator import GOLD_ROLE, GeneratedQuestion
from eyechart.building.writer import NativeWriter
from eyechart.errors import InputError
from eyechart.scoring.metrics.distractors import OPTION_ROLES_KEY

_INSTRUCTIONS = {
    "cn": "请选出正确的选项，只回答它的字母。\n",
    "en": "Pick the right option, and reply with its letter alone.\n",
}


class HeritageWriter(NativeWriter):
    image_root = "Images"

    def make_image_name(self, entity: Entity, file_name: str) -> str:
        """The format identifies an image's site by its directory. Models never see the path."""
        return f"{'worlds_data' if entity.source else 'Image_data'}/{sanitize_file_name(entity.key)}/{file_name}"

    def prepare_task(self, task: TaskConfig) -> bool:
        if sorted(self.languages) != ["cn", "en"]:
            raise InputError("ChinaHeritaQA's format needs exactly the languages cn and en; use --lang cn --lang en")
        task.templates = {code: task.get_templates(code)[:1] for code in task.templates}  # a file has one template
        return task.kind in ("choice", "image_choice") and not task.get_placeholders()

    def write_questions(self, task: TaskConfig, questions: Iterable[GeneratedQuestion]) -> None:
        entries = [Raw(encode(self._make_entry(task, question, index))) for index, question in enumerate(questions)]
        if not entries:
            return
        stems = [task.get_templates(language)[0].replace("{value}", "{name}") for language in self.languages]
        info = {
            "question_type": {"cn": "单选", "en": "Single choice"},
            "question_content": self._key_by_language(stems),
            "is_img_in_question": task.kind != "image_choice",
            "options_INFO": entries,
        }
        name = sanitize_file_name(f"{task.name}_{task.subject}" if task.field_type else task.name)
        self._counts[name.casefold()] += 1
        file_count = self._counts[name.casefold()]
        suffix = f"_{file_count}" if file_count > 1 else ""
        with self._open_for_append(f"quesion_info/{name}{suffix}.json") as file:  # the format's spelling
            file.write(encode({"promote": _INSTRUCTIONS, "question_info": info}) + b"\n")

    def _make_entry(self, task: TaskConfig, question: GeneratedQuestion, index: int) -> dict[str, Any]:
        entry: dict[str, Any] = {"index": index}
        urls: Sequence[str | None] = [None] * len(question.options)
        if question.option_images:
            entry["Name"] = self._key_by_language(question.gold.texts)
            urls = [f"./{self.image_names[path]}" for path in question.option_images]
        else:
            entry["img_url"] = f"./{self.image_names[question.image_path]}"
        entry["options"] = [
            {"text": self._key_by_language(value.texts), "img_url": url, "is_true": role == GOLD_ROLE}
            for value, url, role in zip(question.options, urls, question.roles, strict=True)
        ]
        entry[OPTION_ROLES_KEY] = question.roles
        languages = [code for index, code in enumerate(self.languages) if self._is_translated(task, question, index)]
        if languages:
            entry["machine_translated"] = languages
        return entry

    def _key_by_language(self, texts: Sequence[str]) -> dict[str, str]:
        return dict(sorted(zip(self.languages, texts, strict=True)))
