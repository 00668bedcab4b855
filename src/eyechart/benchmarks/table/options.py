"""Parsing of options from a cell or from the question text."""

import re
from collections.abc import Sequence
from typing import Any

from eyechart.datasets.cells import format_metadata_cell, format_value, get_cell_text, parse_cell
from eyechart.errors import RowError
from eyechart.types import LETTERS, OPTION_PLACEHOLDER

_LABEL_PATTERN = re.compile(r"(?<![A-Za-z0-9])([(（]?)([A-Z])([.:](?=\s|[^\x00-\x7f])|[)）、．：])[ \t]*")
_LABEL_B_PATTERN = re.compile(r"B[.:)）、．：]")
_INSTRUCTION_PATTERN = re.compile(r"\s(?:Please|Answer|Respond|Reply|Select|Choose)\s|请(?:直接|只|仅)?(?:回答|选择)")
_SEPARATORS = " \t\n,;，；"


def parse_options(cell: Any) -> list[str]:
    """Return the options of a list, an object keyed by letter, or labeled text. Missing options are empty."""
    value = parse_cell(cell)
    if type(value) is dict:
        by_letter = {str(key).strip().upper(): option for key, option in value.items()}
        if not set(by_letter) <= set(LETTERS):
            raise RowError(f"the keys of the options must be letters, not {format_value(list(value))}")
        return [get_cell_text(by_letter.get(letter)) for letter in LETTERS]
    if type(value) is list:
        return _strip_labels([get_cell_text(option) for option in value])
    text = format_metadata_cell(cell)
    if not text:
        return []
    if inline := extract_inline_options(text):
        return inline[1]
    raise RowError(f'the options must be a list such as ["rose", "iris"], not {format_value(text)}')


def _strip_labels(options: list[str]) -> list[str]:
    """Remove the labels of "A. rose", "B. iris", since the prompt adds labels."""
    if len(options) < 2 or "B" not in options[1][:2]:
        return options
    texts = [
        option[label.end() :]
        for letter, option in zip(LETTERS, options, strict=False)
        if (label := _LABEL_PATTERN.match(option)) and label[2] == letter
    ]
    return texts if len(texts) == len(options) and all(texts) else options


def extract_inline_options(text: str) -> tuple[str, list[str]] | None:
    """Return `text` with a placeholder for each labeled option, and the options. `fill_options` is the inverse."""
    if not _LABEL_B_PATTERN.search(text):
        return None
    all_labels = list(_LABEL_PATTERN.finditer(text))
    line_labels = [label for label in all_labels if _get_previous_character(label) in ("", "\n")]
    labels = _find_last_sequence(line_labels) or _find_last_sequence(all_labels)
    if not labels:
        return None
    last_line = text[labels[-1].end() :].partition("\n")[0]
    last_end = labels[-1].end() + len(_INSTRUCTION_PATTERN.split(last_line, maxsplit=1)[0])
    segments, options = [], []
    offset = 0
    for label, end in zip(labels, [*(label.start() for label in labels[1:]), last_end], strict=True):
        options.append(text[label.end() : end].rstrip(_SEPARATORS))
        segments.append(text[offset : label.end()])
        offset = label.end() + len(options[-1])
    return (OPTION_PLACEHOLDER.join([*segments, text[offset:]]), options) if all(options) else None


def _get_previous_character(label: re.Match[str]) -> str:
    return label.string[max(label.start() - 40, 0) : label.start()].rstrip(" \t")[-1:]


def _find_last_sequence(labels: Sequence[re.Match[str]]) -> list[re.Match[str]]:
    """Find labels A, B, ... of one style. A must start a line or a sentence, which excludes `at point A.`"""
    last: list[re.Match[str]] = []
    current: list[re.Match[str]] = []
    for label in labels:
        if label[2] == "A" and _get_previous_character(label) in "\n?:.!？：。":
            current = [label]
        elif current and LETTERS.index(label[2]) == len(current) and label.group(1, 3) == current[0].group(1, 3):
            current.append(label)
            last = current
    return last
