"""Builds requests for JSON about one image, and parses their replies."""

import json
import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from eyechart.errors import EyechartError
from eyechart.synthesis.config import SearchConfig
from eyechart.synthesis.prompts import ASPECTS, PROMPTS, TASKS
from eyechart.synthesis.tree import Tree
from eyechart.text import fill_template, split_reasoning
from eyechart.types import ImageRef, Message, Reply, Request, SamplingParams

ModelRole = Literal["generator", "judge"]
Schema = dict[str, Any]
# A coroutine that yields a round of requests for one model and receives their replies. It modifies the tree only
# after that, so the tree can resume if the coroutine is dropped at any yield.
type Rounds[T] = Generator[tuple[ModelRole, list[Request]], list[Reply], T]

_MAX_FAILED_ROUNDS = 3
_SPECIAL_TOKEN = r"(?i)<(?:image[ _]?\d*|video|audio)>|<\|\w+\|>|[\x00-\x08\x0e-\x1f\ufdd0-\ufdef\ufffd]"


class ReplyParseError(EyechartError):
    """A model's replies repeatedly violate the schema. Only the current image fails."""


@dataclass(frozen=True)
class SearchContext:
    tree: Tree
    config: SearchConfig
    # Their schemas set `maxLength`: a small local model may never end a string. Some APIs reject that keyword.
    local_roles: frozenset[ModelRole] = frozenset()
    max_tokens: Mapping[ModelRole, int | None] = field(default_factory=dict)

    def make_string_schema(self, role: ModelRole, max_length: int) -> Schema:
        return {"type": "string", "maxLength": max_length} if role in self.local_roles else {"type": "string"}

    def make_request(
        self, role: ModelRole, prompt: str, fields: Schema, count: int, sample: int, /, **values: str
    ) -> Request:
        """Request `count` objects with `fields`, keyed "1", "2" and so on. `values` fill the template `prompt`."""
        config = self.config
        text = fill_template(config.prompts.get(prompt, PROMPTS[prompt]), **self._get_shared_values(), **values)
        keys = [str(number) for number in range(1, count + 1)]
        text += f"\n\nReply with a JSON object only. Its keys are {', '.join(map(json.dumps, keys))}, and each value "
        text += f"is an object with the keys {', '.join(map(json.dumps, fields))}."
        sampling = self.make_sampling(role, dict.fromkeys(keys, _make_object_schema(fields)), config.seed, sample)
        return Request((Message("user", (ImageRef(self.tree.image_path, self.tree.digest), text)),), sampling)

    def make_sampling(self, role: ModelRole, properties: Schema, seed: int, sample: int) -> SamplingParams:
        temperature = self.config.temperature if role == "generator" else self.config.judge_temperature
        schema = json.dumps(_make_object_schema(properties))
        return SamplingParams(self.max_tokens.get(role), temperature, seed, sample, schema=schema)

    def send_requests(self, role: ModelRole, requests: list[Request]) -> Rounds[list[Reply]]:
        replies = yield role, requests
        self.tree.input_tokens += sum(reply.input_tokens for reply in replies)
        self.tree.output_tokens += sum(reply.output_tokens for reply in replies)
        return replies

    def finish_round(self, role: ModelRole, replies: Sequence[Reply], parsed: Sequence[object]) -> None:
        """Raise ReplyParseError after `_MAX_FAILED_ROUNDS` consecutive rounds in which no reply was parsed."""
        self.tree.failed_round_count = 0 if any(parsed) else self.tree.failed_round_count + 1
        if self.tree.failed_round_count >= _MAX_FAILED_ROUNDS:
            hint = " (truncated at max_tokens)" if replies[0].finish_reason == "length" else ""
            raise self.abort_search(f"the {role}'s replies do not match the schema{hint}: {replies[0].text[:200]!r}")

    def abort_search(self, message: str) -> ReplyParseError:
        """Refund the unparsed calls for the next attempt, and return the error to raise."""
        self.tree.failed_round_count = 0
        self.tree.refunded_count = self.tree.unparsed_count
        return ReplyParseError(message)

    def _get_shared_values(self) -> dict[str, str]:
        levels = "\n".join(self.config.format_level(index + 1) for index in range(len(self.config.levels)))
        task, aspect = ASPECTS.get(self.config.focus or "", (self.config.focus, ""))
        detail = f", and in particular {aspect}" if aspect else ""
        return {"levels": levels, "focus": f"The chains lead to {TASKS[task]}{detail}.\n" if task else ""}


def parse_entries[T](reply: Reply, entry_type: type[T], count: int | None = None) -> list[T]:
    """With `count`, return exactly that many entries or none: if one is missing, the others may be misnumbered."""
    text = split_reasoning(reply.text)[1]
    text = text[text.find("{") : text.rfind("}") + 1]  # a server that ignores the schema may add a fence or reasoning
    try:
        entries = msgspec.json.decode(text, type=dict[int, entry_type])  # type: ignore[valid-type]
    except msgspec.DecodeError, RecursionError, UnicodeError:
        return []
    if count is None:
        return list(entries.values())
    return [entries[number] for number in sorted(entries)] if sorted(entries) == list(range(1, count + 1)) else []


def find_text_error(text: str, length_limit: int) -> str | None:
    """Return why `text` is unusable as training data, or None. The result becomes prompt text."""
    if not any(map(str.isalnum, clean_text(text))):
        return "is blank"
    if len(text) >= length_limit:  # includes a string that `maxLength` truncated
        return "is too long"
    return "holds a marker that trainers would not read as text" if re.search(_SPECIAL_TOKEN, text) else None


def clean_text(text: str) -> str:
    """Collapse whitespace and strip "Q:" and "A:" prefixes, which would hide duplicates and be trained on."""
    return re.sub(r"^(?:[QA]:(?: |$))+", "", " ".join(text.split()))


def _make_object_schema(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
