"""The markers of reasoning, and replies that were truncated inside reasoning that the chat template opened."""

import re

import msgspec

from eyechart.types import Reply

# The opening marker for each closing marker. Each is one token in the vocabularies that have it.
REASONING_MARKERS = {
    "</think>": "<think>",
    "[/THINK]": "[THINK]",  # Mistral
    "<channel|>": "<|channel>",  # Gemma 4
    "◁/think▷": "◁think▷",  # Kimi
    "</seed:think>": "<seed:think>",
    "<|END_THINKING|>": "<|START_THINKING|>",  # Cohere
}
_CLOSING_MARKER = re.compile("|".join(map(re.escape, REASONING_MARKERS)))


def has_unopened_marker(text: str) -> bool:
    """Whether `text` closes reasoning that it did not open, which shows that the prompt opened it."""
    match = _CLOSING_MARKER.search(text)
    return match is not None and REASONING_MARKERS[match[0]] not in text[: match.start()]


def may_be_truncated_reasoning(reply: Reply) -> bool:
    """Whether the token limit ended `reply` before any sign that its reasoning was over."""
    if reply.finish_reason != "length" or reply.reasoning is not None:
        return False
    return bool(reply.text) and not _CLOSING_MARKER.search(reply.text)


def convert_to_reasoning(reply: Reply) -> Reply:
    return msgspec.structs.replace(reply, text="", reasoning=reply.text)
