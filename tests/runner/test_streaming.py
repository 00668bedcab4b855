"""Request streaming: a slow reply delays only its dependents, and completion order does not affect the answers."""

import random
import threading
from collections import Counter
from pathlib import Path

import pytest
from fake_synthesis_model import FakeSynthesisModel
from helpers import DEMO_IMAGES, StubModel, read_rows, write_color_benchmark, write_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_server import ScriptedServer

import eyechart
from eyechart.models import request_stream
from eyechart.models.base import RequestQueue
from eyechart.models.cached_client import CachedClient
from eyechart.storage.reply_store import ReplyStore
from eyechart.types import ImageRef, Message, Reply, Request

TIMEOUT_SECONDS = 60


class ShufflingBackend:
    """Takes and completes random numbers of requests in random order."""

    window = 64

    def __init__(self, seed, make_reply):
        self.rng = random.Random(seed)
        self.make_reply = make_reply
        self.requests = []
        self.remaining_counts = []

    def get_identity(self):
        return {"class": "shuffling"}

    def generate_replies(self, source, cancellation):
        in_flight = []
        while True:
            self.remaining_counts.append(source.remaining_count)
            for _ in range(self.rng.randint(1, 8)):
                item = source.take_request()
                if item is not None:
                    in_flight.append(item)
                    self.requests.append(item[1])
            if not in_flight:
                return
            self.rng.shuffle(in_flight)
            completed_count = self.rng.randint(0, 4)
            completed, in_flight = in_flight[:completed_count], in_flight[completed_count:]
            yield [(request_id, self.make_reply(request)) for request_id, request in completed]

    def get_statistics(self):
        return None

    def close(self):
        pass


def make_hashed_reply(request):
    """Return a reply derived from the request key, which hashes every message. One request in 16 fails."""
    key = request.compute_key()
    if key[0] < 16:
        return Reply(error="failed")
    return Reply("ABC"[key[1] % 3], input_tokens=key[2], output_tokens=1)


def make_request(text, digest=None):
    images = (ImageRef("image.png", digest),) if digest else ()
    return Request((Message("user", (*images, text)),))


def write_chains(directory, image_count):
    """Write a three-step chain for each image. All chains have the same text, so their blind requests are equal."""
    rows = read_rows(write_color_benchmark(directory, image_count=image_count))
    for row in rows:
        step = row["id"].partition("-")[2]
        row.update(chain=row["images"][0], question=f"Step {step}?", options=["x", "y", "z"], answer="A")
    return write_rows(directory / "chains.jsonl", rows)


def read_synthesis_files(directory):
    paths = [*Path(directory).glob("*.jsonl"), *Path(directory).glob("trees/*.json")]
    return {path.name: path.read_bytes() for path in paths}


class BlockingScript:
    """Blocks the first call until `other_call_count` other calls have arrived."""

    def __init__(self, other_call_count, script):
        self.other_call_count = other_call_count
        self.script = script
        self.call_count = 0
        self.lock = threading.Lock()
        self.others_arrived = threading.Event()
        self.was_released = False

    def __call__(self, call):
        with self.lock:
            self.call_count += 1
            is_first = self.call_count == 1
            if self.call_count > self.other_call_count:
                self.others_arrived.set()
        if is_first:
            self.was_released = self.others_arrived.wait(TIMEOUT_SECONDS)
        return self.script(call)


@pytest.fixture
def disabled_hedging(monkeypatch):
    """A hedged duplicate of the blocked request would succeed, and so hide a barrier."""
    monkeypatch.setattr("eyechart.models.openai_api.retry.MIN_HEDGE_DELAY_SECONDS", 10 * TIMEOUT_SECONDS)


def test_slow_reply_does_not_delay_other_chains(tmp_path, disabled_hedging):
    script = BlockingScript(5 * 3, lambda call: "A")
    with ScriptedServer(script) as server:
        result = eyechart.run(write_chains(tmp_path, 6), model="openai:m", base_url=server.url, context_mode=True)
    assert script.was_released
    assert result.summary.correct == len(server.calls) == 18


@pytest.mark.slow
def test_slow_reply_does_not_delay_requests_beyond_the_window(tmp_path, disabled_hedging):
    question_count = 1100
    script = BlockingScript(question_count - 1, lambda call: "Yes")
    benchmark = write_color_benchmark(tmp_path, image_count=question_count, questions_per_image=1)
    with ScriptedServer(script, record=False) as server:
        result = eyechart.run(benchmark, model="openai:m", base_url=server.url, thumbnails=False)
    assert script.was_released
    assert result.summary.correct == script.call_count == question_count


@pytest.mark.parametrize("judge", [None, "openai:judge"])
def test_slow_reply_does_not_delay_other_trees(disabled_hedging, judge):
    # The two other trees need several rounds of both roles for this many calls.
    script = BlockingScript(2 * 8, FakeSynthesisModel().serve)
    with ScriptedServer(script) as server:
        result = eyechart.synthesize(
            DEMO_IMAGES[1:4], model="openai:m", judge=judge, base_url=server.url, out="out", budget=12, top_k=3
        )
    assert script.was_released
    assert result.summary.complete


def test_api_backend_sends_next_steps_before_new_chains(tmp_path):
    with ScriptedServer() as server:
        eyechart.run(write_chains(tmp_path, 100), model="openai:m", base_url=server.url, context_mode=True, parallel=2)
    steps = [call.text.partition("?")[0][-1] for call in server.calls]
    assert steps[: steps.index("2")].count("0") < 100


def test_custom_class_receives_next_steps_before_new_chains(tmp_path):
    model = StubModel("A")
    eyechart.run(write_chains(tmp_path, 4), model=model, context_mode=True, batch_size=2)
    assert [len(request.turns) // 2 for request in model.received_requests] == [0, 0, 1, 1, 2, 2] * 2


@pytest.mark.slow
def test_completion_order_does_not_change_answers(tmp_path, tmp_path_factory, monkeypatch):
    benchmark = write_chains(tmp_path, 5)
    monkeypatch.setattr("eyechart.api.result.write_report", lambda *_, **__: None)

    def run_shuffled(seed):
        backend = ShufflingBackend(seed, make_hashed_reply)
        directory = tmp_path_factory.mktemp("shuffled")
        monkeypatch.setenv("EYECHART_CACHE", str(directory))
        monkeypatch.setattr("eyechart.models.session.open_model", lambda *_: ("shuffling", backend))
        result = eyechart.run(benchmark, model="m", context_mode=True, circular=True, blind=True, out=directory / "run")
        successful_requests = [request for request in backend.requests if not make_hashed_reply(request).error]
        assert set(Counter(successful_requests).values()) == {1}
        assert result.answers["input_tokens"].sum() == sum(request.compute_key()[2] for request in successful_requests)
        return result

    expected = run_shuffled(0)
    assert set(expected.answers["status"]) == {"correct", "wrong", "error"}

    @settings(max_examples=12)
    @given(seed=st.integers(1, 2**32), lookup_size=st.integers(1, 40), max_buffered_count=st.integers(1, 40))
    def check_order(seed, lookup_size, max_buffered_count):
        monkeypatch.setattr(request_stream, "LOOKUP_SIZE", lookup_size)
        monkeypatch.setattr(request_stream, "MAX_BUFFERED_COUNT", max_buffered_count)
        actual = run_shuffled(seed)
        assert actual.answers.equals(expected.answers)
        assert actual.summary == expected.summary

    check_order()


@pytest.mark.parametrize("judge", [None, "judge"])
def test_completion_order_does_not_change_trees(monkeypatch, judge):
    def synthesize_shuffled(seed):
        def open_model(name, *_):
            return name, ShufflingBackend(seed, lambda request: next(FakeSynthesisModel().generate([request])))

        monkeypatch.setenv("EYECHART_CACHE", f"cache-{seed}")
        monkeypatch.setattr("eyechart.models.session.open_model", open_model)
        eyechart.synthesize(DEMO_IMAGES[1:4], model="m", judge=judge, out=f"out-{seed}", budget=12, top_k=3)
        return read_synthesis_files(f"out-{seed}")

    expected = synthesize_shuffled(0)
    assert expected["sharegpt_train.jsonl"]
    assert synthesize_shuffled(1) == expected


def test_dry_run_counts_duplicate_requests_once(tmp_path, monkeypatch):
    monkeypatch.setattr(request_stream, "LOOKUP_SIZE", 2)
    plan = eyechart.run(write_chains(tmp_path, 5), model=StubModel("A"), blind=True, dry_run=True)
    assert (plan.questions, plan.calls) == (30, 15 + 3)


def test_duplicates_of_a_request_in_flight_are_bounded_and_sent_once(monkeypatch):
    monkeypatch.setattr(request_stream, "LOOKUP_SIZE", 10)
    monkeypatch.setattr(request_stream, "MAX_BUFFERED_COUNT", 50)
    backend = ShufflingBackend(0, lambda request: Reply("A"))
    indices = iter(range(1000))
    with ReplyStore() as store:
        client = CachedClient(backend, store)
        stream = client.create_stream()
        stream.set_requests((index, make_request("same")) for index in indices)
        batch_sizes = [len(completions) for completions in client.generate_completions(stream)]
    assert len(backend.requests) == 1
    assert sum(batch_sizes) == 1000
    assert max(batch_sizes) <= 60


def test_submitted_request_waits_for_the_end_of_the_current_image():
    stream = request_stream.RequestStream(lambda keys: {}, lambda count: None)
    stream.set_requests(enumerate([make_request("a0", "aa" * 32), make_request("a1", "aa" * 32), make_request("b")]))
    stream.take_request()
    stream.submit(3, make_request("next step"))
    assert [request.text for _, request in iter(stream.take_request, None)] == ["a1", "next step", "b"]


def test_remaining_count_excludes_stored_replies(monkeypatch):
    monkeypatch.setattr(request_stream, "LOOKUP_SIZE", 20)
    requests = [make_request(str(index)) for index in range(200)]
    with ReplyStore() as store:
        CachedClient(ShufflingBackend(0, lambda request: Reply("A")), store).get_replies(requests[::4])
        backend = ShufflingBackend(0, lambda request: Reply("B"))
        replies = CachedClient(backend, store).get_replies(requests)
    assert [reply.text for reply in replies] == ["A", "B", "B", "B"] * 50
    assert (backend.remaining_counts[0], backend.remaining_counts[-1]) == (150, 0)


def test_backend_that_drops_a_request_stops_the_run():
    class RequestDroppingBackend(ShufflingBackend):
        def generate_replies(self, source, cancellation):
            source.take_request()
            yield from super().generate_replies(RequestQueue(), cancellation)

    with ReplyStore() as store:
        (reply,) = CachedClient(RequestDroppingBackend(0, None), store).get_replies([make_request("a")])
    assert reply.error == "not asked: the backend ended without a reply to 1 requests"
