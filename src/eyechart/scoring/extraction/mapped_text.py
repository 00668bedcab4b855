"""A string that maps its offsets back to the string from which it was derived."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple


class _Edit(NamedTuple):
    start: int
    end: int
    parent_start: int
    parent_end: int


class MappedText:
    """Immutable. Without `edits`, `text` has the same offsets as `parent.text`."""

    __slots__ = ("_edits", "_parent", "text")

    def __init__(self, text: str, parent: MappedText | None = None, edits: Sequence[_Edit] = ()) -> None:
        self.text = text
        self._parent = parent
        self._edits = edits

    def slice(self, start: int, end: int | None = None) -> MappedText:
        """Return `text[start:end]`. `start` must not be negative."""
        text = self.text[start:end]
        return self if len(text) == len(self.text) else MappedText(text, self, [_Edit(0, 0, 0, start)])

    def strip(self, characters: str | None = None) -> MappedText:
        start = len(self.text) - len(self.text.lstrip(characters))
        return self.slice(start, len(self.text.rstrip(characters)))

    def substitute(self, pattern: re.Pattern[str], replacement: str | Callable[[re.Match[str]], str]) -> MappedText:
        """Replace as `pattern.sub` does."""
        edits: list[_Edit] = []

        def replace_match(match: re.Match[str]) -> str:
            new_text = match.expand(replacement) if isinstance(replacement, str) else replacement(match)
            if len(new_text) != len(match[0]):
                start = match.start() + (edits[-1].end - edits[-1].parent_end if edits else 0)
                end = start + len(new_text)
                kept_start = self.text.rfind(new_text, *match.span()) if new_text else -1
                if kept_start < 0:
                    edits.append(_Edit(start, end, *match.span()))
                else:  # two deletions, so that offsets inside `new_text` stay exact
                    edits.append(_Edit(start, start, match.start(), kept_start))
                    edits.append(_Edit(end, end, kept_start + len(new_text), match.end()))
            return new_text

        text = pattern.sub(replace_match, self.text)
        return self if text == self.text else MappedText(text, self, edits)

    def get_source_span(self, start: int, end: int) -> tuple[int, int]:
        """Return the offsets of `text[start:end]` in the original string. A partly covered replacement counts whole."""
        if self._parent is None:
            return start, end
        if index := bisect_right(self._edits, start, key=lambda edit: edit.start):
            edit = self._edits[index - 1]
            start = edit.parent_start if start < edit.end else start - edit.end + edit.parent_end
        if index := bisect_left(self._edits, end, key=lambda edit: edit.start):
            edit = self._edits[index - 1]
            end = max(end - edit.end, 0) + edit.parent_end
        return self._parent.get_source_span(start, max(start, end))
