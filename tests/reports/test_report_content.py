"""Coverage, chance, ties, spans, multi-select questions and thumbnails in the report."""

import json
import re
from pathlib import Path
from urllib.parse import parse_qsl

import numpy as np
import polars as pl
import pytest
from compared_runs import make_synthetic_result, run_quiz, write_quiz
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from published_fixtures import ScriptedModel, get_hvcu_gold, get_hvcu_position, write_hvcu_data
from report_helpers import get_panel_text, parse_gallery, render_report, render_terminal

import eyechart
from eyechart.charts import Chart
from eyechart.estimates import Estimate
from eyechart.reports.html.highlights import compare_with_chance
from eyechart.reports.html.rankings import build_ranking
from eyechart.reports.html.text import format_model_text, split_reply
from eyechart.reports.html.thumbnails import make_thumbnails

seeded = settings(derandomize=True, max_examples=100, deadline=None)


def get_tile_text(page, title):
    return " ".join(re.sub(r"<[^>]*>", " ", re.search(rf"<dt>{title}</dt>(.*?)</div>", page)[1]).split())


def get_thumbnail_urls(path):
    return {name: url for name, url, _ in parse_gallery(Path(path).read_text(encoding="utf-8"))["images"]}


def test_each_metric_states_the_questions_that_it_covers(tmp_path):
    def edit_row(number, row):
        if number >= 8:
            return {"id": row["id"], "images": row["images"], "question": "Is it?", "answer": "yes"}
        return row | {"tags": {"class": f"class {number % 2}"}}

    model = ScriptedModel(lambda request: "yes" if "Is it?" in request.text else "A")
    page = render_report(eyechart.run(write_quiz(tmp_path, range(12), edit_row), model=model, circular=True))
    assert re.fullmatch(
        r"0\.0% .* 8 of 12 questions: the rotated ones, .* 25\.0% .*", get_tile_text(page, "In every rotation")
    )
    assert get_tile_text(page, "Class-balanced").endswith(" 8 of 12 questions")
    bars = get_panel_text(page, "Variations: accuracy")
    assert "circular all 12 questions, 8 rotated 33.3 circular, rotated only 8 questions 0.0" in bars
    facets = [card["facets"] for card in parse_gallery(page)["cards"]]
    assert sum(["variation:circular", "correct"] in card_facets for card_facets in facets) == 4


@pytest.mark.parametrize(
    ("correct_count", "columns", "expected"),
    [
        (70, {}, "70.0% is significantly above chance: random guessing scores 50.0%"),
        (55, {}, "not significantly different from chance"),
        (30, {}, "significantly below chance"),
        (70, {"cluster": pl.format("c{}", pl.col("n") // 10)}, "not significantly different from chance"),
        (70, {"kind": pl.lit("short")}, "No chance level is defined"),
        (
            90,
            {"kind": pl.lit("label"), "tags": pl.format('{{"class":"{}"}}', pl.col("n") < 90)},
            "not significantly different from chance: always predicting the most frequent class scores 90.0%",
        ),
    ],
)
def test_accuracy_is_compared_with_chance(correct_count, columns, expected):
    assert expected in compare_with_chance(
        make_synthetic_result("m", np.arange(100) < correct_count, **columns).summary
    )


@seeded
@given(st.lists(st.integers(0, 6), min_size=1, max_size=60), st.sampled_from(["ranked", "top"]))
def test_ranking_never_shows_part_of_a_tie(values, kind):
    estimates = {f"label {index}": Estimate(value) for index, value in enumerate(sorted(values, reverse=True))}
    ranking = build_ranking(Chart(kind, "", {"": estimates}), 10**6)
    labels = [*ranking.top_labels, *ranking.bottom_labels]
    row_values = [estimates[label].value for label in labels if label in estimates]
    assert all(row_values.count(value) == values.count(value) for value in row_values)
    merged_count = sum(int(label.split()[0]) for label in labels if label not in estimates)
    assert len(row_values) + merged_count + ranking.omitted_count == len(values)
    expected_ranks = [1 + sum(value > estimate.value for value in values) for estimate in estimates.values()]
    assert [rank for rank, _, _ in ranking.list_items] == expected_ranks


reply_texts = st.lists(st.sampled_from(["/home/jane/", "\r\n", "\n", " ", "🌸", "<b>", "\x1b", "word " * 9])).map(
    "".join
)


@seeded
@given(reply_texts, reply_texts, st.sampled_from([40, 10_000]))
def test_span_survives_redaction_escaping_and_truncation(prefix, suffix, max_length):
    reply, paths = f"{prefix}ANSWER{suffix}", ["/home/jane/0.png"]
    segments = split_reply(reply, (len(prefix), len(prefix) + 6), paths, max_length)
    assert [text for kind, text in segments if kind == "match"] == ["ANSWER"]
    text = "".join(text for _, text in segments)
    assert "jane" not in text
    if max_length > len(reply):
        assert text == format_model_text(reply, paths, max_length)


@seeded
@given(st.integers(-3, 40), st.integers(-3, 40))
def test_any_span_preserves_the_text_and_its_redaction(start, end):
    segments = split_reply("See /home/jane/0.png\r\nnow: B", (start, end), ["/home/jane/0.png"], 100)
    assert "".join(text for _, text in segments) == "See …/0.png\nnow: B"


def test_multiselect_shows_the_text_of_each_option():
    columns = {
        "kind": pl.when(pl.col("n") < 4).then(pl.lit("multiselect")).otherwise(pl.lit("choice")),
        "options": pl.lit(["rose", "iris", "lily"]),
        "gold": pl.when(pl.col("n") < 4).then(pl.lit("AC")).otherwise(pl.lit("A")),
        "prediction": pl.lit("BC"),
    }
    weak = make_synthetic_result("weak", [False] * 4 + [True], **columns)
    page = render_report(weak)
    card = next(card for card in parse_gallery(page)["cards"] if card["id"] == "q0")
    assert (card["gold"], card["answers"][0]["prediction"]) == ("A. rose\nC. lily", "B. iris\nC. lily")
    assert ["confusion", "lily + rose → iris + lily"] in card["facets"]
    assert "lily + rose → iris + lily 4" in get_panel_text(page, "Most confused")
    assert "multi-select n = 4" in get_panel_text(page, "Accuracy by kind")
    strong = make_synthetic_result("strong", [True] * 4 + [False], **columns)
    assert eyechart.compare(weak, strong).disagreements()["gold_text"].to_list() == ["lily + rose"] * 4 + ["rose"]


def test_first_failing_level_links_to_its_chains(tmp_path):
    def reply(request):
        item, level = get_hvcu_position(request)
        return get_hvcu_gold(item, level + (level == item))

    page = render_report(eyechart.run(write_hvcu_data(tmp_path, (4, 4, 4)), model=ScriptedModel(reply)))
    levels = re.findall(r'href="#gallery\?first\+failing\+level=(\w+)"', page)
    facets = [dict(card["facets"])["first failing level"] for card in parse_gallery(page)["cards"]]
    assert [facets.count(level) for level in levels] == [9, 9, 9, 9]


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("size", [(1000, 2), (2, 1000), (5000, 9), (60_000, 1), (1, 1)])
def test_image_of_any_shape_gets_a_thumbnail(size, suffix):
    path = Path(f"image.{suffix}").absolute()
    Image.new("RGB", size).save(path)
    (thumbnail,) = make_thumbnails([(str(path), None)], 10**6).values()
    assert thumbnail.url.startswith("data:image/jpeg")


def test_thumbnails_are_preserved_after_the_images_move(tmp_path):
    quiz = write_quiz(tmp_path / "data", range(3))
    run, other = run_quiz(quiz, "run", ()), run_quiz(quiz, "other", ())
    expected = get_thumbnail_urls(run / "report.html")
    assert all(expected.values())
    (tmp_path / "data").rename(tmp_path / "moved")
    for _ in range(2):
        eyechart.score(run)
        assert get_thumbnail_urls(run / "report.html") == expected
    assert get_thumbnail_urls(eyechart.report(run, other)) == expected
    assert not any(get_thumbnail_urls(eyechart.report(run, thumbnails=False)).values())


@pytest.mark.parametrize(
    ("url", "is_reused"), [("data:image/jpeg;base64,AAAA", True), ("beacon.png", False), (7, False)]
)
def test_only_jpeg_data_is_reused_from_the_report_of_the_previous_release(tmp_path, url, is_reused):
    run = run_quiz(write_quiz(tmp_path / "data", range(1)), "run", ())
    (tmp_path / "data").rename(tmp_path / "moved")
    card = {"id": "q0", "pictures": [{"picture": 0}], "answers": [{"neighbours": []}]}
    data = json.dumps({"runs": ["m"], "cards": [card], "pictures": [["0.png", url, ""]]})
    (run / "report.html").write_text(f'<script type="application/json" id="data">{data}</script>')
    eyechart.score(run)
    assert get_thumbnail_urls(run / "report.html") == {"0.png": url if is_reused else None}


def test_new_and_reused_replies_and_the_currency_are_shown(tmp_path):
    model = ScriptedModel(lambda request: eyechart.Reply("A", input_tokens=1000))
    eyechart.run(write_quiz(tmp_path, range(2)), model=model, out="first")
    prices = {"price_in": 100, "price_out": 0, "currency": "EUR"}
    result = eyechart.run(write_quiz(tmp_path, range(5)), model=model, out="second", **prices)
    for text in (render_terminal(result), render_report(result)):
        assert "3 new, 2 reused" in text
        assert "0.5000 EUR" in text


def test_bars_of_a_file_and_of_a_tag_named_kind_link_to_their_questions():
    columns = {"file": pl.format("{}.jsonl", pl.col("n") % 3), "tags": pl.format('{{"kind":"{}"}}', pl.col("n") % 2)}
    page = render_report(make_synthetic_result("m", [True] * 6, **columns))
    facets = [tuple(facet) for card in parse_gallery(page)["cards"] for facet in card["facets"]]
    queries = re.findall(r'class="row" href="#gallery\?(.*?)"', page)
    assert [facets.count(*parse_qsl(query)) for query in queries] == [2, 2, 2, 3, 3]
