"""Cases in which a plausible score, or a plausible certainty, would be wrong."""

import json
import logging
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from helpers import OracleModel, StubModel, read_rows, write_color_benchmark, write_rows
from PIL import Image
from published_fixtures import write_hvcu_data
from scripted_server import ScriptedServer, make_completion

import eyechart
from eyechart.storage import file_systems
from eyechart.storage.reply_store import ReplyStore


def save_image(name, color):
    Image.new("RGB", (4, 4), (color, 0, 0)).save(name)
    return name


def write_questions(name, images_by_question):
    rows = [
        {"id": str(index), "question": f"Is it {index}?", "answer": "yes", "images": images}
        for index, images in enumerate(images_by_question)
    ]
    return write_rows(name, rows)


def compare_yes_with_no(path, **settings):
    results = [eyechart.run(path, model=StubModel(reply, reply), **settings) for reply in ("yes", "no")]
    return results[0].summary.interval, eyechart.compare(results).differences[0].p_value


@pytest.mark.parametrize("settings", [{}, {"blind": True}, {"limit": 15}])
def test_copies_of_one_image_are_one_cluster(settings):
    copies = write_questions("copies.jsonl", [[save_image(f"{index}.png", 0)] for index in range(20)])
    original = write_questions("original.jsonl", [["0.png"]] * 20)
    interval, p_value = compare_yes_with_no(copies, **settings)
    assert p_value == 1
    assert interval == pytest.approx(compare_yes_with_no(original)[0])


@pytest.mark.parametrize("reference_name", ["reference.png", "reference-{}.png"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.slow
def test_shared_reference_image_does_not_make_one_cluster(reference_name, order):
    images = [save_image(f"{index}.png", index + 1) for index in range(20)]
    pairs = [[save_image(reference_name.format(index), 0), image][::order] for index, image in enumerate(images)]
    expected = compare_yes_with_no(write_questions("single.jsonl", [[image] for image in images]))
    assert expected[1] < 0.001
    assert compare_yes_with_no(write_questions("pairs.jsonl", pairs), blind=True) == expected
    assert eyechart.run("pairs.jsonl", model=StubModel("yes"), limit=5).summary.questions == 5


def test_each_file_has_its_own_score_and_f1():
    write_rows("easy.jsonl", [{"question": f"A {index}?", "answer": "yes"} for index in range(4)])
    write_rows("hard.jsonl", [{"question": f"B {index}?", "answer": "no" if index else "yes"} for index in range(4)])
    summary = eyechart.run("easy.jsonl", "hard.jsonl", model=StubModel("yes")).summary
    assert {name: group.accuracy for name, group in summary.groups["file"].items()} == {
        "easy.jsonl": 100,
        "hard.jsonl": 25,
    }
    assert [entry["f1"] for entry in summary.metrics["files"].values()] == pytest.approx([100, 40])
    assert "file" not in eyechart.run("easy.jsonl", model=StubModel("yes")).summary.groups


def test_tag_named_kind_stands_beside_the_builtin_group():
    rows = [{"question": f"{tag}?", "answer": "yes", "tags": {"kind": tag}} for tag in ("cat", "dog")]
    groups = eyechart.run(write_rows("questions.jsonl", rows), model=StubModel("yes")).summary.groups
    assert (list(groups["kind"]), list(groups["tag:kind"])) == (["yesno"], ["cat", "dog"])


def test_failure_of_the_report_leaves_the_score(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("eyechart.api.result.write_report", lambda *_, **__: 1 / 0)
    assert eyechart.run(write_color_benchmark(tmp_path), model=OracleModel(), out="run").summary.accuracy == 100
    assert json.loads(Path("run/summary.json").read_text())["accuracy"] == 100
    assert "report.html was not written (ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("is_released_run", [False, True])
def test_images_that_swap_names_make_a_different_run(tmp_path, is_released_run):
    path = write_color_benchmark(tmp_path)
    eyechart.run(path, model=OracleModel(), out="run")
    if is_released_run:
        manifest = json.loads(Path("run/run.json").read_text())
        del manifest["image_order_sha256"]
        Path("run/run.json").write_text(json.dumps(manifest))
    answers = Path("run/answers.jsonl").read_bytes()
    for source, target in (("0", "swap"), ("1", "0"), ("swap", "1")):
        (tmp_path / f"{source}.png").rename(tmp_path / f"{target}.png")
    with pytest.raises(eyechart.InputError, match="other image content"):
        eyechart.run(path, model=OracleModel(), out="run")
    assert Path("run/answers.jsonl").read_bytes() == answers


def test_score_counts_the_rows_that_changed(tmp_path, caplog):
    eyechart.run(write_color_benchmark(tmp_path), model=OracleModel(), out="run")
    rows = read_rows("run/answers.jsonl")
    write_rows("run/answers.jsonl", [row | {"status": "unreadable"} for row in rows[:2]] + rows[2:])
    with caplog.at_level(logging.INFO, "eyechart"):
        for _ in range(2):
            eyechart.score("run")
    assert caplog.messages == [
        "run: scoring again changed 2 rows; 2 unreadable to correct.",
        "run: scoring again changed 0 rows.",
    ]


def test_dotenv_is_read_for_each_call(tmp_path, monkeypatch):
    for name in ("first", "second"):
        project = tmp_path / name
        project.mkdir()
        monkeypatch.chdir(project)
        data_directory = write_hvcu_data(project)
        next(project.rglob("Image")).rename(project / "moved")
        Path(".env").write_text(f"IMAGE_DIR={project / 'moved'}\n")
        plan = eyechart.run(data_directory, model=StubModel("A"), dry_run=True)
        assert Path(plan.first_requests[0].images[0].path).is_relative_to(project)
    assert "IMAGE_DIR" not in os.environ


def test_fifo_as_an_image_is_refused_without_reading_it():
    os.mkfifo("pipe.png")
    with pytest.raises(eyechart.InputError, match="regular file"):
        eyechart.run(write_questions("questions.jsonl", [["pipe.png"]]), model=StubModel("yes"))


@pytest.mark.parametrize(
    ("file_system_type", "journal_mode"), [("nfs4", "delete"), ("lustre", "delete"), ("xfs", "wal")]
)
def test_store_has_a_rollback_journal_on_a_network_file_system(tmp_path, monkeypatch, file_system_type, journal_mode):
    monkeypatch.setenv("EYECHART_CACHE", str(tmp_path / "my share" / "cache"))
    with ReplyStore() as store:
        store.set_metadata("name", "value")
    mounts = tmp_path / "mounts"
    mounts.write_text(f"/dev/a / ext4 rw 0 0\nhost:/b {tmp_path}/my\\040share {file_system_type} rw 0 0\n")
    monkeypatch.setattr(file_systems, "_MOUNT_TABLE", mounts)
    with ReplyStore() as store:
        assert store.get_metadata("name") == "value"
    with closing(sqlite3.connect(store.path)) as connection:
        assert connection.execute("PRAGMA journal_mode").fetchone() == (journal_mode,)


def test_new_served_version_gets_its_own_default_directory():
    path = write_rows("questions.jsonl", [{"question": "Is it?", "answer": "yes"}])
    with ScriptedServer(lambda call: make_completion("yes", model=server.version)) as server:
        directories = []
        for version in ("model-1", "model-2", "model-2"):
            server.version = version
            directories.append(eyechart.run(path, model="openai:model", base_url=server.url).folder)
    assert directories[0] != directories[1] == directories[2]
    assert json.loads((directories[0] / "run.json").read_text())["served_by"] == ["model-1"]


def test_secret_in_a_released_run_reaches_no_new_file(tmp_path):
    eyechart.run(write_color_benchmark(tmp_path), model=OracleModel(), out="run")
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["settings"]["api_fields"] = manifest["identity"]["fields"] = {"api_key": "hunter2"}
    Path("run/run.json").write_text(json.dumps(manifest))
    eyechart.score("run")
    assert not any("hunter2" in path.read_text() for path in Path("run").iterdir())
