"""Reading and writing ChinaHeritaQA's result workbooks."""

import zlib

import polars as pl
import pytest
from published_fixtures import ScriptedModel, assert_same_numbers, write_heritage_data

import eyechart
from eyechart.benchmarks.heritage import HERITAGE
from eyechart.datasets.spreadsheets import read_workbook, write_workbook
from eyechart.errors import InputError

COLUMNS = [
    "index",
    "image",
    "question",
    "gold",
    "pred",
    "correct",
    "raw_output",
    *(f"options_{letter}" for letter in "ABCDE"),
]
REPLIES = ("A", "答案是B", "", " ", "=1+1", "https://example.org/\x07", "Hmm. " * 8000 + "\nAnswer: C", "d")


def write_official_workbook(path, *rows, has_image_options=False):
    """Write a workbook in the authors' format. Each row is (`index`, `pred`, `raw_output`); the gold is B."""

    def make_row(index, prediction, reply):
        image_paths = [f"./Image_data\\Site_{letter}\\{index}.jpg" for letter in "ABCDE"]
        image = None if has_image_options else f"D:\\DATA\\Images\\Image_data\\Site_B\\{index}.jpg"
        options = image_paths if has_image_options else ["None", "Fort", "Mill", "Gate", "Well"]
        return [index, image, "Where?", "B", prediction, int(prediction == "B"), reply, *options]

    path.parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame([make_row(*row) for row in rows], COLUMNS, orient="row").write_excel(path)
    return path


def make_mixed_run(directory, **settings):
    data_directory = write_heritage_data(directory, images_per_site=3)
    (data_directory / "Images/Image_data/Moon_Well/1000_2.jpg").write_bytes(b"not an image")

    def generate_reply(request):
        pixels = [eyechart.load_image(image).tobytes() for image in request.images]
        return REPLIES[zlib.crc32(pixels[0] + request.text.encode()) % len(REPLIES)]

    return eyechart.run(data_directory, model=ScriptedModel(generate_reply), **settings)


@pytest.mark.slow
def test_export_and_score_round_trip_preserves_summary(tmp_path):
    run = make_mixed_run(tmp_path / "DATA")
    output_directory = tmp_path / "question_results"
    paths = HERITAGE.result_format.write_answers(run.answers, "Qwen/Qwen3-VL-8B-Instruct", output_directory)
    names = [f"Evaluator_q{task}_{language}.xlsx" for task in "123" for language in ("cn", "en")]
    assert sorted(paths) == [output_directory / "Qwen3-VL-8B-Instruct" / name for name in names]
    scored = eyechart.score(output_directory)
    assert_same_numbers(scored.summary, run.summary)
    assert set(scored.answers["reply"]) == {*REPLIES, None}
    columns = ["id", "reply", "images", "options", "option_style", "cluster"]
    assert scored.answers.select(columns).sort("id").equals(run.answers.select(columns).sort("id"))


def test_exported_workbook_starts_with_official_columns(tmp_path):
    run = eyechart.run(write_heritage_data(tmp_path), model=ScriptedModel(), questions=["q2"], lang=["en"])
    (path,) = HERITAGE.result_format.write_answers(run.answers, "m", tmp_path / "any name.xlsx")
    sheet = read_workbook(path)
    assert sheet.columns == [*COLUMNS, "eyechart"]
    image_path = str(tmp_path / "Images/Image_data/Heron_Fort/1000_1.jpg")
    assert sheet.row(0)[:8] == ("0", None, "Which shows Heron Fort?", "A", "A", "1", "A", image_path)
    assert eyechart.score(path).summary.groups == run.summary.groups


def test_official_workbook_is_rescored_from_raw_output_and_index_gaps_are_errors(tmp_path):
    rows = (0, "A", "A fort, so the answer is B."), (1, None, "b"), (2, None, "?"), (4, None, None), (5, "B", None)
    result = eyechart.score(write_official_workbook(tmp_path / "Evaluator_q1_en.xlsx", *rows))
    assert dict(result.answers.select("id", "status").rows()) == {
        f"q1/{index}/en": status
        for index, status in enumerate(["correct", "correct", "unreadable", "error", "error", "correct"])
    }
    assert not result.summary.complete


def test_title_row_total_row_and_header_spelling_are_ignored(tmp_path):
    clean_path = write_official_workbook(tmp_path / "Evaluator_q1_en.xlsx", (0, "B", "B"), (1, "A", "A"))
    header = [name.replace("_", " ").title() for name in COLUMNS]
    rows = [[None] * 12, header, *read_workbook(clean_path).rows(), ["Total", *[None] * 4, "1", *[None] * 6]]
    edited_path = tmp_path / "Evaluator_q1_en (1).xlsx"
    write_workbook(edited_path, pl.DataFrame(rows, orient="row"))
    assert eyechart.score(edited_path).answers.equals(eyechart.score(clean_path).answers)


def test_official_workbooks_are_clustered_across_tasks_and_languages(tmp_path):
    write_official_workbook(tmp_path / "Evaluator_q1_cn.xlsx", (0, "B", "B"), (1, "B", "B"))
    write_official_workbook(tmp_path / "Evaluator_q1_en.xlsx", (0, "A", "A"), (1, None, None))
    write_official_workbook(tmp_path / "Evaluator_q2_cn.xlsx", (0, "B", "B"), has_image_options=True)
    result = eyechart.score(tmp_path)
    assert set(result.answers["cluster"]) == {"Site_B/0.jpg", "Site_B/1.jpg"}
    assert (result.summary.metrics["language_gap"], result.summary.metrics["language_pairs"]) == (100, 1)


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("renamed.xlsx", [(0, "B", "B")], "as in Evaluator_q1_cn.xlsx"),
        ("Evaluator_q1_cn.xlsx", [(0, "B", "B"), (0, "B", "B")], "row 3: the index 0 is also in row 2"),
        ("Evaluator_q1_cn.xlsx", [(10**12, "B", "B")], "row 2: `index` must be an integer"),
    ],
)
def test_invalid_workbook_error_names_cause(tmp_path, name, rows, message):
    with pytest.raises(InputError, match=message):
        eyechart.score(write_official_workbook(tmp_path / name, *rows))


def test_results_and_metadata_in_data_directory_are_not_read_as_questions(tmp_path):
    write_official_workbook(write_heritage_data(tmp_path) / "question_results/m/Evaluator_q1_cn.xlsx", (0, "B", "B"))
    assert eyechart.run(tmp_path, model=ScriptedModel()).summary.questions == 24
