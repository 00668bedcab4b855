"""Parsing of FG-BMK's prompts: the options, and the class name in a yes/no question."""

import re

from eyechart.types import OPTION_PLACEHOLDER

_LIST_PREFIX = re.compile(r"following\s+(?:list|options|choices)\s?:\s*", re.IGNORECASE)
_QUOTED_LIST = re.compile(r'\[?\s*"[^"]+"(?:\s*,\s*(?:or |and )?"[^"]+")+')
_UNQUOTED_LIST = re.compile(r"\[([^\[\]]*)\]|([^\n]*?)(?:[.?](?:\s|$)|\n|$)")
_CLASS_NAME = re.compile(
    r" (?:known as|shown a|this photo a|(?:of|in) th\w+ \w+(?! known as | shown a | a )) ([^?]+)\?"
)


def split_options(text: str) -> tuple[str, tuple[str, ...]]:
    """Return `text` with a placeholder for each option, and the options. `fill_options` is the inverse."""
    prefix = _LIST_PREFIX.search(text)
    if prefix is None:
        return text, ()
    if match := _QUOTED_LIST.match(text, prefix.end()):
        start, end = match.span()
        parts = match[0].split('"')
        options = parts[1::2]
        parts[1::2] = [OPTION_PLACEHOLDER] * len(options)
        template = '"'.join(parts)
    else:
        match = _UNQUOTED_LIST.match(text, prefix.end())
        assert match  # the second alternative matches any text
        start, end = match.span(1 if match[1] is not None else 2)
        items = text[start:end].split(",")
        options = [item.strip().strip("'\"“”") for item in items]
        template = ",".join(
            item.replace(option, OPTION_PLACEHOLDER, 1) for item, option in zip(items, options, strict=True)
        )
    if len(options) < 2 or not all(options):
        return text, ()
    return text[:start] + template + text[end:], tuple(options)


def extract_class_name(prompt: str) -> str | None:
    """Return the class that a yes/no question asks about."""
    match = _CLASS_NAME.search(prompt[:1000])
    return match and match[1]
