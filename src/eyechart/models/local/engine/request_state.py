"""Converts a request to sequences, and their results to a reply."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from eyechart.errors import EyechartError, InputError, ModelError, format_exception
from eyechart.models.local.engine.reasoning_tokens import PROMPT_TAIL_LENGTH, ReasoningTokens
from eyechart.models.local.engine.sequences import NOT_FINITE_ERROR, ForcedSequence, GeneratedSequence, SequenceState
from eyechart.models.local.input_processor import InputProcessor
from eyechart.types import Reply, Request

DEFAULT_MAX_TOKENS = 8192
_DEFAULT_CONTEXT_LENGTH = 2**20
_CHANNEL_NAME = "thought\n"  # follows Gemma 4's opening marker

# How the prompt opened reasoning: with a special token, with a marker that decoding keeps, or not at all.
_Opening = Literal["token", "text"] | None


class RequestState(Protocol):
    @property
    def sequences(self) -> Sequence[SequenceState]: ...

    def build_reply(self) -> Reply:
        """Return the reply, once every sequence has finished."""


StateFactory = Callable[[Request, list[int]], RequestState]  # takes the request and its prompt's token ids


def build_error_reply(error: Exception) -> Reply:
    return Reply(error=str(error) if isinstance(error, EyechartError) else format_exception(error))


class RequestStateFactory:
    """The default `StateFactory`: it generates a reply, or computes the likelihood of each choice."""

    def __init__(self, model: Any, processor: InputProcessor) -> None:
        self._processor = processor
        self._reasoning_tokens = ReasoningTokens(processor.tokenizer)
        configs = [getattr(part, "generation_config", None) for part in (model, getattr(model, "language_model", None))]
        candidates = [*(getattr(config, "eos_token_id", None) for config in configs), processor.tokenizer.eos_token_id]
        eos = next((candidate for candidate in candidates if candidate is not None), ())
        self._eos_token_ids = (eos,) if isinstance(eos, int) else tuple(eos)
        text_config = model.config.get_text_config()
        self.context_length = getattr(text_config, "max_position_embeddings", None) or _DEFAULT_CONTEXT_LENGTH

    def __call__(self, request: Request, prompt_token_ids: list[int]) -> RequestState:
        remaining_tokens = self.context_length - len(prompt_token_ids)
        if remaining_tokens <= 0:
            hint = f"; {self._processor.token_limit_flag} limits an image's tokens" if request.images else ""
            raise InputError(
                f"the prompt has {len(prompt_token_ids):,} tokens, "
                f"and the model's context length is {self.context_length:,}{hint}"
            )
        tokenizer = self._processor.tokenizer
        params = request.decoding
        opens_with_token = self._reasoning_tokens.is_open_after(prompt_token_ids)
        opens_with_text = tokenizer.decode(prompt_token_ids[-PROMPT_TAIL_LENGTH:]).rstrip().endswith("<think>")
        if params.choices:
            if opens_with_token or opens_with_text:
                raise ModelError("this model reasons before it answers; try --template enable_thinking=false")
            return LikelihoodState(params.choices, len(prompt_token_ids), tokenizer)
        max_tokens = min(params.max_tokens or DEFAULT_MAX_TOKENS, remaining_tokens)
        seed = int.from_bytes(request.compute_key()[:8]) if params.temperature else 0
        sequence = GeneratedSequence(params, seed, prompt_token_ids, max_tokens, tokenizer, self._eos_token_ids)
        opening: _Opening = None
        if not params.schema and (opens_with_token or opens_with_text):
            opening = "token" if opens_with_token else "text"
        return GenerationState(sequence, len(prompt_token_ids), self._reasoning_tokens, opening)


class GenerationState:
    def __init__(
        self, sequence: GeneratedSequence, prompt_length: int, reasoning_tokens: ReasoningTokens, opening: _Opening
    ) -> None:
        self.sequences = [sequence]
        self._prompt_length = prompt_length
        self._reasoning_tokens = reasoning_tokens
        self._opening = opening

    def build_reply(self) -> Reply:
        (sequence,) = self.sequences
        if sequence.error:
            return Reply(error=sequence.error)
        is_open = self._opening == "token"
        reasoning_ids, answer_ids = self._reasoning_tokens.split_tokens(sequence.output_token_ids, is_open)
        text, reasoning = sequence.decode_text(answer_ids), None
        if reasoning_ids:
            reasoning = sequence.decode_text(reasoning_ids).removeprefix(_CHANNEL_NAME) or None
        elif self._opening == "text":
            reasoning, _, text = text.partition("</think>")
        output_length = len(sequence.output_token_ids)
        return Reply(text, sequence.finish_reason, reasoning, None, self._prompt_length, output_length)


class LikelihoodState:
    """The probability that the reply begins with each choice, in any of its usual spellings."""

    def __init__(self, choices: tuple[str, ...], prompt_length: int, tokenizer: Any) -> None:
        self._choices = choices
        self._prompt_length = prompt_length
        self._spellings = [
            {tuple(tokenizer.encode(space + form, add_special_tokens=False)) for form in forms for space in ("", " ")}
            for forms in map(self._get_forms, choices)
        ]
        self._all_spellings = {spelling for spellings in self._spellings for spelling in spellings if spelling}
        self._scored_token_ids = sorted({token_id for spelling in self._all_spellings for token_id in spelling})
        self._sequences_by_prefix: dict[tuple[int, ...], ForcedSequence] = {}
        self.sequences: list[ForcedSequence] = []
        prefixes = {spelling[:-1] for spelling in self._all_spellings}
        for prefix in sorted(prefixes, key=lambda prefix: (-len(prefix), prefix)):
            if prefix not in self._sequences_by_prefix:  # one sequence serves every prefix of its own tokens
                self.sequences.append(ForcedSequence(prefix, self._scored_token_ids))
                self._sequences_by_prefix |= {prefix[:length]: self.sequences[-1] for length in range(len(prefix) + 1)}

    def build_reply(self) -> Reply:
        if any(sequence.error for sequence in self.sequences):
            return Reply(error=NOT_FINITE_ERROR)
        masses = {spelling: self._compute_probability(spelling) for spelling in sorted(self._all_spellings)}
        # A reply that begins "B-29" also begins "B-2", but it does not choose it.
        for spelling in sorted(masses, key=len, reverse=True):
            extensions = [other for other in masses if other != spelling and other[: len(spelling)] == spelling]
            masses[spelling] = max(masses[spelling] - sum(masses[other] for other in extensions), 0)
        weights = [sum(masses.get(spelling, 0) for spelling in sorted(spellings)) for spellings in self._spellings]
        if not sum(weights) > 0:
            return Reply(error=NOT_FINITE_ERROR)
        probabilities = tuple(weight / sum(weights) for weight in weights)
        text = self._choices[weights.index(max(weights))]
        choice_mass = min(sum(weights), 1.0)
        return Reply(text, probabilities=probabilities, input_tokens=self._prompt_length, choice_mass=choice_mass)

    def _get_forms(self, choice: str) -> set[str]:
        capitalized = choice[:1].upper() + choice[1:]
        return {choice} if capitalized in self._choices else {choice, capitalized}

    def _compute_probability(self, spelling: tuple[int, ...]) -> float:
        steps = self._sequences_by_prefix[spelling[:-1]].log_probabilities
        columns = map(self._scored_token_ids.index, spelling)
        return math.exp(sum(step[column] for step, column in zip(steps, columns, strict=False)))
