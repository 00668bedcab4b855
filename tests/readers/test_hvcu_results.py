"""Reading and writing HVCU-Bench's result files."""

import json

import pytest
from published_fixtures import (
    HVCU_TASKS,
    ScriptedModel,
    assert_same_numbers,
    get_hvcu_position,
    write_hvcu_data,
    write_json,
)

import eyechart
from eyechart.benchmarks.hvcu import HVCU
from eyechart.errors import InputError

TASK = "Affective-Reasoning"
REPLIES = ("B", "The answer is C.", "Hmm", "", "=A1\x00", "d")


def make_prediction(item, *keys):
    """Return a prediction in the authors' format, with every `is_correct` inverted. The gold is B."""
    turns = [
        {
            "level": level,
            "question": "What is in the tree?",
            "options": {"A": "A scarf", "B": "A kite", "C": "A bag", "D": "A shoe"},
            "correct_answer_key": "B",
            "model_response_key": key,
            "is_correct": key != "B",
            "ground_truth_text": "A kite",
            "predicted_text": "Error",
        }
        for level, key in enumerate(keys, start=1)
    ]
    return {"id": item, "image_path": f"Data\\Image\\{TASK}\\{item}.jpg", "conversation_turns": turns}


def write_official_file(path, *predictions):
    content = {"model_name": "gpt-4o", "evaluation_type": "independent_level", "total_items_processed": 0}
    return write_json(path, content | {"predictions": predictions})


def make_mixed_run(directory, **settings):
    """Return a run with correct, wrong and unreadable replies, and a chain of errors."""
    data_directory = write_hvcu_data(directory)
    (data_directory / "Image" / TASK / "1.png").write_bytes(b"not an image")

    def generate_reply(request):
        eyechart.load_image(request.images[0])
        item, level = get_hvcu_position(request)
        return REPLIES[(item + level) % len(REPLIES)] if item else "ABCD"[level]

    return eyechart.run(data_directory, model=ScriptedModel(generate_reply), **settings)


@pytest.mark.parametrize(("context_mode", "mode_name"), [(False, "Indep"), (True, "Context")])
def test_export_and_score_round_trip_preserves_summary(tmp_path, context_mode, mode_name):
    run = make_mixed_run(tmp_path / "Data", context_mode=context_mode)
    output_directory = tmp_path / "Result"
    paths = HVCU.result_format.write_answers(run.answers, "openai:Qwen/Qwen3-VL-8B", output_directory)
    assert set(paths) == {output_directory / task / mode_name / "Qwen3_VL_8B.json" for task in HVCU_TASKS}
    assert_same_numbers(eyechart.score(output_directory).summary, run.summary)


def test_exported_file_has_official_keys(tmp_path):
    run = make_mixed_run(tmp_path / "Data", questions=[TASK], context_mode=True)
    (path,) = HVCU.result_format.write_answers(run.answers, "gpt-4o", tmp_path / "single.json")
    content = json.loads(path.read_text())
    first_prediction, failed_prediction = content.pop("predictions")
    assert content == {"model_name": "gpt-4o", "evaluation_type": "sequential_with_context", "total_items_processed": 2}
    assert (first_prediction["id"], first_prediction["image_path"]) == (
        0,
        str(tmp_path / "Data/Image" / TASK / "0.jpg"),
    )
    turn = first_prediction["conversation_turns"][0]
    del turn["eyechart"]
    overrides = {"question": "Item 0, level 1?", "is_correct": True, "predicted_text": "A kite"}
    assert turn == make_prediction(0, "B")["conversation_turns"][0] | overrides
    assert [turn["model_response_key"] for turn in failed_prediction["conversation_turns"]] == [None] * 3
    assert eyechart.score(path).summary.metrics == run.summary.metrics


def test_official_file_is_rescored_and_nulls_are_counted(tmp_path, caplog):
    predictions = (
        make_prediction("a", "B", "B", "B"),
        None,
        make_prediction(7, "B", None, "A"),
        make_prediction(8, "C", "B", "B"),
    )
    summary = eyechart.score(write_official_file(tmp_path / "MyTask/Indep/gpt_4o.json", *predictions)).summary
    assert (summary.questions, summary.correct, summary.wrong, summary.unreadable, summary.errors) == (12, 6, 2, 1, 3)
    assert not summary.complete
    assert summary.metrics["score"] == pytest.approx(100 / 3)
    assert summary.metrics["first_failing_level"] == {"1": 1, "2": 1, "3": 0}
    assert list(summary.groups["task"]) == ["MyTask"]
    assert "null answers count as unreadable (1)" in caplog.text


def test_task_of_moved_file_is_detected_from_image_paths(tmp_path):
    summary = eyechart.score(write_official_file(tmp_path / "moved.json", make_prediction(1, "B"))).summary
    assert list(summary.groups["task"]) == [TASK]


def test_file_with_only_null_predictions_has_no_score(tmp_path):
    summary = eyechart.score(write_official_file(tmp_path / "all.json", None, None)).summary
    assert (summary.errors, summary.metrics["score"], summary.metrics["incomplete_chains"]) == (6, None, 2)


@pytest.mark.parametrize(
    ("second_prediction", "message"),
    [(make_prediction(1, "A"), "also in row 1"), (make_prediction(2), "is empty"), ({"id": 2}, "conversation_turns")],
)
def test_invalid_prediction_error_names_file_and_row(tmp_path, second_prediction, message):
    with pytest.raises(InputError, match=f"bad.json, row 2: .*{message}"):
        eyechart.score(write_official_file(tmp_path / "bad.json", make_prediction(1, "B"), second_prediction))


def test_export_writes_one_file_per_task_to_results_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("RESULTS_DIR", str(tmp_path / "Result"))
    run = make_mixed_run(tmp_path / "Data")
    assert len(eyechart.export(run.folder, format="hvcu").files) == 3
    assert_same_numbers(eyechart.score(tmp_path / "Result").summary, run.summary)
    with pytest.raises(InputError, match="3 result files, so give a directory"):
        eyechart.export(run.folder, format="hvcu", out="single.json")


def test_result_files_in_data_directory_are_not_read_as_questions(tmp_path):
    write_official_file(write_hvcu_data(tmp_path) / "Result" / TASK / "Indep/gpt_4o.json", make_prediction(1, "B"))
    assert eyechart.run(tmp_path, model=ScriptedModel()).summary.questions == 27
