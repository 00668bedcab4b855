"""The outputs of `synthesize`: training data, the benchmark, options, splits and the report."""

import base64
import json
import re
import shutil
from pathlib import Path

import pytest
from fake_synthesis_model import FakeSynthesisModel
from helpers import DEMO_IMAGES, StubModel, read_rows, write_rows
from PIL import Image

import eyechart
from eyechart import InputError

IMAGES = DEMO_IMAGES[1:4]
MARKUP = '</p><script>window.hit = 1</script><img src="x" onerror="hit()"> {{ 7*7 }} '
MARKUP_WITH_ESCAPE = MARKUP + "\x1b[31m"


def run_synthesis(model=None, images=IMAGES, **keywords):
    keywords = {"out": "out", "budget": 16, "top_k": 3} | keywords
    return eyechart.synthesize(images, model=model or FakeSynthesisModel(), **keywords).summary


def read_image_names(stem):
    return {Path(row["images"][0]).name for row in read_rows(f"out/{stem}.jsonl")}


def write_downscaled_copy(source, destination):
    with Image.open(source) as image:
        image.resize((image.width // 2, image.height // 2)).save(destination, quality=60)
    return destination


def test_sharegpt_and_messages_files_contain_same_chains():
    assert run_synthesis().chains == {"train": 6, "test": 3}
    rows = read_rows("out/sharegpt_train.jsonl")
    assert list(rows[0]) == ["id", "conversations", "source", "images", "metadata"]
    assert all(re.fullmatch(r"mcts_conv_00000[123]_[0-9a-f]{8}", row["id"]) for row in rows)
    assert len({row["id"] for row in rows}) == 6
    expected_metadata = {"path_length": 3, "original_path_length": 3, "levels": [1, 2, 3], "conversion_mode": "qa"}
    for row, messages_row in zip(rows, read_rows("out/messages_train.jsonl"), strict=True):
        assert [turn["from"] for turn in row["conversations"]] == ["human", "gpt"] * 3
        texts = [turn["value"] for turn in row["conversations"]]
        assert re.fullmatch(r"<image>\nL1 \w+\? right \w+ L2 \w+\? right \w+ L3 \w+\? right \w+", " ".join(texts))
        assert row["source"] == "mcts_hierarchical_generator"
        assert Path(row["images"][0]).is_file()
        assert row["metadata"].items() > expected_metadata.items()
        assert row["metadata"].keys() - expected_metadata == {"total_visits", "avg_reward"}
        assert [turn["role"] for turn in messages_row["messages"]] == ["user", "assistant"] * 3
        parts = [part.get("text", "<image>\n") for turn in messages_row["messages"] for part in turn["content"]]
        assert "".join(parts) == "".join(texts)
        assert messages_row["images"] == row["images"]
    entry = json.loads(Path("out/dataset_info.json").read_text())["eyechart_train"]
    assert (entry["file_name"], entry["formatting"]) == ("sharegpt_train.jsonl", "sharegpt")
    assert entry["columns"] == {"messages": "conversations", "images": "images"}


def test_run_reads_benchmark_as_chains():
    run_synthesis()

    def answer_correctly_except_bridge(request):
        option_prefix = "wrong" if "L2 " in request.text else "right"
        return re.search(rf"(?m)^([A-D])\. {option_prefix}", request.text)[1]

    result = eyechart.run("out/benchmark.jsonl", model=StubModel(answer_correctly_except_bridge), context_mode=True)
    assert (result.summary.questions, result.summary.correct, result.summary.unreadable) == (9, 6, 0)
    assert sorted(result.answers["history"].list.len()) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    accuracies = {kind: score.accuracy for kind, score in result.summary.groups["tag:kind"].items()}
    assert accuracies == {"perception": 100, "bridge": 0, "connotation": 100}


def test_free_answers_make_no_option_calls():
    assert run_synthesis(answers="free").item_calls == 0
    answers = {row["question"]: row["answer"] for row in read_rows("out/benchmark.jsonl")}
    model = StubModel(lambda request: answers[request.text.splitlines()[0]])
    assert eyechart.run("out/benchmark.jsonl", model=model).summary.accuracy == 100


def test_multiple_choice_training_prompts_match_run_prompts():
    run_synthesis(answers="choice", images=DEMO_IMAGES, test_share=0.5)
    turns = [turn["value"] for row in read_rows("out/sharegpt_test.jsonl") for turn in row["conversations"]]
    prompts = [prompt.removeprefix("<image>\n") for prompt in turns[::2]]
    letters_by_prompt = dict(zip(prompts, turns[1::2], strict=True))
    for prompt, letter in letters_by_prompt.items():
        assert f"\n{letter}. right" in prompt
        assert prompt.count(". wrong") == 3
    assert set(letters_by_prompt.values()) == set("ABCD")
    model = StubModel(lambda request: letters_by_prompt[request.text])
    assert eyechart.run("out/benchmark.jsonl", model=model).summary.accuracy == 100


@pytest.mark.parametrize(
    "invalid_distractors",
    [["also true", "wrong 1", "wrong 2"], ["wrong 1", "Wrong 1.", "wrong 2"], ["", "wrong 1", "wrong 2"]],
)
def test_invalid_distractors_are_regenerated(invalid_distractors):
    class RetriedDistractorModel(FakeSynthesisModel):
        def make_reply(self, prompt, schema, salt):
            self.is_retry = "An earlier try failed" in prompt
            return super().make_reply(prompt, schema, salt)

        def make_distractors(self, question, salt):
            return super().make_distractors(question, salt) if self.is_retry else invalid_distractors

    assert run_synthesis(RetriedDistractorModel()).chains["test"] == 3
    for row in read_rows("out/benchmark.jsonl"):
        assert len(set(row["options"])) == 4
        assert set(invalid_distractors).isdisjoint(row["options"])


@pytest.mark.parametrize(("defect", "reason"), [("ambiguous", "also true"), ("guessable", "without the image")])
def test_chain_with_failed_check_is_replaced_by_next_best(defect, reason):
    run_synthesis(out="first", budget=30)
    defective_question = read_rows("first/benchmark.jsonl")[2]["question"]

    class DefectiveOptionsModel(FakeSynthesisModel):
        def make_distractors(self, question, salt):
            distractors = super().make_distractors(question, salt)
            if defect == "ambiguous" and question == defective_question:
                distractors[0] = "also true"
            return distractors

        def guess_option(self, prompt, options):
            if defect == "guessable" and defective_question in prompt:
                return [option[:5] for option in options].index("right")
            return 0

    model = DefectiveOptionsModel()
    assert run_synthesis(model, budget=30, drop_blind=True).chains == {"train": 6, "test": 3}
    assert model.received_requests["blind"]
    assert not any(request.images for request in model.received_requests["blind"])
    assert all(defective_question not in path.read_text() for path in Path("out").glob("*.jsonl"))
    page = Path("out/report.html").read_text()
    assert page.count("Dropped: ") == 1
    assert reason in page


def test_incomplete_chains_are_not_written(caplog):
    class LowScoringLeafModel(FakeSynthesisModel):
        def grade_step(self, step):
            return [2 if step.level == 3 else 9] * 3

    summary = run_synthesis(LowScoringLeafModel())
    assert not summary.complete
    assert len(summary.without_chain) == 3
    assert "without a complete chain (3)" in caplog.text
    assert [path.read_text() for path in Path("out").glob("*.jsonl")] == [""] * 5
    page = Path("out/report.html").read_text()
    assert page.count("No complete chain") == 3
    assert "difficulty 2/10" in page


def test_split_is_by_image_and_groups_near_duplicates():
    copies = [write_downscaled_copy(path, f"small-{path.stem}.jpg") for path in DEMO_IMAGES]
    shutil.copy(DEMO_IMAGES[0], "same.jpg")
    images = [*DEMO_IMAGES, *copies, "same.jpg"]
    summary = run_synthesis(images=images, test_share=0.4, budget=8, answers="free", acceptance=0)
    train_names = read_image_names("messages_train")
    test_names = read_image_names("messages_test")
    assert train_names
    assert test_names == read_image_names("benchmark")
    assert train_names.isdisjoint(test_names)
    assert len(train_names | test_names) == 14
    train_originals = {name.removeprefix("small-") for name in train_names}
    assert train_originals.isdisjoint(name.removeprefix("small-") for name in test_names)
    (reason,) = summary.left_out.values()
    assert reason.startswith("the same file as")


def test_exclude_skips_benchmark_images_and_their_near_duplicates():
    Path("excluded").mkdir()
    shutil.copy(DEMO_IMAGES[0], "excluded/a.jpg")
    write_downscaled_copy(DEMO_IMAGES[1], "excluded/b.webp")
    rows = [{"id": name, "images": [name], "question": "Is it?", "answer": "yes"} for name in ("a.jpg", "b.webp")]
    write_rows("excluded.jsonl", rows)
    with pytest.raises(InputError, match="--exclude"):
        run_synthesis(exclude="excluded.jsonl")
    encoded_image = base64.b64encode(DEMO_IMAGES[2].read_bytes()).decode()
    Path("table.tsv").write_text(f"index\timage\tquestion\tanswer\n1\t{encoded_image}\tIs it?\tyes")
    model = FakeSynthesisModel()
    summary = run_synthesis(model, DEMO_IMAGES[:5], exclude=["excluded.jsonl", "table.tsv"], exclude_images="excluded")
    assert set(summary.left_out) == set(map(str, DEMO_IMAGES[:3]))
    searched_paths = {request.images[0].path for request in model.received_requests["generate"]}
    assert searched_paths == set(map(str, DEMO_IMAGES[3:5]))


def test_json_list_paths_are_relative_to_working_directory_then_to_list():
    Path("lists").mkdir()
    for source, destination in zip(IMAGES, ("a.jpg", "lists/a.jpg", "lists/b.jpg"), strict=True):
        shutil.copy(source, destination)
    Path("lists/images.json").write_text('["a.jpg", "b.jpg"]')
    run_synthesis(images="lists/images.json", test_share=0)
    actual_paths = {row["images"][0] for row in read_rows("out/messages_train.jsonl")}
    assert actual_paths == {str(Path(name).absolute()) for name in ("a.jpg", "lists/b.jpg")}


def test_report_escapes_model_output_and_omits_directories(tmp_path):
    class MarkupInjectingModel(FakeSynthesisModel):
        def make_step(self, level, salt):
            return f"L{level} {salt}", MARKUP if salt < "c" else MARKUP_WITH_ESCAPE

        def make_reply(self, *arguments):
            return super().make_reply(*arguments).replace("as graded", json.dumps(MARKUP_WITH_ESCAPE)[1:-1])

    valid_path = shutil.copy(DEMO_IMAGES[0], tmp_path / "<b>bold.jpg")
    invalid_path = tmp_path / "<i>.jpg"
    invalid_path.write_text("not an image")
    run_synthesis(MarkupInjectingModel(), [valid_path, invalid_path], max_similarity=1)
    page = Path("out/report.html").read_text()
    assert "&lt;script&gt;window.hit" in page
    assert "&lt;b&gt;bold.jpg" in page
    assert "{{ 7*7 }}" in page
    assert not re.search(r'<script|<img src="x"|<i>|\x1b', page)
    assert str(tmp_path) not in page
    assert all(word in page for word in ("grounding", "support", "difficulty", "rejected", "selected"))


def test_no_thumbnails_persists_across_commands():
    for keywords, expected_count in (({}, 3), ({"thumbnails": False}, 0), ({}, 0)):
        run_synthesis(**keywords)
        assert Path("out/report.html").read_text().count("data:image/jpeg") == expected_count


def test_report_is_paginated_and_stale_pages_are_deleted(monkeypatch):
    monkeypatch.setattr("eyechart.synthesis.report._IMAGES_PER_PAGE", 2)
    run_synthesis()
    assert 'href="report-2.html"' in Path("out/report.html").read_text()
    assert IMAGES[2].name in Path("out/report-2.html").read_text()
    run_synthesis(images=IMAGES[:2])
    assert not Path("out/report-2.html").exists()
