"""The behavior of particular servers, and the reuse of their stored replies."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scripted_server import Response, ScriptedServer, make_completion, make_error_response, make_requests, send_requests

import eyechart
from eyechart.config.model import ClientSettings
from eyechart.config.redaction import digest_secrets, redact_secrets
from eyechart.errors import InputError, ModelError
from eyechart.models.cost import Prices
from eyechart.models.openai_api import backoff
from eyechart.models.session import ModelSession
from eyechart.types import Reply

SECRET = "hunter2-0123456789"
OLLAMA_MODELS = [{"id": "m:latest", "owned_by": "library", "created": 1}]


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(backoff, "BACKOFF_SECONDS", 0.001)


def get_replies(server, requests, **settings):
    """Return the replies of one command, and its client."""
    with ModelSession() as session:
        client = session.open_client("openai:m", ClientSettings.from_keywords({"base_url": server.url, **settings}))
        replies = client.get_replies(requests)
    session.raise_if_failed()
    session.log_cost()
    return replies, client


def run_benchmark(server, **settings):
    rows = [{"id": f"q{index}", "question": f"q{index}", "options": ["x", "y"], "answer": "A"} for index in range(3)]
    Path("questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return eyechart.run("questions.jsonl", model="openai:m", base_url=server.url, **settings)


def test_version_is_checked_once_before_stored_replies_are_used():
    requests = make_requests(3)
    with ScriptedServer() as server:
        get_replies(server, requests[:2])
        assert not server.probe_calls
        _, client = get_replies(server, requests * 2)
        assert (client.reused_count, client.received_count) == (2, 1)
        assert [call.body["max_tokens"] for call in server.probe_calls] == [16]
        server.version = "june"
        server.script = lambda _: make_completion("B", model="june")
        replies, client = get_replies(server, requests)
    assert {reply.text for reply in replies} == {"B"}
    assert (client.reused_count, client.received_count, client.versions) == (0, 3, {"june"})


def test_dry_run_and_fresh_run_send_no_probe():
    with ScriptedServer() as server:
        run_benchmark(server)
        assert run_benchmark(server, dry_run=True).calls == 0
        run_benchmark(server, fresh=True)
    assert (len(server.calls), server.probe_calls) == (6, [])


def test_failed_version_check_names_the_version_that_is_used(caplog):
    with ScriptedServer() as server:
        get_replies(server, make_requests(2))
        server.probe_script = lambda _: make_error_response(503)
        _, client = get_replies(server, make_requests(2))
    assert (client.reused_count, len(server.probe_calls)) == (2, 3)
    assert "could not be checked (HTTP 503" in caplog.text
    assert "stored replies of scripted-1" in caplog.text


def test_sglang_checkpoint_under_a_fixed_name_is_detected():
    info = {"model_path": "step-1"}
    entries = [{"id": "base", "root": "base", "owned_by": "sglang"}, {"id": "lora", "parent": "base"}]
    with ScriptedServer(models=lambda call: Response(info) if call.path == "/get_model_info" else entries) as server:
        get_replies(server, make_requests(1))
        info["model_path"] = "step-2"
        assert get_replies(server, make_requests(1))[1].reused_count == 0
        server.probe_script = lambda _: Response(make_completion("OK").body | {"metadata": {"weight_version": "7"}})
        assert get_replies(server, make_requests(1))[1].reused_count == 0


def test_caveat_is_logged_once_per_command_for_stored_replies_too(caplog):
    rejection = make_error_response(400, "Unsupported value: 'temperature'")
    with ScriptedServer(lambda call: rejection if "temperature" in call.body else "A") as server:
        for command_count in (1, 2):
            get_replies(server, make_requests(5))
            assert caplog.text.count("does not support temperature") == command_count


@pytest.mark.parametrize("is_any_finished", [True, False])
def test_reply_truncated_before_a_lone_closing_tag_is_not_graded(is_any_finished):
    def script(call):
        if is_any_finished and call.text.startswith("q2"):
            return "Not B.</think>A"
        return make_completion("The answer is A. But wait,", "length")

    with ScriptedServer(script) as server:
        server.probe_script = lambda _: "Simple.</think>OK"
        for _ in range(2):
            result = run_benchmark(server, parallel=1)
            assert result.summary.correct == is_any_finished
            assert result.answers.select("reply", "reasoning").row(0) == ("", "The answer is A. But wait,")
    assert len(server.calls) == 3


def test_truncated_reply_of_a_model_without_reasoning_is_kept():
    with ScriptedServer(lambda _: make_completion("The answer is A. It", "length")) as server:
        assert run_benchmark(server).summary.correct == 3


def test_truncated_reply_that_the_server_counts_as_reasoning_has_no_text():
    response = make_completion("A or", "length")
    response.body["usage"]["completion_tokens_details"] = {"reasoning_tokens": 2}
    with ScriptedServer(lambda _: response) as server:
        (reply,) = send_requests(server, make_requests(1))
    assert (reply.text, reply.reasoning) == ("", "A or")


def test_openrouter_402_is_retried_only_with_retry_after():
    rejection = make_error_response(402, headers={"Retry-After": "0.01"})
    with ScriptedServer(lambda call: "A" if call.attempt else rejection) as server:
        assert send_requests(server, make_requests(1))[0].text == "A"
        server.script = lambda _: make_error_response(402)
        with pytest.raises(ModelError, match="quota"):
            send_requests(server, make_requests(1))


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (make_error_response(400, metadata={"raw": '{"error": "bad size"}', "provider_name": "P"}), "bad size.*: P"),
        (Response({"choices": [{"message": {"content": "A"}, "error": {"code": 400, "message": "cut"}}]}), "cut"),
        (make_completion("", None), "no finish reason"),
        (make_completion(" ", None, reasoning="Hm"), "no finish reason"),
        (Response(b"<html>", 413), "--max-pixels"),
    ],
)
def test_failure_is_an_error_with_its_cause(response, message):
    with ScriptedServer(lambda _: response) as server:
        (reply,) = send_requests(server, make_requests(1))
    assert all(part in reply.error for part in message.split(".*"))


@pytest.mark.parametrize(
    ("owner", "expected"),
    [
        ("vllm", {"repetition_penalty": 1, "top_k": -1, "min_p": 0.2, "top_p": 0.5}),
        ("sglang", {"repetition_penalty": 1, "top_k": -1, "min_p": 0.2, "top_p": 0.5}),
        ("llamacpp", {"repeat_penalty": 1, "top_k": 0, "min_p": 0.2, "top_p": 0.5}),
    ],
)
def test_server_sampling_defaults_are_overridden(owner, expected):
    with ScriptedServer(models=[{"id": "m", "owned_by": owner}]) as server:
        get_replies(server, make_requests(1, temperature=1, top_p=0.5), api_fields={"min_p": 0.2})
    assert server.calls[0].body.items() >= expected.items()


def test_ollama_gets_its_own_field_or_a_refusal():
    with ScriptedServer(models=OLLAMA_MODELS) as server:
        get_replies(server, make_requests(1), template={"enable_thinking": False})
        with pytest.raises(InputError, match="Ollama ignores --template style"):
            get_replies(server, make_requests(1), template={"style": "brief"})
    (call,) = server.calls
    assert call.body["reasoning_effort"] == "none"
    assert "chat_template_kwargs" not in call.body


@pytest.mark.parametrize(
    ("image_count", "image_tokens", "is_truncated"),
    [(1, 768, False), (2, 768, False), (3, 768, True), (1, 3000, True), (0, 0, False)],
)
def test_ollama_truncation_is_an_error(image_count, image_tokens, is_truncated):
    def script(call):
        response = make_completion("A")
        kept_count = min(len(call.images), 2048 // 768)
        response.body["usage"] = {"prompt_tokens": min(20 + kept_count * image_tokens, 2048), "completion_tokens": 1}
        return response

    Image.new("RGB", (8, 8)).save("abcdef01", "PNG")
    status = Response({"models": [{"name": "m:latest", "context_length": 2048}]})
    with ScriptedServer(script, lambda call: status if call.path == "/api/ps" else OLLAMA_MODELS) as server:
        (reply,), _ = get_replies(server, make_requests(1, *["abcdef01"] * image_count))
    assert ("OLLAMA_CONTEXT_LENGTH" in (reply.error or ""), reply.text) == (is_truncated, "" if is_truncated else "A")


def test_cost_counts_cached_tokens_and_has_a_unit(caplog):
    response = make_completion("A")
    response.body["usage"]["prompt_tokens_details"] = {"cached_tokens": 80}
    prices = {"price_in": 1000, "price_out": 2000}
    with ScriptedServer(lambda _: response) as server:
        replies, _ = get_replies(server, make_requests(1), **prices, price_cached=100, currency="EUR")
    assert replies == [Reply("A", input_tokens=100, output_tokens=2, served_by="scripted-1", cached_tokens=80)]
    assert "Spent 0.0320 EUR" in caplog.text
    assert Prices.from_settings(prices).compute_cost(100, 2, 80) == pytest.approx(0.104)
    assert Prices.from_settings({"price_in": None}) is None


def test_secret_settings_are_sent_but_never_recorded(caplog):
    caplog.set_level("DEBUG")
    api_fields = {"extra": [{"X-Api-Key": f"{SECRET}a"}], "options": json.dumps({"password": f"{SECRET}b"})}
    template = {"accessToken": f"{SECRET}c"}

    def script(call):
        return make_error_response(400, str(call.body)[-300:]) if call.text.startswith("q0") else "A"

    with ScriptedServer(script) as server:
        result = run_benchmark(server, api_fields=api_fields, template=template, out="run")
    assert server.calls[0].body.items() >= (api_fields | {"chat_template_kwargs": template}).items()
    assert result.answers["error"][0].count("[key]") == 3
    paths = [*Path("run").rglob("*"), *Path(os.environ["EYECHART_CACHE"]).rglob("*")]
    assert not [path for path in paths if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert SECRET not in caplog.text


def test_only_a_secret_that_can_change_a_reply_changes_the_identity():
    with ScriptedServer() as server:
        for name, expected_count in (("api_fields", 1), ("template", 0)):
            get_replies(server, make_requests(1), **{name: {"secret": "a"}})
            assert get_replies(server, make_requests(1), **{name: {"secret": "b"}})[1].reused_count == expected_count


@given(
    st.sampled_from(["api_key", "APIKey", "key", "hf_token", "Authorization", "client-secret", "db.password", "auth"]),
    st.lists(st.sampled_from(["list", "object", "json"]), max_size=4),
)
def test_secret_is_redacted_at_any_depth(name, wrappers):
    value = {name: SECRET}
    for wrapper in wrappers:
        value = {"list": [value], "object": {"a": value}, "json": json.dumps({"a": value})}[wrapper]
    assert SECRET not in json.dumps([redact_secrets({"a": value}), digest_secrets({"a": value})])


def test_ordinary_settings_are_not_redacted():
    arguments = {"max_tokens": 5, "prompt_cache_key": "a", "eos_token": "</s>", "stop_token_ids": [1], "key": 1}
    arguments |= {"author": "me", "keyword": "k", "use_auth_token": False, "generation_config": '{"top_k":  20}'}
    assert redact_secrets(arguments) == digest_secrets(arguments) == arguments
