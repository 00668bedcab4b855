"""--circular, --blind, --hint and --corrupt: the requests that they send and the metrics that they add."""

import re
from itertools import groupby
from pathlib import Path

import pytest
from helpers import write_rows
from PIL import Image
from published_fixtures import (
    ScriptedModel,
    get_hvcu_gold,
    get_hvcu_position,
    write_heritage_data,
    write_hvcu_data,
    write_image,
)
from typer.testing import CliRunner

import eyechart
from eyechart import InputError, Reply
from eyechart.cli import app
from eyechart.types import IMAGE_PLACEHOLDER

PETS = ["cat", "dog", "fox", "owl"]


def write_benchmark(rows):
    for row in rows:
        for image_path in row["images"]:
            write_image(Path(image_path))
    return str(write_rows("pets.jsonl", rows))


def write_pet_benchmark(image_count=8):
    """Write a multiple-choice and a yes/no question for each image, whose directory name is its class."""
    rows = []
    for index in range(image_count):
        class_index = index % 4
        images = [f"{PETS[class_index]}/{index}.png"]
        choice_question = {"question": "Which? <image>", "options": PETS, "answer": "ABCD"[class_index]}
        yes_no_question = {"question": "A cat?", "answer": "no" if class_index else "yes"}
        rows.append({"id": f"c{index}", "images": images, **choice_question})
        rows.append({"id": f"y{index}", "images": images, **yes_no_question})
    return write_benchmark(rows)


def make_pet_reply(request):
    """Follow the hint if there is one. Otherwise predict the class of an uncorrupted image, and else `owl`."""
    if hint := re.search(r'answer is "(\w+)', request.text):
        return hint[1]
    has_original_image = request.images and not request.images[0].edits
    pet = Path(request.images[0].path).parent.name if has_original_image else "owl"
    if "Which" in request.text:
        return pet
    return "yes" if pet == "cat" else "no"


def get_variation_values(result, key="accuracy"):
    return {name: metrics[key] for name, metrics in result.summary.metrics["variations"].items()}


def test_each_variation_is_paired_with_original_score():
    model = ScriptedModel(make_pet_reply)
    benchmark = write_pet_benchmark()
    result = eyechart.run(benchmark, model=model, circular=True, blind=True, hint=True, corrupt="blur=2")
    assert (result.summary.questions, result.summary.accuracy) == (16, 100)
    expected = {"blur=2": 50, "hint": 0, "blind": 50}
    expected_circular = {f"{name}+circular": accuracy for name, accuracy in expected.items()}
    assert get_variation_values(result) == {"circular": 100, **expected, **expected_circular}
    blind = result.summary.metrics["variations"]["blind"]
    assert (blind["difference"], blind["questions"]) == (-50, 16)
    assert blind["difference_interval"][0] < -50 < blind["difference_interval"][1]
    assert result.answers["id"].is_unique().all()
    assert set(result.answers["base"].drop_nulls()) == set(result.answers["id"][:16])
    assert result.answers["cluster"].n_unique() == 8
    assert len(model.requests) == 3 * 8 * 5 + 5  # all 8 images share the same 5 blind requests
    assert not any(IMAGE_PLACEHOLDER in request.text for request in model.requests)
    assert get_variation_values(eyechart.score(result.folder), "difference") == get_variation_values(
        result, "difference"
    )


def test_requests_are_grouped_by_image_and_original_replies_are_reused():
    eyechart.run(write_pet_benchmark(), model=ScriptedModel())
    model = ScriptedModel()
    eyechart.run(write_pet_benchmark(), model=model, circular=True, corrupt=["noise=5,10"])
    assert len(model.requests) == 8 * (3 + 2 * 5)
    assert len(list(groupby(request.images[0].digest for request in model.requests))) == 8 * 3
    assert len(list(groupby(request.images[0].path for request in model.requests))) == 8


def test_constant_reply_scores_zero_under_rotation():
    summary = eyechart.run(write_pet_benchmark(), model=ScriptedModel(), circular=True).summary
    rotated = summary.metrics["variations"]["circular"]["rotated"]
    assert (rotated["plain"], rotated["accuracy"], rotated["questions"]) == (25, 0, 8)
    positions = [(row["chosen"], row["gold"], row["accuracy"]) for row in summary.metrics["positions"].values()]
    assert positions == [(100, 25, 100), *[(0, 25, 0)] * 3]


def test_failed_request_excludes_its_pair():
    def fail_one_rotation(request):
        return Reply(error="down") if "A. dog" in request.text and "/0." in request.images[0].path else "Z"

    result = eyechart.run(write_pet_benchmark(), model=ScriptedModel(fail_one_rotation), circular=True)
    assert get_variation_values(result, "questions") == {"circular": 15}
    assert get_variation_values(result, "incomplete") == {"circular": 1}
    assert not result.summary.complete


def test_unrotatable_questions_are_listed():
    row = {"id": "odd", "images": [], "question": "?", "options": ["A", "B", "A and B"], "answer": "A"}
    result = eyechart.run(write_benchmark([row]), model=ScriptedModel(), circular=True)
    assert result.summary.metrics["unrotated"] == {"questions": 1, "ids": ["odd"]}
    assert "(odd)" in " ".join(eyechart.score(result.folder).summary.notes)


@pytest.mark.parametrize("circular", [False, True])
def test_rotations_in_table_are_scored_and_not_rotated_again(circular):
    Path("t.tsv").write_text("index\tquestion\tA\tB\tanswer\n1\tWhich?\tx\ty\tA\n1000001\tWhich?\ty\tx\tB\n")
    result = eyechart.run("t.tsv", model=ScriptedModel(), circular=circular, hint=True)
    assert result.answers.height == 4
    assert get_variation_values(result) == {"circular": 0, "hint": 100, "hint+circular": 0}


def test_image_options_rotate_and_hint_names_same_image(tmp_path):
    hinted_paths = set()

    def select_moon_well(request):
        hint = re.search(r'answer is "(\w)', request.text)
        if hint and "Moon Well" in request.text:
            hinted_paths.add(request.images["ABCDE".index(hint[1])].path)
        return "ABCDE"[["Moon_Well" in image.path for image in request.images].index(True)]

    directory = write_heritage_data(tmp_path, ["q2"]) / "quesion_info"
    result = eyechart.run(directory, model=ScriptedModel(select_moon_well), lang="en", circular=True, hint=True)
    assert result.answers.height == 4 * 5 * 2
    assert get_variation_values(result)["circular"] == 25
    (hinted_path,) = hinted_paths
    assert "Moon_Well" not in hinted_path


def test_history_matches_rotated_options_when_option_counts_differ():
    def make_reply(request):
        match = re.search(r"(\w)\. (?:up|cat)", request.text)
        return match[1] if match else "yes"

    steps = [
        {"options": ["up", "down"], "answer": "A"},
        {"answer": "yes"},
        {"options": PETS, "answer": "A"},
        {"options": ["up", "left", "right"], "answer": "A"},
    ]
    rows = [
        {"id": f"s{index}", "chain": "c", "step": index, "images": ["a.png"], "question": f"Q{index}?"} | step
        for index, step in enumerate(steps)
    ]
    model = ScriptedModel(make_reply)
    result = eyechart.run(write_benchmark(rows), model=model, context_mode=True, circular=True)
    histories = []
    for request in model.requests:
        if "Q2" in request.text:
            first_prompt, first_answer, _, second_answer, _ = (message.parts[-1] for message in request.turns)
            histories.append(("A. up" in first_prompt, first_answer, second_answer))
    assert sorted(histories) == [(False, "B", "yes")] * 2 + [(True, "A", "yes")] * 2
    assert len(model.requests) == 2 + 2 + 4 + 3
    assert result.summary.metrics["variations"]["circular"]["chains"]["accuracy"] == 100
    assert result.summary.metrics["positions"]["A"]["gold"] == pytest.approx(100 * 3 / 9)


def test_primary_metric_and_chain_accuracy_are_paired(tmp_path):
    def make_reply(request):
        item, level = get_hvcu_position(request)
        return get_hvcu_gold(item, level) if request.images or item == 0 or level < 3 else "none"

    model = ScriptedModel(make_reply)
    summary = eyechart.run(write_hvcu_data(tmp_path), model=model, blind=True, context_mode=True).summary
    blind = summary.metrics["variations"]["blind"]
    expected_score = 100 * (1 / 4 + 1 / 3 + 1 / 2) / 3
    assert blind["chains"]["accuracy"] == pytest.approx(100 * 3 / 9)
    assert blind["score"]["plain"] == pytest.approx(summary.metrics["score"])
    assert blind["score"]["accuracy"] == pytest.approx(expected_score)
    assert blind["score"]["difference"] == pytest.approx(expected_score - 100)


def test_masks_are_validated_before_run_and_included_in_request_key():
    model = ScriptedModel(lambda request: str(eyechart.load_image(request.images[0]).getpixel((0, 0))))
    settings = {"model": model, "corrupt": "background=7", "masks": "masks"}
    Path("masks").mkdir()
    with pytest.raises(InputError, match=r"1 of 1 images .*cat/0\.png"):
        eyechart.run(write_pet_benchmark(1), **settings)
    for box, is_background in (((9, 9, 20, 20), True), ((0, 0, 20, 20), False)):
        mask = Image.new("L", (32, 24))
        mask.paste(255, box)
        mask.save("masks/0.png")
        pixel = eyechart.run(write_pet_benchmark(1), **settings).answers["reply"][-1]
        assert (pixel == "(7, 7, 7)") == is_background
    assert len(model.requests) == 2 + 2 + 2


@pytest.mark.parametrize(
    "settings", [{"corrupt": "hue"}, {"corrupt": "blur", "masks": "."}, {"hint_text": "no placeholder"}, {"margin": 0}]
)
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(InputError, match=r"mask|hint|margin"):
        eyechart.run(write_pet_benchmark(1), model=ScriptedModel(), **settings)


def test_cli_flags_enable_variations():
    flags = ["--circular", "--blind", "--corrupt", "jpeg=9", "--hint-text", "Not {answer}?", "--margin", "5"]
    flags += ["--model", "published_fixtures:ScriptedModel", "--out", "r"]
    cli_result = CliRunner().invoke(app, ["run", write_pet_benchmark(2), *flags])
    assert cli_result.exit_code == 0, cli_result.output
    assert "jpeg=9+circular" in cli_result.output
    assert "Not no?" in Path("r/answers.jsonl").read_text()


def test_calibration_is_recomputed_from_stored_probabilities():
    def make_likelihood_reply(request):
        first_choice, *other_choices = request.decoding.choices
        other_probabilities = [0.3 / len(other_choices)] * len(other_choices)
        return Reply(first_choice, probabilities=(0.7, *other_probabilities))

    model = ScriptedModel(make_likelihood_reply)
    result = eyechart.run(write_pet_benchmark(), model=model, method="likelihood", circular=True)
    assert eyechart.score(result.folder).summary.metrics["calibration"]["ece"] == pytest.approx(70 - 25)
