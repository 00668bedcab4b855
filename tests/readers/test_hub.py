"""Downloads from a fake Hub on loopback. The Hub client reads HF_ENDPOINT on import, so it runs in a subprocess."""

import hashlib
import json
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from table_files import ColorOracleModel, make_image_struct, make_png, read_image_colors, read_questions, write_table

import eyechart
from eyechart.errors import InputError

DATASET_CARD = """---
configs:
- config_name: en
  data_files:
  - {split: dev, path: en/dev-*}
  - {split: test, path: en/test-*}
- config_name: cn
  data_files: cn/*.parquet
---
"""


class FakeHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        is_api = parts[0] == "api"
        _, *path_parts = parts[1:] if is_api else parts
        name = "/".join(path_parts[:2])
        remaining_parts = path_parts[2:]
        root = self.server.root / name
        if name == "lab/gated":
            return self.send_body(403, b"", {"X-Error-Code": "GatedRepo"})
        if not name or not root.is_dir():
            return self.send_body(404, b"", {"X-Error-Code": "RepoNotFound"})
        files = {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}
        commit = hashlib.sha1(name.encode()).hexdigest()
        if is_api and remaining_parts[:1] == ["tree"]:
            tree = [
                {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for path, content in files.items()
            ]
            return self.send_body(200, json.dumps(tree).encode(), {})
        if is_api:
            return self.send_body(200, json.dumps({"id": name, "sha": commit}).encode(), {})
        path = "/".join(remaining_parts[2:])
        content = files[path]
        self.server.downloads.add(f"{name}/{path}")
        return self.send_body(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})

    do_HEAD = do_GET

    def send_body(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def write_repositories(root):
    def make_rows(color, image=None):
        return [{"question": "Which color?", "answer": color, "image": image or make_image_struct(color)}]

    for name, color in {
        "with-card/en/dev-00000-of-00002": "red",
        "with-card/en/dev-00001-of-00002": "blue",
        "with-card/en/test-00000-of-00001": "green",
        "with-card/cn/dev-00000-of-00001": "green",
        "no-card/data/test-00000-of-00001": "red",
        "levels/data/test_easy-00000-of-00002": "red",
        "levels/data/test_easy-00001-of-00002": "green",
        "levels/data/test_hard-00000-of-00001-0a1b2c3d": "blue",
        "levels/data/challenge-00000-of-00001": "green",
        "nested/test/part-00000-of-00001": "blue",
        "hvcu/data/test-00000-of-00001": "red",
    }.items():
        write_table(root / f"{name}.parquet", make_rows(color))
    write_table(root / "image-files/data/test.jsonl", make_rows("red", "files/red [1].png"))
    write_table(root / "image-files/data/train.jsonl", make_rows("blue", "files/blue.png"))
    write_table(root / "traversal/test.csv", make_rows("red", "../../../local.png"))
    options = [{"option_key": "A", "option_text": "blue"}, {"option_key": "B", "option_text": "red"}]
    level = {"level": 1, "question": "Which?", "options": options, "correct_answer_key": "B"}
    write_table(root / "hvcu/Data/Affective-Reasoning.json", [{"id": 7, "qa_levels": [level]}])
    for name, content in {
        "with-card/README.md": DATASET_CARD.encode(),
        "hvcu/README.md": b"---\nconfigs:\n- config_name: default\n  data_files: data/*\n---\n",
        "hvcu/Data/Image/Affective-Reasoning/7.png": make_png("red"),
        "image-files/files/red [1].png": make_png("red"),
        "image-files/files/blue.png": make_png("blue"),
        "scripted/scripted.py": b"raise SystemExit",
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hub")
    write_repositories(directory / "served" / "lab")
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server, pytest.MonkeyPatch.context() as patch:
        server.root = directory / "served"
        server.downloads = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            patch.delenv(name, raising=False)
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        for name in ("HF_HOME", "HF_HUB_CACHE", "EYECHART_CACHE"):
            patch.setenv(name, str(directory / name))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            server.call_function = lambda function, *args, **kwargs: worker.submit(function, *args, **kwargs).result()
            server.call_function(int)  # starts the process while the variables are set
            yield server
        server.shutdown()


def get_downloads(hub, name):
    return {path.removeprefix(f"lab/{name}/") for path in hub.downloads if path.startswith(f"lab/{name}/")}


def test_only_requested_split_is_downloaded_and_shards_share_vocabulary(hub):
    first, second = hub.call_function(read_questions, "hf:lab/with-card:en:dev")
    assert (read_image_colors(first), read_image_colors(second)) == (["red"], ["blue"])
    assert first.id != second.id
    assert first.vocabulary == second.vocabulary == "lab--with-card/en/dev"
    assert "en/test-00000-of-00001.parquet" not in get_downloads(hub, "with-card")


@pytest.mark.parametrize(
    ("spec", "expected_golds"),
    [
        ("hf:lab/with-card:cn", ["green"]),
        ("hf:lab/with-card:all:dev", ["green", "red", "blue"]),
        ("hf:lab/with-card:en/dev-00001-of-00002.parquet", ["blue"]),
        ("hf:lab/no-card", ["red"]),
        ("hf:lab/levels:test_easy", ["red", "green"]),
        ("hf:lab/levels:test_hard", ["blue"]),
        ("hf:lab/levels:challenge", ["green"]),
        ("hf:lab/nested:test", ["blue"]),
        ("hf:lab/no-card@main::test", ["red"]),
    ],
)
def test_spec_selects_files(hub, spec, expected_golds):
    assert [question.gold for question in hub.call_function(read_questions, spec)] == expected_golds


def test_only_referenced_images_are_downloaded(hub):
    (question,) = hub.call_function(read_questions, "hf:lab/image-files:test")
    assert read_image_colors(question) == ["red"]
    assert get_downloads(hub, "image-files") == {"data/test.jsonl", "files/red [1].png"}


@pytest.mark.parametrize("spec", ["hf:lab/hvcu", "hf:lab/no-card", "hf:lab/image-files:test"])
def test_hub_dataset_runs(hub, spec, tmp_path):
    result = hub.call_function(eyechart.run, spec, model=ColorOracleModel(), out=tmp_path)
    assert (result.summary.questions, result.summary.correct) == (1, 1)
    assert not any(name.endswith(".parquet") for name in get_downloads(hub, "hvcu"))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            "hf:lab/with-card",
            "several configs. Use one of hf:lab/with-card:en:dev, hf:lab/with-card:en:test, hf:lab/with-card:cn",
        ),
        ("hf:lab/with-card:en", "several splits"),
        ("hf:lab/levels", "several splits.*:test_easy, .*:test_hard"),
        ("hf:lab/with-card:en:val", "no split `val`"),
        ("hf:lab/with-card:fr", "no config `fr`"),
        ("hf:lab/absent", "no such dataset"),
        ("hf:lab/gated", "gated"),
        ("hf:lab/scripted", "scripts are never run"),
        ("hf:lab/traversal", "outside the dataset"),
        ("hf:lab", "expected hf:owner/name"),
    ],
)
def test_invalid_spec_or_dataset_raises_input_error(hub, spec, message):
    with pytest.raises(InputError, match=message):
        hub.call_function(read_questions, spec)
