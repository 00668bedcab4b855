"""Request payloads and the parsing of responses."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scripted_server import Response, ScriptedServer, make_completion, make_error_response, make_requests, send_requests

from eyechart.errors import ModelError
from eyechart.models.openai_api.errors import ApiError, ApiErrorType, parse_error
from eyechart.models.openai_api.responses import parse_reply
from eyechart.types import ImageRef, Message, Reply, Request

TEMPERATURE_ERROR = "Unsupported value: 'temperature' does not support 0 with this model."


def get_fields(call):
    return {name: value for name, value in call.body.items() if name not in ("model", "messages")}


def fetch_reply(response, **params):
    with ScriptedServer(lambda _: response) as server:
        return send_requests(server, make_requests(1, **params))[0]


def test_payload_contains_messages_and_fields():
    Image.new("RGB", (8, 8)).save("a.png")
    messages = [
        ("system", ("Be brief.",)),
        ("user", ("One?",)),
        ("assistant", ("A",)),
        ("user", ("两?", ImageRef("a.png", "a"))),
    ]
    fields = {"reasoning_effort": "low", "detail": "high"}
    with ScriptedServer() as server:
        request = Request(tuple(Message(*message) for message in messages))
        (reply,) = send_requests(
            server, [request], "openai:org/m:7b", api_fields=fields, template={"enable_thinking": False}
        )
    (call,) = server.calls
    assert call.body["model"] == "org/m:7b"
    assert call.body["messages"][:3] == [{"role": role, "content": text} for role, (text,) in messages[:3]]
    text, image = call.body["messages"][3]["content"]
    assert (text["text"], image["image_url"]["detail"]) == ("两?", "high")
    assert get_fields(call) == {
        "temperature": 0,
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert reply == Reply("A", input_tokens=100, output_tokens=2, served_by="scripted-1")


def test_seed_is_deterministic_and_differs_by_sample():
    requests = [make_requests(1, temperature=0.7, sample=sample)[0] for sample in (0, 1, 0)]
    with ScriptedServer(lambda call: str(call.body["seed"])) as server:
        first_seed, second_seed, repeated_seed = (int(reply.text) for reply in send_requests(server, requests))
    assert first_seed == repeated_seed != second_seed
    assert max(first_seed, second_seed) < 2**31


def simulate_reasoning_model(call):
    if "max_tokens" in call.body:
        return make_error_response(
            400, "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        )
    return make_error_response(400, TEMPERATURE_ERROR) if "temperature" in call.body else "A"


def test_unsupported_fields_are_detected_once():
    with ScriptedServer(simulate_reasoning_model) as server:
        replies = send_requests(server, make_requests(20, max_tokens=9), parallel=4)
    assert get_fields(server.calls[-1]) == {"max_completion_tokens": 9}
    assert len(server.calls) <= 20 + 2 * 4
    ((text, (caveat,)),) = {(reply.text, reply.caveats) for reply in replies}
    assert text == "A"
    assert "does not support temperature" in caveat


@pytest.mark.parametrize(("params", "fields"), [({"temperature": 0.7}, {}), ({}, {"temperature": 0})])
def test_explicit_temperature_is_never_dropped(params, fields):
    with ScriptedServer(simulate_reasoning_model) as server:
        with pytest.raises(ModelError, match=r"does not support 0.*temperature=null"):
            send_requests(server, make_requests(2, **params), api_fields=fields)
        assert send_requests(server, make_requests(1, **params), api_fields={"temperature": None})[0].text == "A"


def test_error_that_only_quotes_field_changes_nothing(caplog):
    def script(call):
        if call.text == "q0":
            return make_error_response(400, f"Unsupported image in {call.body}, asked 9 times per day")
        return "A"

    with ScriptedServer(script) as server:
        assert [reply.text for reply in send_requests(server, make_requests(2), parallel=1)] == ["", "A"]
    assert (get_fields(server.calls[-1]), caplog.text) == ({"temperature": 0}, "")


def test_unsupported_seed_is_dropped_with_caveat():
    rejection = Response([{"error": {"code": 400, "message": 'Unknown name "seed": Cannot find field.'}}], 400)
    with ScriptedServer(lambda call: rejection if "seed" in call.body else "A") as server:
        (reply,) = send_requests(server, make_requests(1, temperature=0.5))
    assert get_fields(server.calls[-1]) == {"temperature": 0.5}
    assert "does not support seed" in reply.caveats[0]


@pytest.mark.parametrize(
    ("response", "text", "finish_reason", "reasoning"),
    [
        (make_completion(""), "", "stop", None),
        (make_completion(None, "length"), "", "length", None),
        (Response({"choices": [{"finish_reason": "length"}]}), "", "length", None),
        (make_completion(None, refusal="I cannot."), "I cannot.", "refusal", None),
        (make_completion("B", reasoning_content="Not A."), "B", "stop", "Not A."),
        (make_completion(None, reasoning="Hm."), "", "stop", "Hm."),
        (make_completion([{"type": "thinking", "thinking": []}, {"type": "text", "text": "C"}]), "C", "stop", None),
        (make_completion("A\ud83d", None), "A?", "stop", None),
    ],
)
def test_reply_is_parsed(response, text, finish_reason, reasoning):
    reply = fetch_reply(response)
    assert (reply.text, reply.finish_reason, reply.reasoning, reply.error) == (text, finish_reason, reasoning, None)


def test_hidden_reasoning_counts_as_output_tokens():
    response = make_completion("A")
    response.body["usage"]["total_tokens"] = 600
    assert fetch_reply(response).output_tokens == 500


@pytest.mark.parametrize(
    "response", [make_completion(None, "content_filter"), make_error_response(400, "No.", code="content_filter")]
)
def test_content_filter_fails_request_without_retry(response):
    with ScriptedServer(lambda _: response) as server:
        assert all("content filter" in reply.error for reply in send_requests(server, make_requests(30)))
    assert len(server.calls) == 30


@pytest.mark.parametrize(
    ("status", "headers", "body", "expected_type", "expected_retry_after"),
    [
        (429, {"retry-after": "7"}, "", ApiErrorType.RATE_LIMITED, 7),
        (429, {"retry-after": "7", "retry-after-ms": "6500"}, "", ApiErrorType.RATE_LIMITED, 6.5),
        (503, {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, "", ApiErrorType.TRANSIENT, 0),
        (429, {"retry-after": "nan"}, "", ApiErrorType.RATE_LIMITED, None),
        (429, {}, '{"message": "You exceeded your current quota", "retryDelay": "21s"}', ApiErrorType.RATE_LIMITED, 21),
        (429, {}, '{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}', ApiErrorType.FATAL, None),
        (
            429,
            {},
            '{"error": {"message": "Request too large for m on tokens per min"}}',
            ApiErrorType.INVALID_REQUEST,
            None,
        ),
        (400, {}, '[{"error": {"message": "API key not valid."}}]', ApiErrorType.AUTHENTICATION, None),
        (413, {}, "<html>", ApiErrorType.INVALID_REQUEST, None),
        (524, {}, "[" * 100_000, ApiErrorType.TRANSIENT, None),
    ],
    ids=range(10),
)
def test_error_response_is_classified(status, headers, body, expected_type, expected_retry_after):
    error = parse_error(status, headers, body)
    assert (error.type, error.retry_after) == (expected_type, expected_retry_after)


FIELD_NAMES = st.sampled_from(
    ["choices", "message", "content", "error", "code", "usage", "logprobs", "top_logprobs", "token", "logprob"]
)
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda child: st.lists(child, max_size=2) | st.dictionaries(FIELD_NAMES, child, max_size=3),
)


@given(JSON_VALUES, FIELD_NAMES, st.sampled_from([(), ("A", "B")]))
def test_any_body_gives_reply_or_api_error(value, name, choices):
    def replace_field(node):
        if isinstance(node, dict):
            return {key: value if key == name else replace_field(child) for key, child in node.items()}
        return [replace_field(child) for child in node] if isinstance(node, list) else node

    body = json.dumps(replace_field({**make_completion("A", top_logprobs={"A": -1, "B": -2}).body, "error": None}))
    try:
        reply = parse_reply(body, choices, str)
    except ApiError as error:
        assert error.message
    else:
        assert reply.probabilities is None or sum(reply.probabilities) == pytest.approx(1)


def make_likelihood_completion(token_probabilities):
    top_logprobs = {token: math.log(probability) for token, probability in token_probabilities.items()}
    return make_completion(next(iter(token_probabilities)), "length", top_logprobs=top_logprobs)


@pytest.mark.parametrize(
    ("choices", "token_probabilities", "text", "probabilities"),
    [
        (("A", "B", "C"), {"A": 0.3, "B": 0.25, " B": 0.25, " a": 0.1, "Answer": 0.1}, "B", (0.375, 0.625, 0)),
        (("yes", "no"), {"No": 0.4, "Yes": 0.3, " yes": 0.2, "YES": 0.1}, "yes", (0.6, 0.4)),
        (("petunia", "red ginger"), {"Pet": 0.6, " red": 0.2, "The": 0.2}, "petunia", (0.75, 0.25)),
        (("A", "B"), {"The": 0.9, "I": 0.1}, "The", None),
    ],
)
def test_likelihood_sums_token_probabilities(choices, token_probabilities, text, probabilities):
    reply = fetch_reply(make_likelihood_completion(token_probabilities), choices=choices)
    assert (reply.text, reply.finish_reason) == (text, "stop")
    assert reply.probabilities == (probabilities and pytest.approx(probabilities))


def test_likelihood_reports_the_mass_of_the_choices():
    response = make_likelihood_completion({"<think>": 0.999, "yes": 2e-6, "no": 1e-6})
    assert fetch_reply(response, choices=("yes", "no")).choice_mass == pytest.approx(3e-6)
    assert fetch_reply(response, choices=("A", "B")).choice_mass == 0


def test_likelihood_requests_one_token_and_max_top_logprobs():
    def script(call):
        rejection = make_error_response(400, "Invalid value for 'top_logprobs': must be less than or equal to 5.")
        return (
            rejection if call.body["top_logprobs"] > 5 else make_completion("A", top_logprobs={"A": 0, "B": -math.inf})
        )

    with ScriptedServer(script) as server:
        assert send_requests(server, make_requests(1, choices=("A", "B"), max_tokens=50))[0].probabilities == (1, 0)
    assert get_fields(server.calls[-1]) == {"temperature": 1, "max_tokens": 1, "logprobs": True, "top_logprobs": 5}


@pytest.mark.parametrize(
    ("choices", "response", "message"),
    [
        (("A", "B"), "A", "sends no logprobs"),
        (("A", "B"), make_error_response(400, "logprobs is not enabled"), "logprobs is not enabled"),
        (("red rose", "Red tulip", "iris"), "A", "cannot distinguish red rose, Red tulip"),
        (
            ("primrose", "primula"),
            make_likelihood_completion({"prim": 0.9, "The": 0.1}),
            "cannot distinguish primrose, primula",
        ),
    ],
)
def test_unsupported_likelihood_stops_run(choices, response, message):
    with pytest.raises(ModelError, match=message):
        fetch_reply(response, choices=choices)
