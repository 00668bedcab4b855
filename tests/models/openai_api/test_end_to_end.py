"""Complete runs against an API server."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from PIL import Image
from scripted_server import (
    DISCONNECT,
    HANG,
    TRUNCATE_BODY,
    Response,
    ScriptedServer,
    make_completion,
    make_error_response,
)

import eyechart
from eyechart.models.openai_api import backoff

QUESTION_COUNT = 90
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.setattr(backoff, "BACKOFF_SECONDS", 0.01)
    rows = []
    for index in range(QUESTION_COUNT):
        image_path = f"{index // 3}.jpg"
        Image.new("RGB", (16, 16), (index // 3 * 8, 0, 0)).save(image_path)
        question = {"question": f"Number {index}?", "options": ["x", "y", "z"], "answer": "A"}
        rows.append({"id": f"q{index}", "images": [image_path], **question})
    Path("questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "questions.jsonl"


def get_question_index(call):
    return int(call.text.split("?")[0].removeprefix("Number "))


def make_reply(call):
    """The reply depends on the text and the image, so a reply stored for the wrong question is detected."""
    return random.Random(call.digest).choice(["A", "A", "B", "C", "No idea."]) + f"\n({get_question_index(call)})"


def run_benchmark(benchmark, server, **settings):
    return eyechart.run(benchmark, model="openai:m", base_url=server.url, **settings)


def build_command(benchmark, server):
    return [sys.executable, "-m", "eyechart", "run", benchmark, "--model", "openai:m", "--base-url", server.url]


def test_transient_errors_do_not_change_score(benchmark, monkeypatch):
    monkeypatch.setenv("EYECHART_API_TIMEOUT", "1.5")
    errors = [
        make_error_response(429, headers={"Retry-After": "0.05"}),
        make_error_response(500),
        HANG,
        DISCONNECT,
        TRUNCATE_BODY,
        Response(b"{not json"),
        make_completion(None),
        make_error_response(503),
        Response({"choices": "none"}),
    ]

    def inject_errors(call):
        if call.text.startswith("Number") and call.attempt < get_question_index(call) % 4:
            return errors[(get_question_index(call) + 2 * call.attempt) % len(errors)]
        return make_reply(call) if call.text.startswith("Number") else "OK"

    with ScriptedServer(make_reply) as healthy_server, ScriptedServer(inject_errors) as failing_server:
        expected = run_benchmark(benchmark, healthy_server)
        result = run_benchmark(benchmark, failing_server)
    assert len(failing_server.calls) > 2 * len(healthy_server.calls) == 2 * QUESTION_COUNT
    assert result.answers.equals(expected.answers)
    assert (result.summary.accuracy, result.summary.interval) == (expected.summary.accuracy, expected.summary.interval)
    assert result.summary.complete
    assert 0 < result.summary.accuracy < 100


def test_rerun_sends_only_failed_requests(benchmark):
    errors = {4: make_error_response(500), 40: DISCONNECT, 77: make_error_response(400, "too long")}
    with ScriptedServer(lambda call: errors.get(get_question_index(call), "A")) as server:
        for _ in range(2):
            server.calls.clear()
            summary = run_benchmark(benchmark, server).summary
            assert (summary.errors, summary.wrong, summary.accuracy, summary.complete) == (3, 0, 100, False)
        assert set(map(get_question_index, server.calls)) == {4, 40, 77}
        errors.clear()
        server.calls.clear()
        assert run_benchmark(benchmark, server).summary.correct == QUESTION_COUNT
    assert sorted(map(get_question_index, server.calls)) == [4, 40, 77]


def test_sigint_preserves_received_replies(benchmark):
    answered_indices = []

    def script(call):
        with server.lock:
            if len(answered_indices) == 25:
                return HANG
            answered_indices.append(get_question_index(call))
        return "A"

    with ScriptedServer(script) as server:
        with subprocess.Popen(
            [*build_command(benchmark, server), "--parallel", "4"], stderr=subprocess.PIPE
        ) as process:
            while len(server.calls) < 25 + 4 and process.poll() is None:  # every slot hangs
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            assert b"Traceback" not in process.communicate(timeout=30)[1]
        assert process.returncode != 0
        server.script = lambda _: "A"
        server.calls.clear()
        assert run_benchmark(benchmark, server).summary.correct == QUESTION_COUNT
    assert sorted(answered_indices + list(map(get_question_index, server.calls))) == list(range(QUESTION_COUNT))


def test_key_is_not_written_and_torch_is_not_imported(benchmark):
    key = "sk-test-0123456789abcdefghij"
    Path(".env").write_text(f"EYECHART_API_KEY={key}")

    def script(call):
        return "A" if get_question_index(call) else make_error_response(400, call.headers["authorization"])

    with ScriptedServer(script) as server:
        environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
        process = subprocess.run(
            [*build_command(benchmark, server), "--out", "run"], env=environment, capture_output=True
        )
    output_paths = [*Path("run").iterdir(), *Path(os.environ["EYECHART_CACHE"]).rglob("*")]
    output = b"".join([process.stdout, process.stderr, *(path.read_bytes() for path in output_paths if path.is_file())])
    assert process.returncode == 1
    assert b"Bearer [key]" in output
    assert key.encode() not in output
    imported_modules = {line.rpartition(b"|")[2].strip() for line in process.stderr.splitlines()}
    assert b"openai" in imported_modules
    assert b"torch" not in imported_modules


def test_new_checkpoint_under_same_name_invalidates_replies(benchmark):
    with ScriptedServer(lambda _: "A", models=[{"id": "m", "root": "step-100"}]) as server:
        assert run_benchmark(benchmark, server).summary.accuracy == 100
        server.script = lambda _: "B"
        server.models = [{"id": "m", "root": "step-200"}]
        assert run_benchmark(benchmark, server).summary.accuracy == 0


def test_likelihood_stores_probabilities(benchmark):
    with ScriptedServer(
        lambda _: make_completion("The", top_logprobs={"The": -0.5, "A": -2, " A": -2, "C": -2})
    ) as server:
        result = run_benchmark(benchmark, server, method="likelihood", limit=1)
    assert result.summary.accuracy == 100
    assert result.answers["probabilities"][0].to_list() == pytest.approx([2 / 3, 0, 1 / 3])


@contextmanager
def start_transformers_server(model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    command = [Path(sys.executable).with_name("transformers"), "serve", model, *options]
    with Path("serve.log").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 180
        while True:
            assert process.poll() is None, Path("serve.log").read_text()
            assert time.monotonic() < deadline, Path("serve.log").read_text()
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.terminate()
        process.wait(60)


def test_real_server_matches_local_engine(test_data):
    """EYECHART_TEST_PHOTOS=10 runs thirty questions."""
    pytest.importorskip("fastapi")
    weights_path = Path(snapshot_download(SMOLVLM, ignore_patterns=["onnx/*"]), "model.safetensors")
    model = shutil.copytree(weights_path.parent, Path("model").absolute(), ignore=lambda *_: ["model.safetensors"])
    (model / "model.safetensors").symlink_to(weights_path)
    processor_path = model / "preprocessor_config.json"
    processor_path.write_text(json.dumps(json.loads(processor_path.read_text()) | {"do_image_splitting": False}))
    flowers_directory = test_data / "flowers102"
    image_count = int(os.environ.get("EYECHART_TEST_PHOTOS", 2))
    questions = flowers_directory / "benchmark" / "human-oriented"
    settings = {"images": flowers_directory, "limit": image_count, "max_tokens": 16}
    with start_transformers_server(model) as url:
        server_result = eyechart.run(questions, model=f"openai:{model}", base_url=url, parallel=2, **settings)
    local_result = eyechart.run(questions, model=model, device="cpu", dtype="float32", **settings)
    assert server_result.summary.complete
    assert server_result.summary.questions == 3 * image_count
    columns = ["id", "reply", "prediction", "input_tokens"]
    assert server_result.answers[columns].rows() == local_result.answers[columns].rows()
    assert server_result.answers["reply"].n_unique() > 2
