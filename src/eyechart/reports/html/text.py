"""Truncation and path redaction for a page that will be shared."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache

from eyechart.reports.terminal import escape_control_characters

# The directories of an absolute path, which may contain spaces. A URL's slashes are doubled or follow a word.
_ROOT_PATTERN = r"(?<![\w/\\.…)\]])(?:[A-Za-z]:[\\/]+|\\\\+|/(?!/))|(?<=file:)/+"
_DIRECTORY_PATTERN = re.compile(rf'(?:{_ROOT_PATTERN})(?=\S)(?:[^\\/\n"<>|]+[\\/]+)+')
_PREVIEW_CONTEXT = 50  # the characters before the span that a card shows


def truncate_text(text: str, max_length: int) -> str:
    """Return the first `max_length` characters of `text`, with control characters escaped."""
    suffix = "" if len(text) <= max_length else f"… ({len(text) - max_length:,} more characters)"
    return escape_control_characters(text[:max_length].replace("\r\n", "\n")) + suffix


@lru_cache(maxsize=4096)  # most cards have the same facets
def format_label(text: str, max_length: int = 600) -> str:
    """Truncate text other than a prompt or a reply, and reduce each absolute path in it to its last component."""
    return truncate_text(_DIRECTORY_PATTERN.sub("…/", text), max_length)


def format_model_text(text: str, image_paths: Sequence[str], max_length: int) -> str:
    """Truncate a prompt or a reply, and redact only the directories of its images, which a custom model may echo."""
    return truncate_text(_redact_directories(text, image_paths, ())[0].strip(), max_length)


def split_reply(
    reply: str, span: tuple[int, int] | None, image_paths: Sequence[str], max_length: int
) -> list[tuple[str, str]]:
    """Return `format_model_text(reply)` as (kind, text) segments, of which the one of kind `match` is `span`.

    Truncation never removes the span. A segment of kind `detail-only` is too far before it for a card's preview.
    """
    if not (span and 0 <= span[0] < span[1] <= len(reply)):
        text = format_model_text(reply, image_paths, max_length)
        return [("", text)] if text else []
    text, (start, end) = _redact_directories(reply, image_paths, span)
    prefix, match, suffix = text[:start].lstrip(), text[start:end], text[end:].rstrip()
    context = prefix[-_PREVIEW_CONTEXT:].rpartition("\n")[2]
    if len(context) == _PREVIEW_CONTEXT:
        context = context.partition(" ")[2] or context  # start at a word
    head = prefix[: len(prefix) - len(context)]
    if len(prefix) + len(match) > max_length:
        tail_index = len(head) - max_length // 4
        if tail_index > max_length // 4:
            head = f"{truncate_text(head[:tail_index], max_length // 4)} …{head[tail_index:]}"
        match_length = suffix_length = max_length // 4
    else:
        match_length = max_length
        suffix_length = max_length - len(prefix) - len(match)
    segments = [
        ("detail-only", truncate_text(head, len(head))),
        ("", truncate_text(context, len(context))),
        ("match", truncate_text(match, match_length)),
        ("", truncate_text(suffix, suffix_length)),
    ]
    return [segment for segment in segments if segment[1]]


def _redact_directories(text: str, image_paths: Sequence[str], offsets: Sequence[int]) -> tuple[str, list[int]]:
    """Return `text` without the images' directories or CRLF, and `offsets` moved to the corresponding characters."""
    directories = {os.path.dirname(path) for path in image_paths if os.path.isabs(path)} - {os.sep}  # noqa: PTH117, PTH120
    replacements = {directory + os.sep: "…/" for directory in sorted(directories, key=len, reverse=True)}
    new_offsets = list(offsets)
    for old, new in [*replacements.items(), ("\r\n", "\n")]:
        for index, offset in enumerate(new_offsets):
            # An offset within an occurrence moves to the start of that occurrence.
            start = text.find(old, max(offset - len(old) + 1, 0), offset + len(old) - 1)
            boundary = offset if start < 0 else start
            new_offsets[index] = boundary + text.count(old, 0, boundary) * (len(new) - len(old))
        text = text.replace(old, new)
    return text, new_offsets


def get_file_name(path: str) -> str:
    return format_label(re.split(r"[/\\]", path)[-1])
