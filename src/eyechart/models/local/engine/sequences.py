"""The sampling state and the stop conditions of one sequence, in every execution mode."""

from array import array
from collections.abc import Sequence
from typing import Any

from eyechart.models.local.engine.grammar import Grammar
from eyechart.types import SamplingParams

NOT_FINITE_ERROR = "the model's logits are not finite; try another --dtype"
_STEP_SEED_MULTIPLIER = 0xD1342543DE82EF95


class SequenceState:
    """The base class is greedy and has no penalties."""

    params = SamplingParams()
    grammar: Grammar | None = None
    has_penalties = False
    scored_token_ids: Sequence[int] = ()  # the tokens whose log-probabilities each step returns
    repeated_token_ids: Sequence[int] = ()  # the distinct tokens that the repetition penalty applies to
    present_token_ids: Sequence[int] = ()  # likewise for the presence penalty

    def __init__(self, max_output_tokens: int, seed: int = 0) -> None:
        self.max_output_tokens = max_output_tokens  # the number of steps, at most
        self.output_token_ids: list[int] = []
        self.is_finished = False
        self.error: str | None = None
        self._seed = seed

    def get_step_seed(self) -> int:
        """Return a signed 64-bit seed that depends only on the request and on the index of the next token."""
        return (self._seed + len(self.output_token_ids) * _STEP_SEED_MULTIPLIER) % 2**64 - 2**63

    def append_result(self, token_id: int | None, log_probabilities: list[float]) -> None:
        """Record one step: the sampled token, or None if the logits are not finite, and the requested scores."""
        raise NotImplementedError


class ForcedSequence(SequenceState):
    """Feeds `forced_token_ids`, and records log-probabilities after the prompt and after each token."""

    def __init__(self, forced_token_ids: Sequence[int], scored_token_ids: Sequence[int]) -> None:
        super().__init__(len(forced_token_ids) + 1)
        self._forced_token_ids = forced_token_ids
        self.scored_token_ids = scored_token_ids
        self.log_probabilities: list[list[float]] = []

    def append_result(self, token_id: int | None, log_probabilities: list[float]) -> None:
        self.log_probabilities.append(log_probabilities)
        if token_id is None:
            self.error = NOT_FINITE_ERROR
        self.is_finished = token_id is None or len(self.log_probabilities) == self.max_output_tokens
        if not self.is_finished:
            self.output_token_ids.append(self._forced_token_ids[len(self.output_token_ids)])


class GeneratedSequence(SequenceState):
    def __init__(
        self,
        params: SamplingParams,
        seed: int,
        prompt_token_ids: Sequence[int],
        max_output_tokens: int,
        tokenizer: Any,
        eos_token_ids: tuple[int, ...],
    ) -> None:
        super().__init__(max_output_tokens, seed)
        self.params = params
        self._tokenizer = tokenizer
        self._eos_token_ids = eos_token_ids
        self.finish_reason = "length"
        self.has_penalties = params.repetition_penalty != 1 or params.presence_penalty != 0
        if params.schema:
            self.grammar = Grammar(params.schema, tokenizer, eos_token_ids)
        if self.has_penalties:
            self._prompt_token_set, self._output_token_set = set(prompt_token_ids), set[int]()
            self.repeated_token_ids = self._repeated_token_ids = array("q", self._prompt_token_set)
            self.present_token_ids = self._present_token_ids = array("q")
        # A token that decodes to text has at least one byte. The margin covers a split character and special tokens.
        self._stop_token_count = max((len(stop.encode()) + 8 for stop in params.stop), default=0)

    def append_result(self, token_id: int | None, log_probabilities: list[float]) -> None:
        grammar_error = self.grammar.error if self.grammar else None
        if token_id is None or grammar_error:
            self.error = grammar_error or NOT_FINITE_ERROR
            self.is_finished = True
            return
        self.output_token_ids.append(token_id)
        if token_id in self._eos_token_ids or (self.params.stop and self._ends_with_stop_string()):
            self.finish_reason = "stop"
            self.is_finished = True
        elif len(self.output_token_ids) >= self.max_output_tokens:
            self.is_finished = True
        elif self.grammar:
            self.grammar.accept_token(token_id)
        if self.has_penalties and token_id not in self._output_token_set:
            self._output_token_set.add(token_id)
            self._present_token_ids.append(token_id)
            if token_id not in self._prompt_token_set:
                self._repeated_token_ids.append(token_id)

    def decode_text(self, token_ids: list[int]) -> str:
        """Return output tokens as text, up to the first stop string."""
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=True)
        stop_indices = [text.index(stop) for stop in self.params.stop if stop in text]
        return text[: min(stop_indices, default=len(text))]

    def _ends_with_stop_string(self) -> bool:
        text = self._tokenizer.decode(self.output_token_ids[-self._stop_token_count :], skip_special_tokens=True)
        return any(stop in text for stop in self.params.stop)
