"""`export`: official result formats, XLSX and CSV, and overwrite protection."""

import json
import os
import zlib
from pathlib import Path
from unittest import mock

import polars as pl
import pytest
from fgbmk_files import ATTRIBUTES, BIAS, GRANULARITY, make_choice_row, make_short_row, make_yes_no_row, write_rows
from helpers import StubModel, read_rows
from PIL import Image
from published_fixtures import assert_same_numbers, write_heritage_data, write_hvcu_data
from scripted_server import ScriptedServer, make_completion, make_error_response
from typer.testing import CliRunner

import eyechart
from eyechart.cli import app
from eyechart.datasets.spreadsheets import read_workbook
from eyechart.errors import InputError

# A spreadsheet formula, non-ASCII and control characters, and more text than an Excel cell can hold.
UNSAFE_TEXT = "=1+1 中\x1b\r\n" + "long " * 8000
ERROR_REPLY = eyechart.Reply(error="the server is down")


def make_hashed_reply(prompt):
    """Return a correct, wrong, unreadable or failed reply, selected by a hash of `prompt`."""
    quoted_texts = prompt.split('"')[1::2]
    replies = ["Yes", "No.", "I do not know", "It is a desert rose.", "petunia", ERROR_REPLY, prompt, *quoted_texts]
    return replies[zlib.crc32(prompt.encode()) % len(replies)]


def make_model(make_reply=make_hashed_reply):
    return StubModel(lambda request: make_reply(request.text))


@pytest.fixture
def benchmark(tmp_path):
    choice_rows, short_rows, yes_no_rows = [], [], []
    for index, name in enumerate(["rose", "desert rose", "petunia"]):
        image_name = f"{index}.png"
        Image.new("RGB", (8, 8), (index, 0, 0)).save(tmp_path / image_name)
        choice_rows.append(make_choice_row(image_name, name, name, "iris"))
        short_rows.append(make_short_row(image_name, name))
        yes_no_rows += [make_yes_no_row(image_name, name, "yes", name), make_yes_no_row(image_name, "iris", "no", name)]
    directory = tmp_path / "benchmark"
    write_rows(directory / GRANULARITY / "garden/species/choice.jsonl", choice_rows)
    write_rows(directory / GRANULARITY / "garden/species/short.jsonl", short_rows)
    write_rows(directory / BIAS.format("garden"), yes_no_rows)
    write_rows(directory / ATTRIBUTES, [{"image": "0.png", "text": "Is the eye color red?", "class": "no"}])
    return directory


def run_benchmark(benchmark, make_reply=make_hashed_reply, out="run", **settings):
    root = benchmark.parent
    return eyechart.run(benchmark, model=make_model(make_reply), images=root, out=root / out, **settings)


@pytest.mark.parametrize(("out", "file_count"), [("answers", 4), ("all.jsonl", 1)])
def test_exported_files_score_same_as_run(benchmark, out, file_count):
    def make_reply(prompt):
        if "eye" in prompt:
            return ERROR_REPLY
        return "Yes" if "yes" in prompt else "I do not know"

    result = run_benchmark(benchmark, make_reply)
    export_result = eyechart.export(result, format="fgbmk", out=out)
    assert (len(export_result.files), export_result.complete) == (file_count, False)
    assert_same_numbers(eyechart.score(out).summary, result.summary)


def test_fgbmk_rows_match_official_format(benchmark):
    eyechart.export(run_benchmark(benchmark, lambda text: UNSAFE_TEXT), format="fgbmk", out="out")
    path = Path("out/garden/species/species_question_short_answer/merge.jsonl")
    row = json.loads(path.read_text("ascii").splitlines()[0])
    del row["eyechart"]
    answer_fields = {"question_id": 1, "prompt": "Name the species.", "text": UNSAFE_TEXT}
    assert row == make_short_row("0.png", "rose") | answer_fields


def test_exported_sample_is_scored_with_vocabulary_of_full_benchmark(benchmark):
    results = (
        run_benchmark(benchmark, lambda text: "It is a desert rose.", out=f"run{seed}", limit=1, seed=seed)
        for seed in range(20)
    )
    rose_result = next(result for result in results if "rose" in result.answers["gold"])
    eyechart.export(rose_result, format="fgbmk", out="all.jsonl")
    vocabularies = [row["eyechart"].get("names") for row in read_rows("all.jsonl")]
    assert ["desert rose", "iris", "petunia", "rose"] in vocabularies
    answers = eyechart.score("all.jsonl").answers
    assert answers.filter(gold="rose")["status"].item() == "wrong"
    assert dict(answers.select("id", "status").rows()) == dict(rose_result.answers.select("id", "status").rows())


@pytest.mark.parametrize("backend", ["custom", "openai"])
@pytest.mark.slow
def test_flowers_run_round_trips_through_export_and_score(test_data, backend):
    directory = test_data / "flowers102"

    def make_response(call):
        reply = make_hashed_reply(call.text)
        return make_error_response(400) if reply is ERROR_REPLY else make_completion(reply, "length")

    with ScriptedServer(make_response) as server:
        settings = {"model": make_model()} if backend == "custom" else {"model": "openai:m", "base_url": server.url}
        result = eyechart.run(directory / "benchmark/human-oriented", images=directory, out="run", **settings)
    assert result.summary.questions == 918
    assert len(eyechart.export("run", format="fgbmk", out="answers").files) == 3
    assert_same_numbers(eyechart.score("answers").summary, result.summary)


def test_hvcu_export_defaults_to_results_dir(tmp_path):
    write_hvcu_data(tmp_path / "Data")
    result = eyechart.run(tmp_path / "Data", model=StubModel("A"), out="run")
    Path(".env").write_text("RESULTS_DIR=results\n")
    with mock.patch.dict(os.environ):
        files = eyechart.export(result, format="hvcu").files
    assert [(path.parts[0], path.parent.name) for path in files] == [("results", "Indep")] * 3
    assert eyechart.score("results").summary.metrics["score"] == pytest.approx(result.summary.metrics["score"])


def test_heritage_export_requires_directory(tmp_path):
    write_heritage_data(tmp_path / "DATA")
    result = eyechart.run(tmp_path / "DATA", model=StubModel("A"), out="run")
    with pytest.raises(InputError, match=r"^one\.xlsx: the run produces 6 result files"):
        eyechart.export(result, format="heritage", out="one.xlsx")
    assert len(eyechart.export(result, format="heritage", out="workbooks").files) == 6
    assert eyechart.score("workbooks").summary.accuracy == result.summary.accuracy


def test_xlsx_and_csv_contain_every_answer_with_tags(benchmark):
    result = run_benchmark(benchmark, lambda text: UNSAFE_TEXT)
    [xlsx_path] = eyechart.export(result, format="xlsx", out="answers.xlsx").files
    [csv_path] = eyechart.export(result, format="CSV", out=".").files
    for table, escape_prefix in ((read_workbook(xlsx_path), ""), (pl.read_csv(csv_path, infer_schema=False), "'")):
        assert table.select("id", "status").equals(result.answers.select("id", "status"))
        assert set(table["reply"]) == {escape_prefix + UNSAFE_TEXT}
        assert set(table["tag:dataset"]) == {"garden", "cub"}


@pytest.mark.parametrize("format_name", ["fgbmk", "xlsx", "csv"])
def test_modified_file_is_replaced_only_with_overwrite(benchmark, format_name):
    result = run_benchmark(benchmark)
    *other_paths, last_path = eyechart.export(result, format=format_name, out="out").files
    content = last_path.read_bytes()
    eyechart.export(result, format=format_name, out="out")
    last_path.write_text("user content")
    for path in other_paths:
        path.unlink()
    with pytest.raises(InputError, match="exists with other content"):
        eyechart.export(result, format=format_name, out="out")
    assert last_path.read_text() == "user content"
    assert not any(path.exists() for path in other_paths)
    eyechart.export(result, format=format_name, out="out", overwrite=True)
    assert last_path.read_bytes() == content


@pytest.mark.parametrize("out", ["run/answers.jsonl", "link/answers.jsonl", f"benchmark/{ATTRIBUTES}"])
def test_run_files_and_inputs_are_never_replaced(benchmark, tmp_path, out):
    result = run_benchmark(benchmark)
    (tmp_path / "link").symlink_to(result.folder)
    content = (tmp_path / out).read_bytes()
    with pytest.raises(InputError, match="a run's own files"):
        eyechart.export(result, format="fgbmk", out=tmp_path / out, overwrite=True)
    assert (tmp_path / out).read_bytes() == content


@pytest.mark.parametrize(
    ("format_name", "out", "message"),
    [
        ("pdf", "out", "choose from hvcu, heritage, fgbmk, xlsx, csv"),
        ("heritage", "out", "no heritage questions, only fgbmk"),
        ("hvcu", None, "set RESULTS_DIR"),
        ("csv", None, "pass --out"),
        ("fgbmk", "out.json", "another format"),
        ("csv", "out.xlsx", "another format"),
    ],
)
def test_invalid_export_is_rejected(benchmark, format_name, out, message):
    with pytest.raises(InputError, match=message):
        eyechart.export(run_benchmark(benchmark), format=format_name, out=out)


def test_cli_warns_of_incomplete_run(benchmark, caplog):
    result = run_benchmark(benchmark, lambda text: ERROR_REPLY if "eye" in text else "Yes")
    cli_result = CliRunner().invoke(app, ["export", str(result.folder), "--format", "csv", "--out", "a.csv"])
    assert (cli_result.exit_code, cli_result.stderr.strip()) == (1, "Wrote a.csv")
    assert "incomplete: 1 of 13" in caplog.text
