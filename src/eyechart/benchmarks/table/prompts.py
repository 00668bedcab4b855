"""Prompt templates for a table's questions, and placement of their images."""

import re
from collections.abc import Mapping, Sequence

from eyechart.errors import RowError
from eyechart.text import fill_template, is_chinese
from eyechart.types import (
    IMAGE_PLACEHOLDER,
    OPTION_PLACEHOLDER,
    Question,
    QuestionKind,
    fill_options,
    format_option_placeholders,
)

PROMPT_TEMPLATES = {
    "with_hint": "Hint: {hint}\n{question}",
    "with_hint_cn": "提示：{hint}\n{question}",
    "with_options": "{question}\n{options}",
    "with_instruction": "{question}\n{instruction}",
    "choice": "Answer with the letter of the right option.",
    "choice_cn": "请只回答正确选项的字母。",
    "multiselect": "One or more options may be correct. Answer with the letters of all the right options.",
    "multiselect_cn": "正确选项可能不止一个。请回答所有正确选项的字母。",
    "yesno": "Answer yes or no.",
    "yesno_cn": "请回答“是”或“否”。",
    "short": "Answer with a word or a short phrase.",
    "short_cn": "请用一个词或短语回答。",
    "lead": "Keep your earlier answers in mind.\n",
    "lead_cn": "请结合你之前的回答。\n",
}

# Answer instructions that a question may already contain.
_YES_NO_PATTERN = re.compile(r"\byes\W{1,3}(?:or\W{1,3})?no\b|是\W?(?:或者?|还是|/)\W?(?:否|不是)")
_KEYWORD_PATTERN = re.compile(r"answer|respond|reply|yes|答|是")  # a fast prefilter
_IMPERATIVE = (
    r"(?:^|[.?!:(\n]|please)\s{0,4}(?:(?:just|only|directly) )?(?:answer|respond|reply|give|provide)\b[^.?\n]{0,80}"
)
_LETTER_PATTERN = re.compile(rf"{_IMPERATIVE}\bletter\b|答[^。？\n]{{0,20}}字母|字母[^。？\n]{{0,4}}答")
_SEVERAL_PATTERN = re.compile(r"all that apply|one or more|more than one|多选|不定项")
_SHORT_ANSWER_PATTERN = re.compile(
    rf"{_IMPERATIVE}\b(?:words?|phrase|number|integer|brief(?:ly)?|concise(?:ly)?|short)\b"
    r"|(?:词|短语|数字|简短|简要)[^。？\n]{0,4}[回作]答"
)
_MARKER_PATTERN = re.compile(r"<image(?:[ _]?(\d{1,3}))?>")


class PromptFormatter:
    """Formats prompts from PROMPT_TEMPLATES and the user's `overrides`, in the language of the question."""

    def __init__(self, overrides: Mapping[str, str]) -> None:
        self._templates = {**PROMPT_TEMPLATES, **overrides}
        self._segment_cache: dict[tuple[int, str], list[str]] = {}

    def get_context_prefix(self, text: str) -> str:
        return self._templates["lead_cn" if is_chinese(text) else "lead"]

    def format_prompt(self, text: str, hint: str, kind: QuestionKind, option_count: int) -> str:
        """Return `text` with `hint`, `option_count` option placeholders and, unless it has one, an instruction."""
        suffix = "_cn" if is_chinese(text) else ""
        if hint:
            text = fill_template(self._templates["with_hint" + suffix], hint=hint, question=text)
        instruction = "" if _has_instruction(text.lower(), kind) else self._templates[kind + suffix]
        key = option_count, instruction
        if key not in self._segment_cache:
            self._segment_cache[key] = self._build_template(option_count, instruction).split("{question}")
        prompt = text.join(self._segment_cache[key])
        return prompt if text else prompt.lstrip()

    def _build_template(self, option_count: int, instruction: str) -> str:
        template = "{question}"
        if option_count:
            template = fill_template(self._templates["with_options"], options=format_option_placeholders(option_count))
        if instruction:
            template = fill_template(self._templates["with_instruction"], question=template, instruction=instruction)
        return template


def has_yes_no_instruction(text: str) -> bool:
    return bool(_YES_NO_PATTERN.search(text.lower()))


def _has_instruction(lowercase_text: str, kind: QuestionKind) -> bool:
    if not _KEYWORD_PATTERN.search(lowercase_text):
        return False
    if kind == "multiselect":
        return bool(_LETTER_PATTERN.search(lowercase_text) and _SEVERAL_PATTERN.search(lowercase_text))
    if kind == "choice":
        return bool(_LETTER_PATTERN.search(lowercase_text))
    return bool(_SHORT_ANSWER_PATTERN.search(lowercase_text) or _YES_NO_PATTERN.search(lowercase_text))


def attach_images(question: Question, images: Sequence[str], only_marked: bool) -> None:
    """Set `question.images`, and replace the markers <image> and <image N> with placeholders.

    Unmarked images come first, or are dropped if `only_marked` is set and all markers are numbered.
    """
    options_have_markers = "<image" in "".join(question.options) and any(map(_MARKER_PATTERN.search, question.options))
    if not options_have_markers and not ("<image" in question.prompt and _MARKER_PATTERN.search(question.prompt)):
        question.images = tuple(filter(None, images))
        return
    # Image placeholders cannot be reordered, so options that contain one are fixed in the prompt.
    prompt = fill_options(question.prompt, question.options) if options_have_markers else question.prompt
    numbers = _MARKER_PATTERN.findall(prompt)
    if numbers == [""] and any(images):  # a single <image> expands to all images
        question.images = tuple(filter(None, images))
        question.prompt = _MARKER_PATTERN.sub(IMAGE_PLACEHOLDER * len(question.images), prompt)
        return
    indices = [int(number) - 1 if number else index for index, number in enumerate(numbers)]
    for index in indices:
        if not 0 <= index < len(images) or not images[index]:
            raise RowError(f"the text refers to image {index + 1}, but the row has no such image")
    excluded_indices = range(len(images)) if only_marked and all(numbers) else set(indices)
    leading_images = [image for index, image in enumerate(images) if image and index not in excluded_indices]
    question.images = (*leading_images, *(images[index] for index in indices))
    options_are_last = options_have_markers and "<image" not in question.prompt.partition(OPTION_PLACEHOLDER)[2]
    if options_are_last and all(map(_MARKER_PATTERN.fullmatch, question.options)):
        question.option_style = "images"
        question.options = ("",) * len(question.options)
    question.prompt = IMAGE_PLACEHOLDER * len(leading_images) + _MARKER_PATTERN.sub(IMAGE_PLACEHOLDER, prompt)
