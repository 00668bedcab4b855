"""Reading, prompting and scoring ChinaHeritaQA's question files."""

import re

import pytest
from published_fixtures import (
    SITES,
    ScriptedModel,
    get_transcript,
    make_heritage_file,
    read_documented_templates,
    write_heritage_data,
    write_json,
)
from scripted_server import ScriptedServer

import eyechart
from eyechart.benchmarks.heritage import HERITAGE
from eyechart.datasets.options import ReadOptions
from eyechart.errors import InputError

IMAGE_PARTS = [f"<{site}/1000_1.jpg>" for site in SITES]
PROMPTS = {
    ("q1", "cn"): "只回答字母。\n本题有5个文字选项。\n问题：这是哪里（q1）？\n\n选项：\n"
    "A. 鹭堡\nB. 闸磨坊\nC. 盐门\nD. 月井\nE. 霜湾",
    ("q1", "en"): "Reply with a letter.\nThere are 5 options, given as text.\nQuestion: Where is this (q1)?\n\n"
    "Options:\nA. Heron Fort\nB. Lock Mill\nC. Salt Trader&#39;s Gate\nD. Moon Well\nE. Frost Bay",
    ("q2", "cn"): "只回答字母。\n本题有5个图片选项。\n"
    "图片与选项的对应关系：第1张图是A, 第2张图是B, 第3张图是C, 第4张图是D, 第5张图是E\n问题：哪张是鹭堡？",
    ("q2", "en"): "Reply with a letter.\nThere are 5 options, given as images.\n"
    "In order: image 1 is A, image 2 is B, image 3 is C, image 4 is D, image 5 is E\n"
    "Question: Which shows Heron Fort?",
}


def read_questions(path, **options):
    return [question for _, question in HERITAGE.read_questions(path, ReadOptions(**options))]


@pytest.mark.parametrize(("task", "language"), PROMPTS)
def test_prompt_is_one_user_message_with_images_first(tmp_path, task, language):
    model = ScriptedModel()
    eyechart.run(write_heritage_data(tmp_path), model=model, questions=[task], lang=[language])
    transcripts = [get_transcript(request) for request in model.requests]
    assert len(transcripts) == 4
    assert [("user", [*(IMAGE_PARTS if task == "q2" else IMAGE_PARTS[:1]), PROMPTS[task, language]])] in transcripts


@pytest.mark.parametrize("collage", [False, True])
def test_image_option_names_and_paths_are_not_in_request(tmp_path, collage):
    model = ScriptedModel()
    eyechart.run(write_heritage_data(tmp_path), model=model, questions=["q2"], collage=collage)
    assert len(model.requests) == 8
    for request in model.requests:
        assert len(request.images) == (1 if collage else 5)
        site_names = [name for names in SITES.values() for name in names.values()]
        assert sum(name in request.text for name in site_names) == 1  # the site in the question
        assert not re.search("|".join([*SITES, "_data", "1000", "jpg"]), request.text)


def test_api_server_receives_no_image_paths(tmp_path):
    with ScriptedServer() as server:
        summary = eyechart.run(write_heritage_data(tmp_path), model="openai:m", base_url=server.url).summary
    assert (summary.questions, summary.accuracy) == (24, 25)
    assert sorted(len(call.images) for call in server.calls) == [1] * 16 + [5] * 8
    assert not any(re.search("Heron_Fort|_data|1000_1", str(call.body)) for call in server.calls)


def test_all_seven_tasks_are_clustered_by_image(tmp_path):
    data_directory = write_heritage_data(tmp_path, [f"q{number}" for number in range(1, 8)], images_per_site=2)
    result = eyechart.run(data_directory, model=ScriptedModel(), limit=3)
    assert result.answers["cluster"].value_counts()["count"].to_list() == [14] * 3
    summary = eyechart.run(data_directory, model=ScriptedModel()).summary
    accuracies = {site: score.accuracy for site, score in summary.groups["site"].items()}
    assert accuracies == {"Heron_Fort": 100, "Écluse-Mill_": 0, "Salt_Gate": 0, "Moon_Well": 0}


def test_language_table_reports_paired_gap_per_task(tmp_path):
    def generate_reply(request):
        if "这是哪里" not in request.text:
            return "A"
        return "ABCD"[list(SITES).index(request.images[0].path.split("/")[-2])]

    summary = eyechart.run(
        write_heritage_data(tmp_path, ["q1", "q2"], images_per_site=10), model=ScriptedModel(generate_reply)
    ).summary
    table = summary.tables[0]
    assert table.columns == ["Task", "cn", "en", "Gap", "p", "Pairs"]
    assert [[getattr(cell, "value", cell) for cell in row] for row in table.rows] == [
        ["q1", 100, 25, 75, "<0.001", 40],
        ["q2", 25, 25, 0, "1.000", 40],
        ["All", 62.5, 25, 37.5, "<0.001", 80],
    ]
    assert 0 < summary.intervals["language_gap"][0] < summary.metrics["language_gap"] == 37.5


def test_single_language_run_has_no_gap(tmp_path):
    summary = eyechart.run(write_heritage_data(tmp_path), model=ScriptedModel(), lang=["en"]).summary
    assert summary.tables[0].columns == ["Task", "en"]
    assert summary.metrics["accuracy_en"] == 25
    assert "language_gap" not in summary.metrics


@pytest.mark.parametrize(
    "image_url",
    ["./Image_data\\A_\\1.jpg", "Image_data\\\\A_\\\\1.jpg", "Image_data/A_\\1.jpg", ".\\Image_data/A_/1.jpg"],
)
def test_image_url_accepts_any_separator(tmp_path, image_url):
    content = make_heritage_file("q1")
    content["question_info"]["options_INFO"][0]["img_url"] = image_url
    question = read_questions(write_json(tmp_path / "quesion_info/q1.json", content))[0]
    assert (question.images, question.tags["site"]) == ((str(tmp_path / "Images/Image_data/A_/1.jpg"),), "A_")


def test_image_root_is_selected_from_flag_layout_and_variables(tmp_path, monkeypatch):
    data_directory = write_heritage_data(tmp_path / "DATA")
    expected_images = (str(data_directory / "Images/Image_data/Heron_Fort/1000_1.jpg"),)
    moved_path = write_json(tmp_path / "else/where/q1.json", make_heritage_file("q1"))
    for image_directory in (data_directory, data_directory / "Images"):
        assert read_questions(moved_path, images={None: image_directory})[0].images == expected_images
    monkeypatch.setenv("IMAGE_DIR", str(tmp_path))  # intended for another benchmark
    assert read_questions(data_directory / "quesion_info/q1.json")[0].images == expected_images
    monkeypatch.setenv("DATA_DIR", str(data_directory))
    assert read_questions(moved_path)[0].images == expected_images


def test_prompt_templates_can_be_overridden(tmp_path):
    templates = {"heritage": {"image_options_en": "{question} {count}: {mapping}", "mapping_en": "{letter}={number}"}}
    question = read_questions(write_json(tmp_path / "q2.json", make_heritage_file("q2")), prompt_templates=templates)[1]
    assert question.text == "Reply with a letter.\nWhich shows Heron Fort? 5: A=1, B=2, C=3, D=4, E=5"


@pytest.mark.parametrize(
    ("task", "entry_overrides", "option_overrides", "message"),
    [
        ("q1", {}, {"is_true": True}, "one option must have `is_true`, not 2"),
        ("q1", {}, {"text": {"cn": "鹭堡"}}, "missing required field `en`"),
        ("q1", {}, {"text": None}, "no `text`"),
        ("q1", {"img_url": None}, {}, "no `img_url`"),
        ("q1", {"options": []}, {}, "2 to 26 options"),
        ("q1", {"index": 0}, {}, "also in row 1"),
        ("q2", {"Name": None}, {}, "no `Name`"),
        ("q2", {}, {"img_url": None}, "no `img_url`"),
    ],
)
def test_invalid_entry_error_names_file_and_row(tmp_path, task, entry_overrides, option_overrides, message):
    content = make_heritage_file(task)
    entry = content["question_info"]["options_INFO"][1]
    entry["options"][0] |= option_overrides
    entry |= entry_overrides
    with pytest.raises(InputError, match=f"{task}.json, row 2: .*{message}"):
        eyechart.run(write_json(tmp_path / f"{task}.json", content), model=ScriptedModel())


def test_documented_prompt_templates_match_english_defaults():
    english_templates = {key: text for key, text in HERITAGE.prompt_templates.items() if key.endswith("_en")}
    assert read_documented_templates("chinaheritaqa.md") == {"heritage": english_templates}
