"""Reading, prompting and scoring HVCU-Bench's task files."""

import csv
from importlib.resources import files

import polars as pl
import pytest
from published_fixtures import (
    HVCU_TASKS,
    ScriptedModel,
    get_hvcu_gold,
    get_hvcu_position,
    get_transcript,
    make_hvcu_item,
    read_documented_templates,
    write_hvcu_data,
    write_image,
    write_json,
)
from scripted_server import ScriptedServer

import eyechart
from eyechart.benchmarks.hvcu import HVCU
from eyechart.datasets.options import ReadOptions
from eyechart.errors import InputError

TASK = "Implication-Understanding"
SYSTEM_MESSAGE = (
    "system",
    [
        "You answer multiple-choice questions about an image. "
        "Reply with one letter, that of the best option, and give no explanation."
    ],
)
OPTIONS = "\nOptions:\nA. A scarf\nB. A kite\nC. A bag\nD. A shoe"
PUBLISHED_ROWS = list(csv.DictReader((files("eyechart.benchmarks.hvcu") / "published.csv").read_text().splitlines()))


def read_items(tmp_path, *items, **options):
    path = write_json(tmp_path / f"{TASK}.json", items)
    return [question for _, question in HVCU.read_questions(path, ReadOptions(**options))]


def override_first_level(**overrides):
    item = make_hvcu_item(0)
    item["qa_levels"][0] |= overrides
    return item


def make_options(keys):
    return [{"option_key": key, "option_text": f"text {key}"} for key in keys]


def test_independent_prompt_has_text_before_image(tmp_path):
    model = ScriptedModel()
    eyechart.run(write_hvcu_data(tmp_path, (1,)), model=model)
    assert [get_transcript(request) for request in model.requests] == [
        [SYSTEM_MESSAGE, ("user", [f"Item 0, level {level}?{OPTIONS}", f"<{TASK}/0.jpg>"])] for level in (1, 2, 3)
    ]


def test_context_prompt_includes_previous_replies_and_continues_after_unreadable_reply(tmp_path):
    model = ScriptedModel(
        lambda request: {1: "The answer is (D).", 2: "No idea", 3: "D"}[get_hvcu_position(request)[1]]
    )
    result = eyechart.run(write_hvcu_data(tmp_path, (1,)), model=model, context_mode=True)
    context_prefix = "Take the exchanges above as context, and think carefully about the next question.\n"
    assert get_transcript(model.requests[2]) == [
        SYSTEM_MESSAGE,
        ("user", [f"Item 0, level 1?{OPTIONS}"]),
        ("assistant", ["D"]),
        ("user", [f"Item 0, level 2?{OPTIONS}"]),
        ("assistant", ["No idea"]),
        ("user", [f"{context_prefix}Item 0, level 3?{OPTIONS}", f"<{TASK}/0.jpg>"]),
    ]
    assert result.answers["status"].to_list() == ["wrong", "unreadable", "correct"]


def test_first_level_request_is_shared_by_both_modes(tmp_path):
    data_directory = write_hvcu_data(tmp_path)
    model = ScriptedModel()
    for context_mode in (False, True):
        eyechart.run(data_directory, model=model, context_mode=context_mode)
    assert sorted(get_hvcu_position(request)[1] for request in model.requests) == [1] * 9 + [2] * 18 + [3] * 18


def test_both_modes_run_through_api_server(tmp_path):
    data_directory = write_hvcu_data(tmp_path)
    with ScriptedServer(lambda call: get_hvcu_gold(*get_hvcu_position(call))) as server:
        for context_mode in (False, True):
            result = eyechart.run(data_directory, model="openai:m", base_url=server.url, context_mode=context_mode)
            assert result.summary.metrics["score"] == 100
    assert len(server.calls) == 9 + 18 + 18
    messages = max((call.body["messages"] for call in server.calls), key=len)
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user", "assistant", "user"]
    assert [part["type"] for part in messages[-1]["content"]] == ["text", "image_url"]
    assert {len(call.images) for call in server.calls} == {1}


def test_score_weights_tasks_equally(tmp_path):
    def generate_reply(request):
        item, level = get_hvcu_position(request)
        return "?" if item and level == 3 else get_hvcu_gold(item, level)

    summary = eyechart.run(write_hvcu_data(tmp_path), model=ScriptedModel(generate_reply)).summary
    assert summary.headline == "score"
    assert summary.metrics["score"] == pytest.approx((100 / 4 + 100 / 3 + 100 / 2) / 3)
    assert summary.intervals["score"][0] < summary.metrics["score"] < summary.intervals["score"][1]
    assert summary.metrics["first_failing_level"] == {"1": 0, "2": 0, "3": 6}
    assert summary.metrics["chains_by_aspect"]["joy"]["chains"]["accuracy"] == 50
    assert not summary.notes


def test_error_makes_chain_incomplete(tmp_path):
    data_directory = write_hvcu_data(tmp_path, (2,))
    (data_directory / "Image" / TASK / "1.png").write_bytes(b"not an image")

    def generate_reply(request):
        eyechart.load_image(request.images[0])
        return get_hvcu_gold(*get_hvcu_position(request))

    summary = eyechart.run(data_directory, model=ScriptedModel(generate_reply), context_mode=True).summary
    assert (summary.complete, summary.errors, summary.wrong) == (False, 3, 0)
    assert (summary.metrics["score"], summary.metrics["incomplete_chains"]) == (100, 1)
    assert any("three tasks" in note for note in summary.notes)


def test_prompt_templates_can_be_overridden(tmp_path):
    template_path = tmp_path / "wording.toml"
    template_path.write_text('[hvcu]\nsystem = ""\nquestion = "{options}\\nQ: {question}"\ncontext = "Go on."')
    model = ScriptedModel()
    eyechart.run(write_hvcu_data(tmp_path / "Data", (1,)), model=model, wording=template_path, context_mode=True)
    assert [message.role for message in model.requests[1].turns] == ["user", "assistant", "user"]
    assert model.requests[1].text == "Go on.\nA. A scarf\nB. A kite\nC. A bag\nD. A shoe\nQ: Item 0, level 2?"


def test_published_results_have_27_rows():
    assert len(PUBLISHED_ROWS) == 27


@pytest.mark.parametrize("row", PUBLISHED_ROWS, ids=lambda row: f"{row['mode']} {row['model']} {row['size']}")
def test_published_score_is_mean_of_task_accuracies(row):
    def make_chains(task):
        """With 10,000 chains, any accuracy with two decimals is exact."""
        correct_count = round(100 * float(row[task.split("-")[0].lower() + "_full"]))
        chain_ids = pl.format(f"{task}/{{}}", pl.int_range(10_000))
        status = pl.when(pl.int_range(10_000) < correct_count).then(pl.lit("correct")).otherwise(pl.lit("wrong"))
        return pl.select(
            chain=chain_ids,
            cluster=chain_ids,
            step=0,
            status=status,
            score=(status == "correct").cast(pl.Float64),
            tags=pl.lit(f'{{"task":"{task}"}}'),
        )

    score = HVCU.analyze_answers(pl.concat(map(make_chains, HVCU_TASKS))).metrics["score"]
    assert f"{score:.2f}" == row["score"]


def test_image_root_precedence_is_flag_image_dir_file_directory_data_dir(tmp_path, monkeypatch):
    def resolve_image(**options):
        return read_items(tmp_path, make_hvcu_item(7), **options)[0].images[0].removeprefix(f"{tmp_path}/")

    assert resolve_image() == f"Image/{TASK}/7.jpg"
    monkeypatch.setenv("DATA_DIR", str(tmp_path / "data"))
    assert resolve_image() == f"data/Image/{TASK}/7.jpg"
    for name in ("7.webp", "7.png"):
        write_image(tmp_path / "Image" / TASK / name)
    assert resolve_image() == f"Image/{TASK}/7.png"
    monkeypatch.setenv("IMAGE_DIR", str(tmp_path / "flat"))
    assert resolve_image() == "flat/7.jpg"
    write_image(tmp_path / "flat" / TASK / "7.JPG")
    assert resolve_image() == f"flat/{TASK}/7.JPG"
    assert resolve_image(images={None: tmp_path / "flag"}) == "flag/7.jpg"


def test_task_file_is_resolved_under_data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_DIR", str(write_hvcu_data(tmp_path)))
    assert eyechart.run(f"{TASK}.json", model=ScriptedModel()).summary.questions == 12


@pytest.mark.parametrize(
    ("keys", "key", "gold", "options"),
    [("BAC", " b ", "B", "ABC"), ("abc", "C", "C", "abc"), ((1, 2, 3), 2, "B", "123"), ("ACD", "C", "B", "ACD")],
)
def test_gold_follows_option_text_for_any_keys(tmp_path, keys, key, gold, options):
    question = read_items(tmp_path, override_first_level(options=make_options(keys), correct_answer_key=key))[0]
    assert (question.gold, question.options) == (gold, tuple(f"text {name}" for name in options))


@pytest.mark.parametrize(
    ("overrides", "aspect"),
    [({"Aspect": "Irony"}, "irony"), ({"meta": {"kind": "Fear"}}, "fear"), ({"id": "joy", "note": "sad"}, None)],
)
def test_aspect_tag_is_read_from_record(tmp_path, overrides, aspect):
    assert read_items(tmp_path, make_hvcu_item(0, **overrides))[0].tags.get("aspect") == aspect


def test_aspect_key_is_detected_per_file(tmp_path):
    items = [
        make_hvcu_item(0, kind="Joy."),
        make_hvcu_item(1, kind="fear", title="Wonder"),
        make_hvcu_item(2, kind="Awe"),
    ]
    assert [question.tags["aspect"] for question in read_items(tmp_path, *items)[::3]] == ["joy", "fear", "awe"]


def test_braces_in_question_are_not_placeholders(tmp_path):
    assert (
        read_items(tmp_path, override_first_level(question="Is {options} a set?"))[0].text
        == f"Is {{options}} a set?{OPTIONS}"
    )


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (make_hvcu_item(0, qa_levels=[]), "`qa_levels` is empty"),
        (override_first_level(correct_answer_key="E"), "`correct_answer_key` is 'E'"),
        (override_first_level(options=make_options("ABB")), "the same key"),
        (override_first_level(options=[]), "2 to 26 options"),
        (override_first_level(question=None), r"qa_levels\[0\].question"),
        (make_hvcu_item(1), "also in row 1"),
        (None, "Expected `object`"),
    ],
)
def test_invalid_item_error_names_file_and_row(tmp_path, item, message):
    path = write_json(tmp_path / f"{TASK}.json", [make_hvcu_item(1), item])
    with pytest.raises(InputError, match=f"{TASK}.json, row 2: .*{message}"):
        eyechart.run(path, model=ScriptedModel())


def test_documented_prompt_templates_match_defaults():
    assert read_documented_templates("hvcu-bench.md") == {"hvcu": HVCU.prompt_templates}
