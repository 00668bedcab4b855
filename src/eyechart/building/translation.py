"""Machine translation of the field values and templates that lack a language."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from eyechart.building.config import PLACEHOLDER, TaskConfig
from eyechart.building.entities import SourceData, clean_text, get_text
from eyechart.config.build import BuildSettings
from eyechart.config.model import ClientSettings
from eyechart.datasets.columns import normalize_column_name
from eyechart.errors import InputError, ModelError, format_list
from eyechart.models.session import ModelSession
from eyechart.text import split_reasoning
from eyechart.types import Message, Reply, Request, SamplingParams

logger = logging.getLogger(__name__)

_LANGUAGE_NAMES = {
    **dict.fromkeys(("cn", "zh"), "Simplified Chinese"),
    "en": "English",
    "fr": "French",
    "de": "German",
    "es": "Spanish",
    "it": "Italian",
    "pt": "Portuguese",
    "ja": "Japanese",
    "ko": "Korean",
    "ru": "Russian",
    "ar": "Arabic",
    "hi": "Hindi",
    "nl": "Dutch",
}
_PROMPT = "Translate the text below from {source} into {target}.{note} Reply with the translation alone.\n\n{text}"
_PLACEHOLDER_NOTE = " Copy each word in curly braces as it is, with its braces."

Translations = dict[str, dict[str, str]]  # target language -> source text -> translation


class _Job(NamedTuple):
    source_language: str
    text: str
    target_language: str


def fill_missing_languages(
    data: SourceData, languages: Sequence[str], settings: BuildSettings
) -> tuple[str, Translations]:
    """Update `data` in place through the model `settings.translate`. Return its name and its translations."""
    names = [name for task in data.tasks for name in (task.field, *task.get_placeholders())]
    fields = dict.fromkeys(map(normalize_column_name, names))
    texts = [text for entity in data.entities for field in fields for text in entity.fields.get(field, ())]
    missing_texts = [(text, code) for text in texts for code in languages if not get_text(text, code)]
    missing_templates = [(task, code) for task in data.tasks for code in languages if not task.get_templates(code)]
    text_jobs = [_Job(*next(iter(text.items())), language) for text, language in missing_texts]
    template_jobs = [job for task, language in missing_templates for job in _make_template_jobs(task, language)]
    model_name, translations = _run_jobs(list(dict.fromkeys(text_jobs + template_jobs)), settings)

    for (text, language), job in zip(missing_texts, text_jobs, strict=True):
        if translation := translations.get(language, {}).get(job.text):
            text[language] = translation
    for task, language in missing_templates:
        sources = [job.text for job in _make_template_jobs(task, language)]
        task.templates[language] = list(filter(None, map(translations.get(language, {}).get, sources)))
        if not task.templates[language]:
            message = f"{model_name} returned no usable translation of {sources[0]!r}"
            raise InputError(f"{message}; set ask.{language} in the recipe")
    return model_name, translations


def _make_template_jobs(task: TaskConfig, language: str) -> list[_Job]:
    source_language = next(filter(task.get_templates, task.templates))
    return [_Job(source_language, template, language) for template in task.get_templates(source_language)]


def _run_jobs(jobs: list[_Job], settings: BuildSettings) -> tuple[str, Translations]:
    requests = []
    for job in jobs:
        prompt = _PROMPT.format(
            source=_LANGUAGE_NAMES.get(job.source_language, job.source_language),
            target=_LANGUAGE_NAMES.get(job.target_language, job.target_language),
            note=_PLACEHOLDER_NOTE if PLACEHOLDER.search(job.text) else "",
            text=job.text,
        )
        requests.append(Request((Message("user", (prompt,)),), SamplingParams(settings.max_tokens)))
    with ModelSession() as session:
        client = session.open_client(settings.translate, ClientSettings.from_settings(settings))
        with session.show_progress(len(requests)):
            replies = client.get_replies(requests)
    if errors := [reply.error for reply in replies if reply.error]:
        message = f"{len(errors):,} texts were not translated ({client.error or errors[0]})"
        raise ModelError(f"{message}; build again to retry only those")
    translations: Translations = {}
    rejected_texts = []
    for job, reply in zip(jobs, replies, strict=True):
        if translation := _parse_translation(reply, job.text):
            translations.setdefault(job.target_language, {})[job.text] = translation
        else:
            rejected_texts.append(repr(job.text))
    if rejected_texts:
        message = "Ignored the translations of %s: empty, truncated, multiline or with other placeholders."
        logger.warning(message, format_list(rejected_texts, 3))
    return client.name, translations


def _parse_translation(reply: Reply, source_text: str) -> str | None:
    answer = split_reasoning(reply.text)[1].strip()
    if reply.finish_reason == "length" or "\n" in answer:
        return None
    translation = clean_text(answer if source_text[0] in '"“' else answer.strip('"“”'))
    return translation if sorted(PLACEHOLDER.findall(translation)) == sorted(PLACEHOLDER.findall(source_text)) else None
