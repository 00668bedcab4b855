"""The row schema of FG-BMK's question and answer files, which differ only in the meaning of `text`."""

import re
from pathlib import Path

from msgspec import Struct


class Row(Struct, kw_only=True, gc=False, rename={"gold": "class"}):
    question_id: int | str
    image: str
    text: str | None  # the prompt in a question file, the reply in an answer file
    gold: str | int | bool | None
    category: str | int | None = None
    prompt: str | None = None  # only in an answer file
    option_roles: tuple[str, ...] = ()  # only `eyechart build` writes this key and the next
    machine_translated: bool = False


_JSON_KEY = re.compile(r'"(\w+)"\s*:')


def _find_keys(head: str) -> set[str]:
    """Return the keys of the first rows without parsing them, so that the reader reports a malformed row."""
    lines = head.lstrip().split("\n", 3)[:3]
    return {key for line in lines if line.startswith("{") for key in _JSON_KEY.findall(line)}


def can_read_questions(path: Path, head: str) -> bool:
    """Also true of an answer file, so that this reader rejects it and no other format reads it as questions."""
    keys = _find_keys(head)
    is_truncated = "prompt" in keys and "\n" not in head  # a long reply pushes `class` beyond the head
    return keys >= {"question_id", "image", "text"} and ("class" in keys or is_truncated)


def can_read_answers(path: Path, head: str) -> bool:
    return can_read_questions(path, head) and "prompt" in _find_keys(head)
