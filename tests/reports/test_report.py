"""The content of the HTML report, read without a browser."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from compared_runs import make_synthetic_result, run_quiz, write_quiz
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from published_fixtures import ScriptedModel, get_hvcu_gold, get_hvcu_position, write_heritage_data, write_hvcu_data
from report_helpers import get_panel_text, parse_gallery, render_report
from typer.testing import CliRunner

import eyechart
from eyechart.cli import app
from eyechart.estimates import ResultTable
from eyechart.reports.html import thumbnails
from eyechart.reports.html.text import format_label
from eyechart.runner.summary import summarize_answers


def test_report_of_one_run_and_of_a_comparison(tmp_path):
    quiz = write_quiz(tmp_path)
    weak, strong = run_quiz(quiz, "weak", range(10), limit=39), run_quiz(quiz, "strong", range(30))
    assert CliRunner().invoke(app, ["report", str(strong)]).exit_code == 0
    page = (strong / "report.html").read_text(encoding="utf-8")
    assert re.search(r'id="headline">75\.0<', page)
    assert len(parse_gallery(page)["cards"]) == page.count("data:image/jpeg") == 40
    assert CliRunner().invoke(app, ["report", str(weak), str(strong), "--no-thumbnails"]).exit_code == 0
    page = Path("comparison.html").read_text(encoding="utf-8")
    assert "strong is better than weak." in page
    assert "weak [sample]" in get_panel_text(page, "Leaderboard")
    assert "data:image/" not in page


def test_out_replaces_only_a_previous_report(tmp_path):
    quiz = write_quiz(tmp_path, range(2))
    run, other = run_quiz(quiz, "run", ()), run_quiz(quiz, "other", ())
    Path("custom.html").write_text("<p>custom</p>")
    for out in ("custom.html", run / "answers.jsonl", other):
        with pytest.raises(eyechart.InputError):
            eyechart.report(run, out=out)
    assert Path("custom.html").read_text() == "<p>custom</p>"
    assert render_report(run, out="new/page.html") == render_report(run, out="new/page.html")


def test_incomplete_run_has_a_badge_and_directories_are_redacted(tmp_path):
    directory = tmp_path / "Jane Doe"
    quiz = write_quiz(directory, range(6))
    (directory / "wording.toml").write_text("")
    incomplete = run_quiz(
        quiz, "incomplete", range(6), failed_numbers=[0], images=directory, wording=directory / "wording.toml"
    )
    echo = eyechart.run(quiz, model=ScriptedModel(lambda request: request.images[0].path), out=directory / "echo")
    echo.summary.model = str(directory / "models" / "tuned")
    assert CliRunner().invoke(app, ["report", str(incomplete)]).exit_code == 1
    assert 'class="badge incomplete"' in render_report(incomplete)
    for page in (render_report(incomplete), render_report(echo), render_report(incomplete, echo)):
        assert "…/0.png" in page
        assert "Jane" not in page
        assert tmp_path.name not in page


@given(
    st.sampled_from(["/", "C:\\", "C:\\\\", "\\\\server\\", "file:///", "d:/"]),
    st.lists(st.sampled_from(["Jane Doe", "照片", "a.b", "it's (1)"]), min_size=1, max_size=4),
    st.sampled_from(["", "cannot open ", "path:", "'", "("]),
)
def test_absolute_path_is_redacted(root, directories, prefix):
    redacted = format_label(
        prefix + root + ("\\" if "\\" in root else "/").join([*directories, "cat.jpg"]) + ": broken"
    )
    assert redacted.endswith("…/cat.jpg: broken")
    assert not any(name in redacted for name in directories)


@pytest.mark.parametrize(
    "text", ["org/model", "q1/12/cn", "yes / no / maybe", "http://localhost:8000/v1/x", "红/绿/蓝"]
)
def test_slashes_outside_paths_are_preserved(text):
    assert format_label(text) == text


def test_hvcu_shows_its_levels_and_the_published_rows_of_its_mode(tmp_path):
    def reply(request):
        item, level = get_hvcu_position(request)
        return get_hvcu_gold(item, level + (level == item))

    data = write_hvcu_data(tmp_path, (4, 4, 4))
    eyechart.run(data, model=ScriptedModel(reply), out="independent")
    eyechart.run(data, model=ScriptedModel(reply), out="context", context_mode=True)
    page, context_page = render_report("independent"), render_report("context")
    assert "Perception 25.0 Bridge 25.0 Connotation 25.0 Never 25.0" in get_panel_text(page, "First failing level")
    assert "Full chain: 25.0" in get_panel_text(page, "Accuracy by level")
    assert "Human published 87.18 GPT-4o published 52.24" in get_panel_text(page, "Score")
    assert "(yours) 25.00" in get_panel_text(page, "Score")
    assert "GPT-4o published 68.18" in get_panel_text(context_page, "Score")
    assert "was asked 12 chains; the published rows are based on 1,050" in page


def test_heritage_shows_task_by_language_and_only_the_published_rows_that_apply(tmp_path):
    model = ScriptedModel(lambda request: "A" if "哪" in request.text else "E")
    bilingual = render_report(eyechart.run(write_heritage_data(tmp_path), model=model, out="bilingual"))
    assert "Chinese English q1 name 25.0 0.0" in get_panel_text(bilingual, "Task by language")
    for language in ("Chinese", "English"):
        assert re.search(rf'In {language}</dt>.*?"coverage">(\d+) of \d+ questions', bilingual)
    english = render_report(eyechart.run(tmp_path, model=model, out="en", lang="en", questions="q2"))
    assert "Qwen3-VL-8B-Instruct published 92.0 Qwen2.5" in get_panel_text(english, "In English")
    assert "<h3>In Chinese" not in english
    assert [figure["caption"] for figure in parse_gallery(english)["cards"][0]["figures"]] == list("ABCDE")


def test_variations_confusions_and_robustness(tmp_path):
    corrupt = ["blur=10", "blur=2", "jpeg=20", "jpeg=80"]
    page = render_report(
        run_quiz(write_quiz(tmp_path, range(8)), "run", range(6), blind=True, circular=True, corrupt=corrupt)
    )
    bars = get_panel_text(page, "Variations: accuracy").replace(" all 8 questions", "")
    assert "original 75.0 circular 75.0 blind 0.0" in bars
    assert get_panel_text(page, "Robustness: blur").endswith("none 2 10")
    assert get_panel_text(page, "Robustness: jpeg").endswith("none 80 20")
    assert "Position bias" in page
    assert "Published scores" not in page
    card = next(card for card in parse_gallery(page)["cards"] if card["id"] == "q0")
    outcomes = {variation["name"]: variation["outcome"] for variation in card["answers"][0]["variations"]}
    assert (outcomes["blind"], outcomes["circular"]) == ("wrong", "4 of 4 correct")


def test_classes_are_ranked_and_confusions_counted():
    name = pl.format("class {}", pl.col("n") % 20)
    number = np.arange(200)
    prediction = pl.when("right").then(name).otherwise(pl.lit("weed"))
    page = render_report(
        make_synthetic_result("m", number // 20 < number % 20, kind=pl.lit("label"), gold=name, prediction=prediction)
    )
    assert get_panel_text(page, "Ranked by class").count("class 1 n = 10 10.0 class 0 n = 10 0.0 List all 20") == 1
    assert "class 0 → weed 10 class 1 → weed 9" in get_panel_text(page, "Most confused")


def test_granularity_runs_from_coarse_to_fine_and_calibration_has_its_bins():
    level = (pl.col("n") % 3).replace_strict([0, 1, 2], ["species", "genus", "order"])
    tags = pl.format('{{"task":"granularity","dataset":"cub","level":"{}"}}', level)
    columns = {"format": pl.lit("fgbmk"), "extra": pl.lit('{"class":"yes"}'), "probabilities": pl.lit([0.75, 0.25])}
    page = render_report(make_synthetic_result("m", np.arange(30) % 3 > 0, tags=tags, **columns))
    assert get_panel_text(page, "Accuracy by granularity: cub").endswith("order genus species")
    assert "accuracy 75: 66.7" in get_panel_text(page, "Calibration")


@pytest.mark.parametrize("status", ["error", "ungraded"])
@pytest.mark.parametrize("write_data", [write_hvcu_data, write_heritage_data])
def test_run_without_graded_answers_has_a_report_and_no_score(tmp_path, write_data, status):
    run = eyechart.run(write_data(tmp_path), model=ScriptedModel(), out="run")
    answers = run.answers.with_columns(status=pl.lit(status), score=pl.lit(None, pl.Float64))
    unscored = eyechart.Result(summarize_answers(answers, "unscored"), answers)
    assert 'id="headline">–<' in render_report(unscored)
    assert "no answered question common" in render_report(unscored, run)


def test_relative_path_in_a_result_file_is_not_resolved():
    Image.new("RGB", (9, 9)).save("private.jpg")
    row = {"question_id": 1, "image": "private.jpg", "prompt": "Which species?", "text": "A rose.", "class": "rose"}
    Path("merge.jsonl").write_text(json.dumps(row))
    data = parse_gallery(render_report("merge.jsonl"))
    assert (data["cards"][0]["status"], data["images"]) == ("correct", [["private.jpg", None, "not found"]])


def decode_thumbnail(thumbnail):
    return Image.open(io.BytesIO(base64.b64decode(thumbnail.url.partition(",")[2])))


def test_thumbnail_matches_the_model_input_and_has_no_metadata(tmp_path):
    image = Image.new("RGB", (4000, 3000), "red")
    exif = Image.Exif()
    image.paste("blue", (0, 0, 2000, 3000))
    exif[0x0112], exif[0x010F] = 6, "private"
    image.save(tmp_path / "rotated.jpg", exif=exif, comment="private")
    Image.new("RGBA", (900, 3)).save(tmp_path / "transparent.png")
    Image.fromarray(np.full((20, 20), 32768, np.uint16)).save(tmp_path / "16-bit.png")
    results = thumbnails.make_thumbnails([(str(path), None) for path in tmp_path.iterdir()], 10**6)
    assert len(results) == 3
    for (path, _), thumbnail in results.items():
        actual = decode_thumbnail(thumbnail)
        expected = eyechart.load_image(eyechart.ImageRef(path, ""))
        expected.thumbnail((320, 320))
        assert np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean() < 3
        assert b"private" not in base64.b64decode(thumbnail.url.partition(",")[2])


def test_missing_changed_or_corrupt_image_gets_a_placeholder(tmp_path):
    quiz = write_quiz(tmp_path, range(4))
    (tmp_path / "photos" / "2.png").write_bytes(b"not an image")
    run = run_quiz(quiz, "run", ())
    (run / "report.html").unlink()
    (tmp_path / "photos" / "0.png").unlink()
    Image.new("RGB", (9, 9)).save(tmp_path / "photos" / "1.png")
    errors = {name: error for name, _, error in parse_gallery(render_report(run))["images"]}
    assert errors == {"0.png": "not found", "1.png": "changed since the run", "2.png": "unreadable", "3.png": ""}


def test_large_run_is_sampled_to_20_mb_and_keeps_rare_statuses(tmp_path):
    noise = np.random.default_rng(0).integers(0, 2, (320, 320, 3), np.uint8) * 255
    Image.fromarray(noise).save(tmp_path / "noise.jpg")
    for number in range(400):
        (tmp_path / f"{number}.jpg").symlink_to("noise.jpg")
    image = pl.concat_list(pl.format(f"{tmp_path}/{{}}.jpg", pl.col("n") % 400))
    small = make_synthetic_result("m", [True])
    small.summary.tables += [ResultTable("Long", ["Name", "Count"], [["鹭" * 900, 1]] * 20_000)]
    reply = pl.when(pl.col("n") % 5 == 0).then(pl.lit("<" * 4000)).otherwise(pl.lit("yes"))
    huge = make_synthetic_result("m", np.arange(100_000) >= 7, small.summary, images=image, reply=reply)
    page = render_report(huge)
    assert 10_000_000 < len(page.encode()) < 20_000_000
    assert re.search(r"A sample of [\d,]+ of 100,000 questions.* 7 of 7 wrong.* of \d+ images have a thumbnail", page)
    assert "of 20,000 rows" in page


def test_result_renders_in_a_notebook_and_converts_to_a_frame():
    result = make_synthetic_result("<b>m", [True, False], tags=pl.format('{{"<i>":"{}"}}', "n"))
    html = result._repr_html_()
    assert "&lt;b&gt;m: accuracy 50.0" in html
    assert "<table>" in html
    assert "<i>" not in html
    assert result.to_frame().select("tag:<i>", "status").rows() == [("0", "correct"), ("1", "wrong")]
