"""Builds from class directories and from split files."""

import os
from collections import Counter
from pathlib import Path

import pytest
from building.sources import (
    BIRDS,
    get_gold_text,
    read_built_rows,
    read_files,
    read_questions,
    write_birds,
    write_class_directories,
    write_noise_image,
    write_table,
)
from helpers import StubModel, run_cli

import eyechart
from eyechart.errors import InputError


def get_question_counts(result):
    return {(task.task, task.about, task.kind): task.questions for task in result.record.tasks}


def read_choice_rows(result, **tags):
    return [row for row in read_built_rows(result, **tags) if "options" in row]


def test_class_directories_need_no_recipe(tmp_path):
    names = ["001.Sooty_Albatross", "002.Rook", "003.Wren", "004.Jay", "005.Kite"]
    result = eyechart.build(write_class_directories(tmp_path, names), out="built")
    assert get_question_counts(result) == {
        **{("granularity", "category", kind): 20 for kind in ("yesno", "choice", "short")},
        ("knowledge_bias", "category", "pair"): 40,
    }
    assert len({row["question"] for row in read_choice_rows(result)}) == 4
    classes = {row["tags"]["class"] for row in read_built_rows(result)}
    assert classes == {"Sooty Albatross", "Rook", "Wren", "Jay", "Kite"}
    assert not any("Rook" in path for path in read_files(result.folder))
    audit = eyechart.audit("built")
    assert not audit.faults
    assert not audit.warnings


def test_each_level_has_three_question_kinds_with_sibling_distractors(tmp_path):
    result = eyechart.build(write_birds(tmp_path), out="built")
    question_counts = get_question_counts(result)
    for level in ("family", "genus", "species"):
        assert [question_counts["granularity", level, kind] for kind in ("yesno", "choice", "short")] == [32] * 3
    for row in read_built_rows(result, task="granularity"):
        species = row["tags"]["class"]
        genus, family, _ = BIRDS[species]
        expected = {"species": species, "genus": genus, "family": family}[row["tags"]["level"]]
        if "options" in row:
            assert get_gold_text(row) == expected
        else:
            assert row["answer"] == expected or (row["answer"] == "yes") == (expected in row["question"])
        if "options" in row and row["tags"]["level"] == "species":
            for option, role in zip(row["options"], row["option_roles"], strict=True):
                assert role != "same_genus" or BIRDS[option][0] == genus
                assert role != "same_family" or BIRDS[option][1] == family
            sibling_count = sum(fields[0] == genus for fields in BIRDS.values()) - 1
            assert row["option_roles"].count("same_genus") == sibling_count
    (species_task,) = (task for task in result.record.tasks if (task.about, task.kind) == ("species", "choice"))
    assert species_task.fallbacks == {"same_genus -> same_family": 8 * 2 + 8, "same_genus -> other": 8 * 2}


def test_spelling_variant_is_not_a_new_value(tmp_path):
    expected = read_built_rows(eyechart.build(write_birds(tmp_path), out="clean"))
    table = tmp_path / "taxonomy.csv"
    table.write_text(table.read_text().replace("Laridae", "LARIDAE.", 1))
    assert read_built_rows(eyechart.build(tmp_path, out="variant")) == expected


def test_level_with_one_value_is_skipped(tmp_path):
    table = write_table(tmp_path / "ranks.csv", [("class", "species"), *(("Aves", name) for name in BIRDS)])
    result = eyechart.build(write_class_directories(tmp_path / "birds"), out="built", taxonomy=table)
    assert [task.skipped for task in result.record.tasks if task.about == "class"] == [{"no distractor": 32}] * 3


def test_knowledge_bias_has_a_yes_and_a_no_question_per_image(tmp_path):
    rows = read_built_rows(eyechart.build(write_birds(tmp_path), out="built"), task="knowledge_bias")
    assert len({(row["images"][0], row["answer"]) for row in rows}) == len(rows) == 64
    assert all((row["tags"]["class"] in row["question"]) == (row["answer"] == "yes") for row in rows)


def test_attributes_apply_to_classes_or_images_and_allow_several_values(tmp_path):
    source = write_birds(tmp_path / "birds")
    rows = read_choice_rows(eyechart.build(source, out="by_class"), attribute="bill shape")
    assert len(rows) == 32
    assert all(get_gold_text(row) == BIRDS[row["tags"]["class"]][2] for row in rows)

    colors = {"rook/0.png": ["black", "gray"], "rook/1.png": ["brown"], "magpie/0.png": ["white"]}
    table = [("image", "wing color"), *((name, color) for name in colors for color in colors[name])]
    result = eyechart.build(source, out="by_image", attributes=write_table(tmp_path / "wings.csv", table))
    rows = read_choice_rows(result, attribute="wing color")
    assert len(rows) == 3
    for row in rows:
        assert set(row["options"]) & set(colors[result.record.photos[row["images"][0]]]) == {get_gold_text(row)}


def test_split_files_use_the_test_split_with_or_without_image_files(tmp_path):
    source = tmp_path / "skin"
    source.mkdir()
    (source / "classes.txt").write_text("scale\npapule\nplaque\ncrust\nulcer\n")
    (source / "train.csv").write_text("t.png,0\n")
    (source / "test.csv").write_text("a.png,0 1\nb.png,2\nc.png,3\nd.png,4\n")
    rows = read_built_rows(eyechart.build(source, out="without_images"))
    assert {row["images"][0] for row in rows} == {"a.png", "b.png", "c.png", "d.png"}
    choice_row, short_row = [row for row in rows if row["images"] == ["a.png"]][1:3]
    assert sorted(short_row["answer"]) == ["papule", "scale"]
    assert not {"papule", "scale"} <= set(choice_row["options"])

    for name in "abc":
        write_noise_image(tmp_path / f"external/{name}.png")
    result = eyechart.build(source, out="with_images", images=tmp_path / "external")
    assert result.record.total == 15
    assert result.record.photos_left_out == {"missing": ["d.png"]}


@pytest.mark.parametrize("image_mode", ["copy", "link", "keep"])
def test_fgbmk_format_matches_native_and_runs(tmp_path, image_mode):
    source = write_birds(tmp_path / "birds", images_per_class=2)
    native_result = eyechart.build(source, out="native", photos=image_mode)
    result = eyechart.build(source, out="fgbmk", format="fgbmk", photos=image_mode)

    def get_content(question):
        subject = question.tags.get("attribute") or question.tags["level"]
        image_name = os.path.split(question.images[0])[1]
        roles = question.extra.get("option_roles", [])
        return question.tags["task"], subject, question.kind, image_name, question.options, question.gold, roles

    questions = read_questions(result.folder, result.images)
    assert sorted(map(get_content, questions)) == sorted(map(get_content, read_questions(native_result.folder)))
    assert {question.tags["dataset"] for question in questions} == {"birds"}
    summary = eyechart.run(result.folder, images=result.images, model=StubModel("yes"), thumbnails=False).summary
    assert summary.complete
    assert summary.groups["kind"]["yesno"].accuracy == 50


def test_per_entity_balances_an_imbalanced_source(tmp_path):
    write_class_directories(tmp_path, images_per_class=3)
    write_class_directories(tmp_path, ["rook"], images_per_class=150)
    eyechart.build(tmp_path, out="imbalanced")
    assert "guessable" in {issue.check for issue in eyechart.audit("imbalanced").faults}
    result = eyechart.build(tmp_path, out="balanced", per_entity=3)
    assert set(Counter(row["tags"]["class"] for row in read_built_rows(result)).values()) == {3 * 5}
    assert eyechart.audit("balanced").passed


def test_hard_distractors_are_the_nearest_classes_in_feature_space(tmp_path):
    from encoder_fixtures import MeanColorEncoder, write_color_image

    colors = {  # consecutive pairs are nearest neighbors
        "ruby": (220, 40, 40),
        "rose": (220, 70, 60),
        "navy": (40, 40, 220),
        "sky": (60, 70, 220),
        "lime": (40, 220, 40),
        "moss": (70, 220, 60),
    }
    for class_index, (name, color) in enumerate(colors.items()):
        for image_index in range(4):
            write_color_image(tmp_path / name / f"{image_index}.png", color, [class_index, image_index])
    encoder = MeanColorEncoder()
    result = eyechart.build(tmp_path, out="built", hard=encoder)
    assert encoder.image_count == 24
    names = list(colors)
    for row in read_built_rows(result, task="granularity"):
        neighbor = names[names.index(row["tags"]["class"]) ^ 1]
        if "options" in row:
            assert neighbor in row["options"]
            assert row["option_roles"].count("nearest") == 3
        elif row["answer"] == "no":
            assert neighbor in row["question"]
            assert row["tags"]["distractor"] == "nearest"


def test_output_is_identical_in_another_process(tmp_path):
    process = run_cli("build", write_birds(tmp_path), "--out", "subprocess", env={**os.environ, "PYTHONHASHSEED": "5"})
    assert process.returncode == 0
    assert read_files(eyechart.build(tmp_path, out="in_process").folder) == read_files(Path("subprocess"))


def test_invalid_input_raises_and_writes_nothing(tmp_path):
    source = write_birds(tmp_path / "birds", images_per_class=1)
    duplicates = write_table(tmp_path / "duplicates.csv", [("name", "genus"), ("rook", "Corvus"), ("Rook", "Pica")])
    unrelated = write_table(tmp_path / "unrelated.csv", [("name", "genus"), ("owl", "Strix")])
    recipe = tmp_path / "custom.toml"
    recipe.write_text('tasks = [{ field = "class", ask.en = "?", distractors = [{ same = "genera" }] }]')
    for settings, message in [
        ({"out": source / "built"}, "would become a class"),
        ({"taxonomy": duplicates}, "duplicates.csv, row 3: rook is also in row 2"),
        ({"taxonomy": unrelated}, "no column names"),
        ({"attributes": "missing.csv"}, "missing.csv: .* cannot be read"),
        ({"format": "heritage"}, "exactly the languages cn and en"),
        ({"format": "yaml"}, "--format must be one of"),
        ({"lang": "fr"}, "no template in fr.*--translate"),
        ({"images": source}, "class directories contain their images"),
        ({"recipe": recipe}, "names `genera`, but the images have only"),
        ({"limit": 3}, "unknown setting `limit`"),
    ]:
        with pytest.raises(InputError, match=message):
            eyechart.build(source, **{"out": "built"} | settings)
    assert not any(Path().iterdir())


def test_flowers102_build_passes_audit(test_data):
    result = eyechart.build(test_data / "flowers102", out="built", photos="link")
    audit = eyechart.audit(result.folder)
    assert (audit.questions, audit.photos_checked, audit.faults, audit.warnings) == (1530, 306, [], [])
