"""Parsing of a chat completion into a Reply."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from eyechart.errors import format_list
from eyechart.models.openai_api.errors import ApiError, ApiErrorType, parse_error
from eyechart.models.reasoning import convert_to_reasoning, may_be_truncated_reasoning
from eyechart.types import Reply

_CHOICE_PADDING = " \t\r\n▁Ġ*()[].:"  # includes some tokenizers' space markers


class _Token(Struct):
    token: str
    logprob: float | None = None


class _Position(Struct):
    top_logprobs: list[_Token] | None = None


class _Logprobs(Struct):
    content: list[_Position] | None = None


class _Part(Struct):
    type: str = "text"
    text: str = ""


class _Message(Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None


class _Choice(Struct):
    message: _Message | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    error: Any = None


class _TokenDetails(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(_TokenDetails):
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek's name for cached tokens
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class _Completion(Struct):
    choices: list[_Choice] | None = None
    model: str | None = None
    usage: _Usage | None = None
    metadata: Any = None
    error: Any = None


def parse_reply(body: str, choices: Sequence[str], redact: Callable[[str], str]) -> Reply:
    """Parse a response body, with the probabilities of `choices` if there are any. Raises ApiError."""

    def sanitize_text(text: str) -> str:
        return redact(text).encode(errors="replace").decode()  # a lone surrogate cannot be stored

    completion, choice = _parse_completion(body)
    message = choice.message or _Message()
    text = message.content
    if isinstance(text, list):
        text = "".join(part.text for part in text if part.type == "text")
    reasoning_fields = (message.reasoning_content, message.reasoning)
    reasoning = next((value for value in reasoning_fields if value and isinstance(value, str)), None)
    finish_reason = (choice.finish_reason or "stop").lower()
    probabilities = choice_mass = None
    if message.refusal and not text:
        text = message.refusal
        finish_reason = "refusal"
    elif finish_reason.startswith("content_filter"):
        raise ApiError(ApiErrorType.CONTENT_FILTER, "a content filter blocked the reply")
    elif finish_reason in ("error", "abort"):
        raise ApiError(ApiErrorType.TRANSIENT, f"the server aborted the reply (finish_reason={finish_reason})")
    elif text is None and finish_reason != "length" and not reasoning:
        raise ApiError(ApiErrorType.TRANSIENT, "the reply has no content")
    elif choices:
        text, probabilities, choice_mass = _compute_probabilities(choice.logprobs, choices)
        finish_reason = "stop"
    elif not choice.finish_reason and not (text or "").strip():
        raise ApiError(ApiErrorType.TRANSIENT, "the reply is empty and has no finish reason")
    usage = completion.usage or _Usage()
    input_tokens = usage.prompt_tokens or 0
    # Gemini bills its reasoning tokens, but counts them only in the total.
    output_tokens = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - input_tokens)
    cached_tokens = (usage.prompt_tokens_details or usage).cached_tokens or usage.prompt_cache_hit_tokens or 0
    reasoning_tokens = (usage.completion_tokens_details or usage).reasoning_tokens or 0
    version = _get_version(completion)
    reply = Reply(
        text=sanitize_text(text or ""),
        finish_reason=sanitize_text(finish_reason),
        reasoning=sanitize_text(reasoning) if reasoning else None,
        probabilities=probabilities,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        served_by=sanitize_text(version) if version else None,
        choice_mass=choice_mass,
        cached_tokens=max(min(cached_tokens, input_tokens), 0),
    )
    is_all_reasoning = 0 < output_tokens <= reasoning_tokens
    return convert_to_reasoning(reply) if is_all_reasoning and may_be_truncated_reasoning(reply) else reply


def _get_version(completion: _Completion) -> str | None:
    """SGLang echoes the requested name, and reports weights that were updated in place in `metadata`."""
    weight_version = completion.metadata.get("weight_version") if isinstance(completion.metadata, dict) else None
    return completion.model if weight_version in (None, "default") else f"{completion.model} ({weight_version})"


def _parse_completion(body: str) -> tuple[_Completion, _Choice]:
    try:  # servers write -Infinity, which json accepts and msgspec does not
        completion = msgspec.convert(json.loads(body), _Completion, strict=False)
    except ValueError, RecursionError, msgspec.ValidationError:
        raise ApiError(ApiErrorType.TRANSIENT, f"the body is not a chat completion: {body}") from None
    # A gateway that has already sent status 200 reports an error in the body.
    if error := completion.error or (completion.choices and completion.choices[0].error):
        code = error.get("code") if isinstance(error, dict) else None
        raise parse_error(code if isinstance(code, int) and code >= 400 else 502, {}, json.dumps({"error": error}))
    if not completion.choices:
        raise ApiError(ApiErrorType.TRANSIENT, f"the body contains no reply: {body}")
    return completion, completion.choices[0]


def validate_choices(choices: Sequence[str]) -> None:
    """Raise ApiError, before any call is billed, if two choices share their first word and thus their first token."""
    first_words = [choice.casefold().split()[:1] for choice in choices]
    ambiguous_choices = [choices[index] for index, word in enumerate(first_words) if first_words.count(word) > 1]
    if ambiguous_choices:
        raise _make_ambiguity_error(ambiguous_choices)


def _compute_probabilities(
    logprobs: _Logprobs | None, choices: Sequence[str]
) -> tuple[str, tuple[float, ...] | None, float]:
    """Return the most probable choice, all probabilities and their mass, or (top token, None, 0) if none matches."""
    top_logprobs = logprobs.content[0].top_logprobs if logprobs and logprobs.content else None
    if not top_logprobs:
        raise ApiError(ApiErrorType.FATAL, "the server sends no logprobs; use --method generate, not likelihood")
    token_probabilities = [
        (entry.token, math.exp(min(entry.logprob, 0)))
        for entry in top_logprobs
        if entry.logprob is not None and not math.isnan(entry.logprob)
    ]
    totals = [0.0] * len(choices)
    ambiguous_total = 0.0
    ambiguous_indices = set()
    for token, probability in token_probabilities:
        indices = [index for index, choice in enumerate(choices) if _is_prefix(token, choice)]
        if len(indices) == 1:
            totals[indices[0]] += probability
        elif indices:
            ambiguous_total += probability
            ambiguous_indices |= set(indices)
    best_total, second_total = sorted([*totals, 0.0], reverse=True)[:2]
    if ambiguous_total > best_total - second_total:
        raise _make_ambiguity_error([choices[index] for index in sorted(ambiguous_indices)])
    if best_total == 0:
        return max(token_probabilities, key=lambda pair: pair[1], default=("", 0))[0], None, 0.0
    probabilities = tuple(total / sum(totals) for total in totals)
    return choices[totals.index(best_total)], probabilities, min(sum(totals) + ambiguous_total, 1.0)


def _is_prefix(token: str, choice: str) -> bool:
    token, choice = token.strip(_CHOICE_PADDING), choice.strip(_CHOICE_PADDING)
    if len(choice) == 1:  # "a" is a word, not option A
        return token == choice
    return bool(token) and choice.casefold().startswith(token.casefold())


def _make_ambiguity_error(choices: Sequence[str]) -> ApiError:
    return ApiError(
        ApiErrorType.FATAL,
        f"--method likelihood gets only the first token from an API, which cannot distinguish {format_list(choices)}; "
        "use --method generate, or run the model locally",
    )
