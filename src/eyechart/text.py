"""Text utilities shared by prompts, backends and answer extraction."""

import re

_REASONING_TAG = r"(?:\w{1,12}:)?(?:think|thinking|thought|reasoning|analysis|scratchpad)"
REASONING_START_PATTERN = re.compile(
    rf"[<◁]{_REASONING_TAG}[>▷]|\[think\]|<\|channel\|>analysis|<\|channel>|<unused94>"
    r"|<\|(?:begin_of_thought|start_thinking|inner_prefix)\|>",
    re.I,
)
_REASONING_END_PATTERN = re.compile(
    rf"(?:</|◁/|\[/){_REASONING_TAG}[>▷\]]|<\|channel\|>final<\|message\|>|<channel\|>|<unused95>"
    r"|<\|(?:end_of_thought|end_thinking|inner_suffix)\|>|\[begin final response\]",
    re.I,
)


def split_reasoning(reply: str, open_tag: str | None = None) -> tuple[str | None, str]:
    """Return the reasoning and the answer, which `find_answer_span` locates. Without a marker, return (None, reply).

    If the prompt ended with the tag `open_tag`, the reasoning ends where that tag is first closed, or with the reply.
    """
    if open_tag:
        reasoning, _, answer = reply.partition(f"</{open_tag}>")
        return reasoning, answer
    start, end = find_answer_span(reply)
    if end - start == len(reply):
        return None, reply
    end_markers = list(_REASONING_END_PATTERN.finditer(reply, 0, start))
    reasoning_end = end_markers[-1].start() if end_markers else 0
    return reply[:reasoning_end] + reply[end:], reply[start:end]


def find_answer_span(reply: str) -> tuple[int, int]:
    """Return the offsets of the text after the last reasoning block, or before the first if the reply ends with one.

    A block that is never closed extends to the end of `reply`, and one that is never opened starts at offset 0.
    """
    start = max((marker.end() for marker in _REASONING_END_PATTERN.finditer(reply)), default=0)
    if start and not reply[start:].strip():
        first_marker = REASONING_START_PATTERN.search(reply, 0, start)
        if first_marker and first_marker.start() and not _REASONING_END_PATTERN.search(reply, 0, first_marker.start()):
            return 0, first_marker.start()
    unclosed_marker = REASONING_START_PATTERN.search(reply, start)
    return start, unclosed_marker.start() if unclosed_marker else len(reply)


def is_chinese(text: str) -> bool:
    """Whether `text` has more Han characters than Latin words, and no kana or hangul."""
    if text.isascii() or re.search("[\u3040-\u30ff\uac00-\ud7af]", text):
        return False
    return len(re.findall("[\u4e00-\u9fff]", text)) > len(re.findall("[A-Za-z]{2,}", text))


def fill_template(template: str, **values: str) -> str:
    """Replace each `{name}` in one pass, so that braces in the values are not expanded."""
    return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), template)
