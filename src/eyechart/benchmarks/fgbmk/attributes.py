"""Detection of which of CUB's 28 attributes a question is about, and of the attribute's group."""

import re
from functools import lru_cache

_GROUP_BY_WORD = {"color": "color", "colour": "color", "colored": "color", "pattern": "pattern", "shape": "shape"}
_GROUP_BY_WORD |= {"length": "length", "size": "size"}
# More specific body parts come first, so that "under tail" takes precedence over "tail".
_PARTS = ["under tail", "upper tail", "underparts", "upperparts", "forehead", "primary", "back", "belly", "bill"]
_PARTS += ["breast", "crown", "eye", "leg", "nape", "throat", "tail", "wing", "head"]
_PART_PATTERNS = {part: re.compile(r"\b" + re.sub("^(under|upper) ?", r"\1 ?", part) + r"s?\b") for part in _PARTS}
_GROUP_PATTERN = re.compile(rf"\b({'|'.join(_GROUP_BY_WORD)})s?\b")
_STEM_END = re.compile(r"\?|::|following list|\[")


def detect_attribute(prompt: str, category: str) -> tuple[str, str] | None:
    """Return the attribute and its group from `category`, or else from the text before the prompt's options."""
    return _parse_attribute(category) or _parse_attribute(_STEM_END.split(prompt, maxsplit=1)[0])


@lru_cache(maxsize=4096)
def _parse_attribute(text: str) -> tuple[str, str] | None:
    words = re.sub(r"[\W_]+", " ", text.partition("::")[0].casefold().replace("beak", "bill"))
    match = _GROUP_PATTERN.search(words)
    if match is None:
        return None
    group = _GROUP_BY_WORD[match[1]]
    if group == "size":
        return "size", group
    if group == "length":  # its values compare the bill with the head
        return "bill length", group
    # A value may also name a part ("long-legged-like", "eye ring"), so select the part nearest to the group word.
    candidates = [
        (min(abs(match.start() - part.end()), abs(part.start() - match.end())), priority, name)
        for priority, (name, pattern) in enumerate(_PART_PATTERNS.items())
        for part in pattern.finditer(words)
    ]
    if candidates:
        return f"{min(candidates)[2]} {group}", group
    return ("overall shape", group) if group == "shape" else (group, group)
