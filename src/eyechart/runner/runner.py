"""Streams questions through a model and scores the replies. Only the questions in flight exist as objects."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter

import msgspec
import polars as pl
from msgspec import Struct

from eyechart.dataframes import CHUNK_ROWS, get_schema, iter_records, to_frame
from eyechart.models.cached_client import CachedClient
from eyechart.models.request_stream import RequestStream
from eyechart.runner.ordering import order_by_image
from eyechart.runner.request_factory import RequestFactory
from eyechart.runner.scoring import AnswerScorer, format_history_answer
from eyechart.types import Answer, Question, Reply, Request

# The other columns of the answers are the questions' own, and are not stored twice.
_OUTCOME_COLUMNS = ["prompt", "system", *(name for name in get_schema(Answer) if name not in get_schema(Question))]
_TOKEN_COLUMNS = ("input_tokens", "output_tokens", "cached_tokens")
_NO_HISTORY = Reply(error="not asked: an earlier step of its chain has no reply")


class _Step(Struct, gc=False):
    """A question, linked to the next step of its conversation in context mode."""

    row: int
    question: Question
    history: tuple[tuple[Question, str], ...] = ()
    next_step: _Step | None = None


class _CompletionLog:
    """For each answer, in the order of completion: its row, its request, and whether it was skipped."""

    def __init__(self) -> None:
        self.rows = array("I")
        self.request_hashes = array("Q")  # 0 for a step without a request
        self.skip_flags = array("B")

    def append(self, row: int, key: bytes, is_skipped: bool) -> None:
        self.rows.append(row)
        self.request_hashes.append(int.from_bytes(key[-8:]))
        self.skip_flags.append(is_skipped)

    def count_skipped_requests(self) -> int:
        hashes = pl.Series(self.request_hashes, dtype=pl.UInt64)
        skipped_hashes = hashes.filter(pl.Series(self.skip_flags, dtype=pl.UInt8) == 1)
        return int((skipped_hashes.is_first_distinct() | (skipped_hashes == 0)).sum())


class Runner:
    def __init__(
        self, client: CachedClient, factory: RequestFactory, scorer: AnswerScorer, *, context_mode: bool
    ) -> None:
        self.client = client
        self.skipped_count = 0  # distinct requests that cancellation or a failed earlier step prevented
        self._factory = factory
        self._scorer = scorer
        self._context_mode = context_mode

    def answer_questions(self, questions: pl.DataFrame) -> pl.DataFrame:
        """Return a scored answer for each question, in the order of `questions`."""
        segments = self._split_at_resume_point(questions, order_by_image(questions, self._factory))
        while True:
            log = _CompletionLog()
            outcomes = to_frame(self._generate_answers(questions, segments, log), Answer, _OUTCOME_COLUMNS)
            if not self.client.discard_outdated_versions():
                break
        self.skipped_count += log.count_skipped_requests()
        indices = pl.Series(log.rows, dtype=pl.UInt32).arg_sort()
        # A recurring request's tokens go to its first row, so that they do not depend on the order of completion.
        is_first = pl.Series(log.request_hashes, dtype=pl.UInt64).gather(indices).is_first_distinct()
        for name in _OUTCOME_COLUMNS:
            column = outcomes.drop_in_place(name).gather(indices)
            questions = questions.with_columns(column * is_first.cast(pl.Int32) if name in _TOKEN_COLUMNS else column)
        return questions.select(list(get_schema(Answer)))

    def _split_at_resume_point(self, questions: pl.DataFrame, order: pl.DataFrame) -> list[pl.Series]:
        """A stopped run has replies up to some image. Those rows come last, so that the model starts at once."""
        rows = order["row"]
        if order.height <= CHUNK_ROWS:
            return [rows]

        def is_missing(index: int) -> bool:
            (question,) = iter_records(questions[rows[index]], Question)
            return not self.client.has_stored_reply(self._factory.make_request(question))

        image_starts = order["is_new_image"].arg_true()
        start = image_starts[max(bisect_left(image_starts, True, key=is_missing) - 1, 0)]
        self.client.on_progress(0, start)
        return [rows[start:], rows[:start]] if start else [rows]

    def _generate_answers(
        self, questions: pl.DataFrame, segments: Sequence[pl.Series], log: _CompletionLog
    ) -> Iterator[Answer]:
        stream: RequestStream[_Step] = self.client.create_stream()
        stream.set_requests(self._iter_first_requests(questions, segments, stream))
        for completions in self.client.generate_completions(stream):
            cancelled_reply = self.client.make_cancelled_reply()
            answers = [self._make_answer(step, reply or cancelled_reply) for step, _, reply in completions]
            self._scorer.score_batch(answers)
            for (step, key, reply), answer in zip(completions, answers, strict=True):
                log.append(step.row, key, is_skipped=reply is None)
                yield answer
                next_step = step.next_step
                if next_step is not None and answer.reply is not None:
                    next_step.history = (*step.history, (step.question, format_history_answer(answer)))
                    stream.submit(next_step, self._factory.make_request(next_step.question, next_step.history))
                    continue
                while next_step is not None:
                    log.append(next_step.row, b"", is_skipped=True)
                    yield self._make_answer(next_step, _NO_HISTORY)
                    next_step = next_step.next_step

    def _iter_first_requests(
        self, questions: pl.DataFrame, segments: Sequence[pl.Series], stream: RequestStream[_Step]
    ) -> Iterator[tuple[_Step, Request]]:
        """Yield the requests that depend on no reply."""
        for rows in segments:
            stream.set_expected_count(len(rows))
            steps = _iter_steps(questions, rows)
            for step in _link_conversations(steps) if self._context_mode else steps:
                yield step, self._factory.make_request(step.question)

    def _make_answer(self, step: _Step, reply: Reply) -> Answer:
        question = step.question
        answer = Answer(**msgspec.structs.asdict(question), error=reply.error)
        answer.prompt = question.text
        answer.image_digests = tuple([self._factory.digests[path] for path in question.images])
        if step.history:
            answer.prompt = question.lead + answer.prompt
            answer.history = tuple(text for _, text in step.history)
        if self._factory.system is not None:
            answer.system = self._factory.system
        if reply.error is None:
            answer.reply = reply.text
            answer.finish_reason = reply.finish_reason
            answer.reasoning = reply.reasoning
            answer.probabilities = reply.probabilities
            answer.input_tokens = reply.input_tokens
            answer.output_tokens = reply.output_tokens
            answer.cached_tokens = reply.cached_tokens
            answer.choice_mass = reply.choice_mass
        return answer


def _iter_steps(questions: pl.DataFrame, rows: pl.Series) -> Iterator[_Step]:
    for start in range(0, len(rows), CHUNK_ROWS):
        chunk = rows[start : start + CHUNK_ROWS]
        yield from map(_Step, chunk.to_list(), iter_records(questions[chunk], Question), strict=True)


def _link_conversations(steps: Iterator[_Step]) -> Iterator[_Step]:
    """Yield the first step of each conversation, with the others linked to it. A chain's rows must be adjacent."""
    for chain, chain_steps in groupby(steps, attrgetter("question.chain")):
        if not chain:
            yield from chain_steps
            continue
        last_steps: dict[tuple[str, int], _Step] = {}
        first_steps = []
        for step in sorted(chain_steps, key=attrgetter("question.step")):
            conversation_key = (step.question.variant, step.question.rotation)
            if conversation_key in last_steps:
                last_steps[conversation_key].next_step = step
            else:
                first_steps.append(step)
            last_steps[conversation_key] = step
        yield from first_steps
