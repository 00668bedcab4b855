"""Concurrency, request order, retries and cancellation."""

import asyncio
import threading
import time
from contextlib import closing

import pytest
import tenacity
from PIL import Image
from scripted_server import (
    DISCONNECT,
    HANG,
    TRUNCATE_BODY,
    Response,
    ScriptedServer,
    make_completion,
    make_error_response,
    make_requests,
    send_requests,
)

from eyechart.cancellation import CancellationToken
from eyechart.config.model import ModelSettings
from eyechart.errors import ModelError
from eyechart.models.base import RequestQueue
from eyechart.models.openai_api import OpenAIBackend, backoff, dispatcher, image_encoding, retry
from eyechart.models.openai_api.errors import ApiError, ApiErrorType


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(backoff, "BACKOFF_SECONDS", 0.004)
    monkeypatch.setattr(retry, "OUTAGE_SECONDS", 0.5)


def make_image_requests(image_count, requests_per_image):
    for gray_level in range(image_count):
        Image.new("L", (8, 8), gray_level).save(f"{gray_level}.png")
    return [
        request
        for gray_level in range(image_count)
        for request in make_requests(requests_per_image, f"{gray_level}.png")
    ]


def open_backend(server, **settings):
    return closing(OpenAIBackend("openai:m", ModelSettings(base_url=server.url, **settings)))


@pytest.mark.parametrize(("image_count", "requests_per_image"), [(1, 24), (24, 1), (3, 8)])
def test_calls_in_flight_equal_parallel(image_count, requests_per_image):
    barrier = threading.Barrier(8, timeout=10)
    with ScriptedServer(lambda call: str(barrier.wait())) as server:
        assert not any(
            reply.error
            for reply in send_requests(server, make_image_requests(image_count, requests_per_image), parallel=8)
        )
    assert (server.max_in_flight_count, len(server.calls)) == (8, 24)


def test_first_request_on_image_completes_before_others_start(monkeypatch):
    monkeypatch.setattr(dispatcher, "_WARM_UP_SECONDS", 0.5)
    cached_images = set()
    cache_hits = []

    def script(call):
        cache_hits.append(call.images[0] in cached_images)
        time.sleep(0.05)
        cached_images.add(call.images[0])
        return "A"

    with ScriptedServer(script) as server:
        send_requests(server, make_image_requests(20, 3), parallel=4)
    assert sum(cache_hits) >= 40 - 2  # the last image's requests fill slots that would otherwise idle


def test_image_prefetch_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatcher, "PREFETCH_BYTES", 1)
    monkeypatch.setattr(image_encoding, "CACHE_BYTES", 1500)
    encode_calls = []
    original_encode = image_encoding.encode_image
    monkeypatch.setattr(
        image_encoding, "encode_image", lambda *arguments: encode_calls.append(1) or original_encode(*arguments)
    )
    with ScriptedServer(lambda _: str(len(encode_calls) - len(server.calls) // 2)) as server:
        assert max(int(reply.text) for reply in send_requests(server, make_image_requests(40, 2))) <= 5
    assert len(encode_calls) == 40


def test_image_larger_than_cache_is_sent(monkeypatch):
    monkeypatch.setattr(image_encoding, "CACHE_BYTES", 1)
    with ScriptedServer() as server:
        assert [reply.text for reply in send_requests(server, make_image_requests(1, 2))] == ["A", "A"]


def test_backend_works_inside_running_event_loop():
    async def run_notebook_cell():
        return send_requests(server, make_requests(3))

    with ScriptedServer(lambda call: call.text) as server:
        assert [reply.text for reply in asyncio.run(run_notebook_cell())] == ["q0", "q1", "q2"]
    assert "eyechart-api" not in [thread.name for thread in threading.enumerate()]


TRANSIENT_ERRORS = {
    "429": make_error_response(429),
    "500": make_error_response(500),
    "disconnect": DISCONNECT,
    "truncated body": TRUNCATE_BODY,
    "html": Response(b"<html>\xff"),
    "not gzip": Response(b"{}", headers={"Content-Encoding": "gzip"}),
    "no choices": Response({"choices": []}),
    "null content": make_completion(None),
    "aborted": make_completion("Half", "abort"),
    "error inside 200": Response({"error": {"code": 502, "message": "upstream"}}),
}


@pytest.mark.parametrize("error_name", TRANSIENT_ERRORS)
def test_transient_errors_are_retried_and_persistent_errors_are_returned(error_name):
    with ScriptedServer(
        lambda call: TRANSIENT_ERRORS[error_name] if call.attempt < 2 or call.text == "q1" else "B"
    ) as server:
        replies = send_requests(server, make_requests(3))
    assert [(reply.text, reply.error is None) for reply in replies] == [("B", True), ("", False), ("B", True)]


def test_retry_waits_for_retry_after():
    rate_limit = make_error_response(429, headers={"Retry-After": "0.4"})
    with ScriptedServer(lambda call: "A" if call.attempt else rate_limit) as server:
        send_requests(server, make_requests(1))
    assert server.calls[1].time - server.calls[0].time >= 0.4


@pytest.mark.parametrize(("status", "expected_count"), [(400, 1), (500, 8), (429, 11)])
def test_attempt_limit_depends_on_error_type(status, expected_count):
    with ScriptedServer(lambda _: make_error_response(status)) as server:
        assert send_requests(server, make_requests(1))[0].error.startswith(f"HTTP {status}")
    assert len(server.calls) == expected_count


def test_attempts_are_counted_separately_for_each_error_type():
    statuses = [500] * 7 + [429] * 10

    def script(call):
        if call.attempt == len(statuses):
            return "A"
        return make_error_response(statuses[call.attempt], headers={"Retry-After": "0"})

    with ScriptedServer(script) as server:
        assert send_requests(server, make_requests(1))[0].text == "A"


def test_rate_limited_request_is_retried_while_other_requests_succeed():
    other_call_received = threading.Event()
    finished = threading.Event()

    def script(call):
        if call.text != "q0":
            other_call_received.set()
            finished.wait(0.01)
            return "A"
        if call.attempt == 15:
            finished.set()
            return "B"
        other_call_received.clear()
        other_call_received.wait(10)
        return make_error_response(429, headers={"Retry-After": "0.02"})

    with ScriptedServer(script) as server:
        assert send_requests(server, make_requests(400), parallel=2)[0].text == "B"


@pytest.mark.parametrize(
    ("error_type", "attempt_count", "expected_factor"),
    [
        (ApiErrorType.TRANSIENT, 1, 1),
        (ApiErrorType.TRANSIENT, 3, 4),
        (ApiErrorType.TRANSIENT, 7, 16),
        (ApiErrorType.RATE_LIMITED, 10, 128),
    ],
)
def test_backoff_doubles_up_to_limit_with_jitter(error_type, attempt_count, expected_factor):
    retrying = backoff.create_retrying(lambda: False)
    state = tenacity.RetryCallState(retrying, None, (), {})
    state.set_exception((ApiError, ApiError(error_type, "failed"), None))
    state.attempt_number = attempt_count
    ratios = [retrying.wait(state) / (expected_factor * backoff.BACKOFF_SECONDS) for _ in range(500)]
    assert 0.75 <= min(ratios) < 0.8
    assert 1.2 < max(ratios) <= 1.25


def test_hung_call_times_out(monkeypatch):
    monkeypatch.setenv("EYECHART_API_TIMEOUT", "0.4")
    with ScriptedServer(lambda _: HANG) as server:
        assert send_requests(server, make_requests(1))[0].error == "no reply within 0.4 s"


@pytest.mark.parametrize(
    ("primary_outcome", "hedge_outcome", "expected_text"),
    [(HANG, "hedge", "hedge"), ("slow", HANG, "slow"), (HANG, make_error_response(500), "third")],
)
def test_overdue_call_is_hedged_and_not_cancelled(monkeypatch, primary_outcome, hedge_outcome, expected_text):
    monkeypatch.setattr(retry, "MIN_HEDGE_DELAY_SECONDS", 0.1)
    hedge_received = threading.Event()

    def script(call):
        if call.text == "q0":
            return "quick"
        if call.attempt:
            hedge_received.set()
            return hedge_outcome if call.attempt == 1 else "third"
        return hedge_received.wait(20) and primary_outcome

    with ScriptedServer(script) as server:
        assert send_requests(server, make_requests(2), parallel=1)[1].text == expected_text


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (make_error_response(401, "Incorrect API key"), "Incorrect API key"),
        (make_error_response(404, "The model `m` does not exist"), "does not exist. Check the model's name"),
        (make_error_response(429, "Check your plan", type="insufficient_quota"), "quota is exhausted"),
        (make_error_response(429, headers={"Retry-After": "86400"}), "Retry-After is 86,400 s"),
        (make_error_response(429, "slow down", headers={"Retry-After": "0"}), "slow down"),
        (make_error_response(400, "images are not accepted"), "images are not accepted"),
        (Response({"detail": [{"loc": ["body", "top_k"], "msg": "not allowed"}]}, 422), "top_k"),
        (make_error_response(500, "CUDA error"), "CUDA error"),
        (Response(b"<html>Sign in</html>"), "not a chat completion"),
    ],
)
def test_server_wide_error_stops_run(response, message):
    with ScriptedServer(lambda _: response) as server, pytest.raises(ModelError, match=message):
        send_requests(server, make_image_requests(1, 5000))
    assert len({call.text for call in server.calls}) < 50


def test_rejected_field_stops_single_request_run():
    rejection = make_error_response(400, "Unrecognized request argument: top_k")
    with ScriptedServer(lambda _: rejection) as server, pytest.raises(ModelError, match="top_k"):
        send_requests(server, make_requests(1), api_fields={"top_k": 3})


@pytest.mark.parametrize(
    "response",
    [make_error_response(400, "too long for this model"), make_error_response(403), make_error_response(500)],
)
def test_consecutive_invalid_requests_do_not_block_valid_requests(response):
    invalid_texts = {f"q{index}" for index in range(40)}
    with ScriptedServer(lambda call: response if call.text in invalid_texts else "A") as server:
        replies = send_requests(server, make_requests(50))
    assert [reply.error is None for reply in replies] == [False] * 40 + [True] * 10
    assert sum(not call.text.startswith("q") for call in server.calls) <= 3


def test_server_crash_stops_run_after_yielding_replies():
    replies = []
    with (
        ScriptedServer() as server,
        open_backend(server) as backend,
        pytest.raises(ModelError, match="cannot be reached"),
    ):
        for reply_batch in backend.generate_replies(RequestQueue(make_requests(100_000)), CancellationToken()):
            replies += reply_batch
            if len(replies) > 50 and not server.stopped.is_set():
                server.stop()
    assert 50 < len(replies) <= len(server.calls)
    assert not any(reply.error for _, reply in replies)


def test_short_outage_fails_no_request(monkeypatch):
    monkeypatch.setattr(retry, "OUTAGE_SECONDS", 20)

    def script(call):
        is_down = len(server.calls) > 20 and call.time < server.calls[20].time + 1  # longer than a request's retries
        return make_error_response(503) if is_down else "A"

    with ScriptedServer(script) as server:
        assert {reply.text for reply in send_requests(server, make_requests(100))} == {"A"}


def test_calls_in_flight_complete_when_quota_is_exhausted():
    def script(call):
        time.sleep(0.1 if call.text == "q0" else 0.3)
        return make_error_response(429, type="insufficient_quota") if call.text == "q0" else "A"

    replies = []
    with ScriptedServer(script) as server, open_backend(server, parallel=4) as backend, pytest.raises(ModelError):
        for reply_batch in backend.generate_replies(RequestQueue(make_requests(100)), CancellationToken()):
            replies += reply_batch
    assert len(replies) == len(server.calls) - 1 == 3


def test_cancellation_completes_calls_and_starts_none():
    cancellation = CancellationToken()

    def script(call):
        if len(server.calls) == 4:
            cancellation.reason = "cost"
        while not cancellation.reason:
            time.sleep(0.01)
        return make_error_response(429, headers={"Retry-After": "200"}) if call.text == "q0" else "A"

    with ScriptedServer(script) as server, open_backend(server, parallel=4) as backend:
        batches = backend.generate_replies(RequestQueue(make_requests(100)), cancellation)
        replies = [pair for batch in batches for pair in batch]
    assert (len(replies), len(server.calls)) == (3, 4)


def test_abort_in_flight_drops_hung_calls():
    cancellation = CancellationToken()

    def script(call):
        if len(server.calls) == 10 + 4:
            cancellation.reason = "interrupted"
            cancellation.abort_in_flight = True
        return "A" if int(call.text[1:]) < 10 else HANG

    with ScriptedServer(script) as server, open_backend(server, parallel=4) as backend:
        batches = backend.generate_replies(RequestQueue(make_requests(100)), cancellation)
        replies = [pair for batch in batches for pair in batch]
    assert sorted(request_id for request_id, _ in replies) == list(range(10))
