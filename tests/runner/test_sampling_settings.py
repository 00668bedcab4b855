"""--top-p, --top-k, --min-p, the penalties and --stop, from the command line to the model."""

import math
import pickle
import shutil
from pathlib import Path

import pytest
from helpers import StubModel, run_cli, write_color_benchmark
from scripted_server import ScriptedServer, make_error_response

import eyechart
from eyechart import InputError, ModelError, RunSettings
from eyechart.files import compute_digest
from eyechart.types import ImageRef, Message, Request, SamplingParams

NEUTRAL_SETTINGS = {
    "top_p": 1,
    "top_k": 0,
    "min_p": -0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "stop": [],
}
STANDARD_SETTINGS = {"top_p": 0.8, "presence_penalty": 1.5, "stop": ["\n", "END"]}
EXTENDED_SETTINGS = {"top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}
OLLAMA_MODEL = {"id": "m:latest", "owned_by": "library"}
TRANSFORMERS_MODEL = {"id": "m", "owned_by": "", "status": {"value": "loaded"}}


@pytest.fixture
def benchmark(tmp_path):
    return write_color_benchmark(tmp_path, image_count=1, questions_per_image=1)


def make_request(settings):
    return Request((Message("user", (ImageRef("a.png", "ab" * 32), "Is it red?")),), settings.to_sampling_params())


def run_on_server(benchmark, server, model="openai:m", **settings):
    return eyechart.run(benchmark, model=model, base_url=server.url, temperature=0.7, **settings)


@pytest.mark.parametrize("sampling", [{}, NEUTRAL_SETTINGS], ids=["unset", "neutral"])
@pytest.mark.parametrize(
    ("keywords", "released_key", "released_digest"),
    [
        ({}, "5e6d76ea6a960df1db144ac136ab0168", "44136fa355b3678a"),
        ({"max_tokens": 16, "temperature": 0.7, "seed": 3}, "2e2dbc965d65fd7b4e23f3036777fdf6", "c18fad884051dc92"),
    ],
)
def test_keys_and_fingerprints_equal_those_of_the_release(sampling, keywords, released_key, released_digest):
    settings = RunSettings.from_keywords(keywords | sampling)
    request = make_request(settings)
    assert request.compute_key().hex() == released_key
    assert pickle.loads(pickle.dumps(request)).compute_key().hex() == released_key  # as on a Ray worker
    assert compute_digest(settings.get_fingerprint_fields())[:16] == released_digest


@pytest.mark.parametrize("name", STANDARD_SETTINGS | EXTENDED_SETTINGS)
def test_each_setting_changes_the_key_and_the_fingerprint(name):
    baseline = RunSettings.from_keywords({"temperature": 0.7})
    settings = RunSettings.from_keywords({"temperature": 0.7, name: (STANDARD_SETTINGS | EXTENDED_SETTINGS)[name]})
    assert make_request(settings).compute_key() != make_request(baseline).compute_key()
    assert settings.get_fingerprint_fields() != baseline.get_fingerprint_fields()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"top_p": 0}, "--top-p must be a number above 0 and at most 1, not 0"),
        ({"top_p": 1.1}, "--top-p must"),
        ({"top_k": -1}, "--top-k must be an integer at least 0 .*, not -1"),
        ({"top_k": 1.5}, "--top-k must be an integer"),
        ({"min_p": 2}, "--min-p must be a number at least 0 and at most 1"),
        ({"presence_penalty": -3}, "--presence-penalty must be a number at least -2 and at most 2"),
        ({"repetition_penalty": 0}, "--repetition-penalty must"),
        ({"repetition_penalty": math.inf}, "--repetition-penalty must"),
        *(({name: math.nan}, "not nan") for name in ("top_p", "min_p", "presence_penalty", "repetition_penalty")),
        ({"stop": ""}, "--stop must not be an empty string"),
        ({"stop": ["a", "\udc80"]}, "--stop must be valid Unicode"),
        *(({name: 0.5}, "set --temperature above 0") for name in ("top_p", "min_p")),
        ({"top_k": 5}, "--top-k has no effect on greedy decoding; set --temperature"),
    ],
)
def test_invalid_value_is_rejected(keywords, message):
    with pytest.raises(InputError, match=message):
        RunSettings.from_keywords(keywords)


def test_custom_class_receives_penalties_and_stop_with_greedy_decoding(benchmark):
    model = StubModel("Yes")
    eyechart.run(benchmark, model=model, presence_penalty=1, repetition_penalty=1.1, stop="END")
    expected = SamplingParams(presence_penalty=1, repetition_penalty=1.1, stop=("END",))
    assert model.received_requests[0].decoding == expected


@pytest.mark.slow
def test_flags_are_sent_to_server(benchmark):
    flags = ["--temperature=0.7", "--top-p=0.8", "--top-k=20", "--min-p=0.05", "--presence-penalty=1.5"]
    flags += ["--repetition-penalty=1.1", "--stop=\n", "--stop=END"]
    with ScriptedServer(models=[{"id": "m", "owned_by": "vllm"}]) as server:
        process = run_cli("run", benchmark, "--model", "openai:m", "--base-url", server.url, *flags)
    assert (process.returncode, process.stderr) == (0, "")
    assert server.calls[0].body.items() >= (STANDARD_SETTINGS | EXTENDED_SETTINGS).items()


def test_repetition_penalty_is_sent_to_llama_cpp_as_repeat_penalty(benchmark):
    with ScriptedServer(models=[{"id": "other", "owned_by": "llamacpp", "meta": {}}]) as server:
        run_on_server(benchmark, server, repetition_penalty=1.1)
    assert server.calls[0].body["repeat_penalty"] == 1.1
    assert "repetition_penalty" not in server.calls[0].body


@pytest.mark.parametrize(
    ("model", "entry", "settings", "message"),
    [
        ("azure:d", None, {"top_k": 5}, "Azure OpenAI does not support --top-k"),
        ("azure:d", None, {"stop": list("abcde")}, "at most 4 --stop strings, not 5"),
        ("gemini:g", None, {"min_p": 0.1}, "Gemini.* does not support --min-p"),
        ("openai:m", OLLAMA_MODEL, {"repetition_penalty": 1.1}, "Ollama.* does not support --repetition-penalty"),
        (
            "openai:m",
            TRANSFORMERS_MODEL,
            {"presence_penalty": 1},
            "transformers serve does not support --presence-penalty",
        ),
        ("openai:m", None, {"top_p": 0.5, "api_fields": {"top_p": None}}, "--api-field top_p would replace --top-p"),
    ],
)
def test_unsupported_setting_is_rejected_before_any_call(benchmark, monkeypatch, model, entry, settings, message):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key")
    monkeypatch.setenv("GEMINI_API_KEY", "gemini-key")
    with ScriptedServer(models=[entry] if entry else []) as server, pytest.raises(ModelError, match=message):
        run_on_server(benchmark, server, model, out="run", **settings)
    assert not server.calls
    assert not Path("run").exists()


@pytest.mark.parametrize("message", ["Unsupported parameter: 'presence_penalty'", "Penalty is not enabled"])
def test_parameter_rejected_by_server_stops_run(benchmark, message):
    with (
        ScriptedServer(lambda call: make_error_response(400, message)) as server,
        pytest.raises(ModelError, match=message),
    ):
        run_on_server(benchmark, server, presence_penalty=1)
    assert {call.body["presence_penalty"] for call in server.calls} == {1}


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"top_k": 5}, "Sent top_k to a server of unknown type"),
        ({"top_k": 0}, "--top-k 0 is the default and is not sent"),
    ],
)
def test_possibly_ignored_setting_logs_warning(benchmark, caplog, settings, warning):
    with ScriptedServer() as server:
        run_on_server(benchmark, server, **settings)
    assert warning in caplog.text
    assert server.calls[0].body.get("top_k") == (settings["top_k"] or None)


def test_likelihood_warns_of_sampling_settings(benchmark, caplog):
    eyechart.run(benchmark, model=StubModel(eyechart.Reply("yes", probabilities=(1, 0))), method="likelihood", stop="x")
    assert "compares the options without --stop" in caplog.text


def test_stop_string_that_a_server_includes_is_removed(benchmark):
    with ScriptedServer(lambda call: "YesEND\n") as server:
        assert run_on_server(benchmark, server, stop=["\n", "END"]).answers["reply"].item() == "Yes"


def test_released_run_has_neutral_settings():
    shutil.copytree(Path(__file__).parents[1] / "released" / "format-1", ".", dirs_exist_ok=True)
    variations = {"context_mode": True, "circular": True, "blind": True, "hint": True, "corrupt": ["noise=5"]}
    model = type("Says", (StubModel,), {"__module__": "helpers"})("A")  # the class name in the released run
    with pytest.raises(InputError, match=r"it differs in presence_penalty\)"):
        eyechart.run("questions.jsonl", model=model, out="run", presence_penalty=1, **variations)
    assert eyechart.run("questions.jsonl", model=model, out="run", **variations, **NEUTRAL_SETTINGS).summary.complete
