"""Builds from a catalogue table with a recipe."""

from pathlib import Path

import polars as pl
import pytest
from building.sources import get_gold_text, read_built_rows, read_files, read_questions, write_noise_image, write_table
from helpers import StubModel
from scripted_server import ScriptedServer, make_completion, make_error_response
from xlsxwriter import Workbook

import eyechart
from eyechart.errors import InputError, ModelError
from eyechart.files import compute_digest

COLUMNS = ("name", "maker", "room", "purpose", "photo")
OBJECTS = [
    ("Blue jug", "Delft works", "East", "Pouring water at table", "1.png"),
    ("Tall clock", "Basel guild", "East", "Telling the hours", "2.png"),
    ("Oak chest", "Bruges joiners", "West", "Storing linen and clothes", "3.png"),
    ("Pine coffer", "Bergen yard", "West", "For the storing of clothes or blankets", "4.png"),
    ("Iron key", "Toledo forge", "North", "Locking a gate", "5.png"),
    ("Toledo forge bell", "Toledo forge", "North", "Calling workers", "6.png"),
]
RECIPE = """
catalogue = { file = "objects.csv" }

[[tasks]]
field = "name"
ask.en = "What is this?"
distractors = [{ same = "room" }, { count = 2 }]
"""
FLOWERS = ("rose", "iris", "fern", "moss")
IMAGES_PER_FLOWER = 6


def write_museum(directory, recipe=RECIPE, rows=OBJECTS, columns=COLUMNS):
    for index in range(1, 9):
        write_noise_image(directory / f"photos/{index}.png")
    write_table(directory / "objects.csv", [columns, *rows])
    (directory / "recipe.toml").write_text(recipe, encoding="utf-8")
    return directory


def make_recipe(field, template="What?", extra_toml=""):
    task = f'[[tasks]]\nfield = "{field}"\nask.en = "{template}"\n'
    return f'catalogue = {{ file = "objects.csv" }}\n{extra_toml}\n{task}'


def write_flower_table(root, image_prefix):
    """Write `root/catalogue/flowers.csv`, which refers to each flower's directory as `image_prefix/NAME`."""
    (root / "catalogue").mkdir(parents=True)
    for name in FLOWERS:
        for index in range(IMAGES_PER_FLOWER):
            write_noise_image(root / "catalogue" / image_prefix / name / f"{index}.png")
    rows = [(name, f"{image_prefix}/{name}") for name in FLOWERS]
    return write_table(root / "catalogue/flowers.csv", [("name", "photo"), *rows])


def test_csv_with_recipe_follows_distractor_rules(tmp_path):
    result = eyechart.build(write_museum(tmp_path), out="built")
    rooms = {name: room for name, _, room, *_ in OBJECTS}
    for row in read_built_rows(result):
        gold = get_gold_text(row)
        assert result.record.photos[row["images"][0]] == f"photos/{list(rooms).index(gold) + 1}.png"
        assert rooms[row["options"][row["option_roles"].index("same_room")]] == rooms[gold]
    assert result.record.total == 6
    assert eyechart.audit("built").passed


def test_xlsx_json_and_irregular_csv_give_identical_questions(tmp_path):
    expected = read_built_rows(eyechart.build(write_museum(tmp_path) / "recipe.toml", out="clean"))
    with Workbook(tmp_path / "book.xlsx") as workbook:
        workbook.add_worksheet("Cover").write("A1", "Our collection")
        pl.DataFrame(OBJECTS, COLUMNS, orient="row").write_excel(workbook)
    pl.DataFrame(OBJECTS, COLUMNS, orient="row").write_json(tmp_path / "list.json")
    uppercase_rows = [(*row[:4], row[4].upper()) for row in OBJECTS[::-1]]
    uppercase_rows[0] = (*uppercase_rows[0][:2], "NORTH.", *uppercase_rows[0][3:])
    irregular_rows = [["\ufeffStock"], [], map(str.title, COLUMNS), *uppercase_rows, []]
    irregular_csv = write_table(tmp_path / "irregular.csv", irregular_rows, delimiter=";")
    for table in (tmp_path / "book.xlsx", tmp_path / "list.json", irregular_csv):
        assert read_built_rows(eyechart.build(table, out=table.stem)) == expected


@pytest.mark.parametrize("column", ["Name", "label"])
def test_name_table_needs_no_recipe_and_allows_a_row_per_image(tmp_path, column):
    rows = [*((row[0], row[4]) for row in OBJECTS), ("Blue jug", "7.png; 8"), ("Lost cup", ".")]
    (write_museum(tmp_path, rows=rows, columns=(column, "Image")) / "recipe.toml").unlink()
    (tmp_path / "photos/8.png").rename(tmp_path / "photos/8.jfif")
    result = eyechart.build(tmp_path / "objects.csv", out="built")
    assert [get_gold_text(row) for row in read_built_rows(result, task="name")].count("Blue jug") == 3
    image_questions = [question for question in read_questions(result.folder) if question.option_style == "images"]
    assert len(image_questions) == 8
    assert {len(set(question.images)) for question in image_questions} == {4}


def test_per_entity_sample_of_outside_images_is_independent_of_location(tmp_path):
    outputs = []
    for location in ("first", "second/nested"):
        table = write_flower_table(tmp_path / location, "../flowers")
        files = read_files(eyechart.build(table, out=tmp_path / location / "built", per_entity=2).folder)
        del files["build.json"]  # records the absolute paths of outside images
        outputs.append(files)
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("image_prefix", ["flowers", "{root}/flowers", "{root}/catalogue/../flowers"])
def test_per_entity_samples_inside_and_absolute_images_by_source_name(tmp_path, image_prefix):
    table = write_flower_table(tmp_path, image_prefix.format(root=tmp_path))
    result = eyechart.build(table, out="built", per_entity=1, seed=3)
    name_prefix = "flowers" if image_prefix == "flowers" else f"{tmp_path}/flowers"
    expected = set()
    for flower in FLOWERS:
        names = [f"{name_prefix}/{flower}/{index}.png" for index in range(IMAGES_PER_FLOWER)]
        expected.add(min(names, key=lambda name: compute_digest([3, name])))
    assert set(result.record.photos.values()) == expected


def test_options_that_conflict_in_any_language_are_not_offered_together(tmp_path):
    names = {"river": "fleuve", "stream": "Fleuve", "hill": "colline", "wood": "bois", "bog": ""}
    rows = [(index, english, french, f"{index}.png") for index, (english, french) in enumerate(names.items(), start=1)]
    recipe = make_recipe("name") + 'ask.fr = "Quoi ?"'
    result = eyechart.build(write_museum(tmp_path, recipe, rows, ("id", "name_en", "name (fr)", "photo")), out="built")
    for english, french in zip(read_built_rows(result, lang="en"), read_built_rows(result, lang="fr"), strict=True):
        assert [names[option] for option in english["options"]] == french["options"]
        assert len(english["options"]) == 3
        assert not {"river", "stream"} <= set(english["options"])
    assert result.record.tasks[0].skipped == {"a field is empty": 1}
    assert result.record.tasks[0].fallbacks == {"other -> none": 4}


@pytest.mark.parametrize(("extra_toml", "expected_count"), [("", 1), ("fields.purpose.prose = false", 2)])
def test_paraphrases_are_separated_only_in_free_text_fields(tmp_path, extra_toml, expected_count):
    recipe = make_recipe("purpose", extra_toml=extra_toml) + "distractors = [{ count = 5 }]"
    rows = read_built_rows(eyechart.build(write_museum(tmp_path, recipe), out="built"))
    assert {sum("clothes" in option for option in row["options"]) for row in rows} == {expected_count}


def test_boilerplate_is_not_a_paraphrase_but_listed_synonyms_are(tmp_path):
    rows = [(*row[:3], f"A fine old piece from the {row[0]} bequest", row[4]) for row in OBJECTS]
    synonyms = f'synonyms = [["{rows[2][3]}", "{rows[3][3]}"]]'
    recipe = make_recipe("purpose", extra_toml=synonyms) + "distractors = [{ count = 5 }]"
    result = eyechart.build(write_museum(tmp_path, recipe, rows), out="built")
    assert {len(row["options"]) for row in read_built_rows(result)} == {5}


def test_image_is_skipped_if_a_placeholder_reveals_the_answer(tmp_path):
    result = eyechart.build(write_museum(tmp_path, make_recipe("maker", "Who made this {name}?")), out="built")
    assert result.record.tasks[0].skipped == {"the wording gives it away": 1}
    assert "Who made this Iron key?" in [row["question"] for row in read_built_rows(result)]


@pytest.mark.parametrize(
    ("recipe", "rows", "message"),
    [
        (make_recipe("color"), OBJECTS, "objects.csv: the table has no column `color`, only name, maker"),
        (make_recipe("name", "Is it {Name}?"), OBJECTS, "task 1: .* would reveal the answer"),
        (make_recipe("name") + 'kind = "yesno"', OBJECTS, "must contain {value}"),
        (make_recipe("name") + "distractors = [{ form = 'x' }]", OBJECTS, "unknown field `form`"),
        (make_recipe("name") + "distractors = [{ from = 'x' }]", OBJECTS, r"`x` is not in \[others\]"),
        (make_recipe("name", extra_toml="fields.name.match = '('"), OBJECTS, "not a regular expression"),
        ("[[tasks]", OBJECTS, "recipe.toml: the file is not valid TOML"),
        (RECIPE, [*OBJECTS, ("Blue jug", "", "West", "", "7.png")], "row 8: .* as in row 2, but `room` differs"),
        (RECIPE, [*OBJECTS, ("", "", "West", "", "7.png")], "row 8: `name` is empty"),
        (RECIPE, [(*row[:4], "missing.png") for row in OBJECTS], "no image was found.*missing.png.*--images"),
        (RECIPE, OBJECTS[:1], "no question was generated: no distractor"),
        (RECIPE, [], "the table has no rows"),
    ],
)
def test_invalid_input_raises_and_writes_nothing(tmp_path, recipe, rows, message):
    with pytest.raises(InputError, match=message):
        eyechart.build(write_museum(tmp_path, recipe, rows), out="built")
    assert not Path("built").exists()


def test_overwrite_is_required_and_replaces_only_the_previous_build(tmp_path):
    output_directory = eyechart.build(write_museum(tmp_path), out="built").folder
    (output_directory / "notes.txt").write_text("unrelated")
    previous_files = read_files(output_directory)
    with pytest.raises(InputError, match=r"contains a benchmark.*--overwrite"):
        eyechart.build(tmp_path, out=output_directory, seed=1)
    with pytest.raises(InputError, match="no template in fr"):
        eyechart.build(tmp_path, out=output_directory, lang="fr", overwrite=True)
    rows = enumerate((output_directory / "images").iterdir())
    table = write_table(tmp_path / "built_images.csv", [("name", "photo"), *rows])
    with pytest.raises(InputError, match="would remove this source image"):
        eyechart.build(table, out=output_directory, recipe="names", overwrite=True)
    assert read_files(output_directory) == previous_files
    eyechart.build(tmp_path, out=output_directory, seed=1, overwrite=True)
    changed_names = {name for name, content in read_files(output_directory).items() if content != previous_files[name]}
    assert changed_names == {"build.json", "questions.jsonl"}

    (output_directory / "build.json").unlink()
    previous_files = read_files(output_directory)
    with pytest.raises(InputError, match=r"images: the path exists with other content"):
        eyechart.build(tmp_path, out=output_directory, overwrite=True)
    assert read_files(output_directory) == previous_files


def reverse_words(prompt):
    """A fake translation of the prompt's last line that preserves placeholders."""
    return " ".join(word if "{" in word else word[::-1] for word in prompt.rpartition("\n")[2].split())


def test_translation_fills_and_tags_only_missing_texts(tmp_path):
    rows = [(row[0], "" if row[0] == "Blue jug" else f"objet {row[4][0]}", row[4]) for row in OBJECTS]
    write_museum(tmp_path, make_recipe("name") + 'ask.fr = "Quoi ?"', rows, ("name", "name_fr", "photo"))
    with ScriptedServer(lambda call: reverse_words(call.text)) as server:
        for output_directory in ("first", "second"):
            result = eyechart.build(tmp_path, out=output_directory, translate="openai:m", base_url=server.url)
    assert len(server.calls) == 1
    assert "from English into French" in server.calls[0].text
    assert result.record.machine_translations == {"fr": {"Blue jug": "eulB guj"}}
    assert len(read_built_rows(result)) == 12
    assert read_built_rows(result, translated="by machine")
    for row in read_built_rows(result):
        assert ("translated" in row["tags"]) == ("eulB guj" in row["options"])


@pytest.mark.parametrize(
    ("format", "languages"), [("native", ["en", "cn"]), ("heritage", ["en", "cn"]), ("fgbmk", ["cn"])]
)
def test_fully_translated_language_is_tagged_in_every_format(tmp_path, format, languages):
    model = StubModel(lambda request: reverse_words(request.text))
    result = eyechart.build(write_museum(tmp_path), out="built", lang=languages, translate=model, format=format)
    questions = read_questions(result.folder, result.images)
    assert len(questions) == 6 * len(languages)
    assert all(("tahW si" in question.text) == ("translated" in question.tags) for question in questions)
    assert sum("translated" in question.tags for question in questions) == 6


def test_truncated_translation_is_ignored_and_model_error_writes_nothing(tmp_path):
    def make_response(call):
        return make_completion("cru", "length") if "jug" in call.text else reverse_words(call.text)

    write_museum(tmp_path)
    with ScriptedServer(make_response) as server:
        result = eyechart.build(tmp_path, out="built", lang="fr", translate="openai:m", base_url=server.url)
    assert result.record.total == 5
    assert result.record.tasks[0].skipped == {"a field is empty": 1}
    with ScriptedServer(lambda call: make_error_response(401)) as server, pytest.raises(ModelError):
        eyechart.build(tmp_path, out="failed", lang="de", translate="openai:m", base_url=server.url)
    assert not Path("failed").exists()
