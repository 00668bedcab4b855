"""Property tests of `build` on random catalogues, including single-entity and imbalanced ones."""

import json
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest
from building.sources import get_gold_text, read_built_rows, read_files, read_questions
from hypothesis import example, given, settings
from hypothesis import strategies as st

import eyechart
from eyechart.errors import InputError
from eyechart.types import LETTERS

# The texts within a group are equivalent. No two groups are.
SYNONYM_GROUPS = {
    "en": [
        ("salt trade", "Salt-Trade", "the trade of salt", "salt  trades"),
        ("duke's hall", "Duke&#39;s Hall", "duke’s hall"),
        ("Ming", "MING.", "Ｍｉｎｇ"),
        ("Qing",),
        ("737-300",),
        ("737-400",),
        ("café", "cafe\u0301", "Cafe"),
        ("grey harbour wall", "gray harbor wall"),
        ('the "iron" {gate}', "iron gate"),
        ("shown",),  # occurs in the question
    ],
    "cn": [
        ("盐商", "盐商。"),
        ("大厅", "大 厅"),
        ("明朝",),
        ("清朝",),
        ("守卫的渡口", "守卫渡口"),
        ("茶",),
        ("灯塔",),
        ("桥",),
    ],
}
GROUP_IDS = {
    language: {text: index for index, texts in enumerate(groups) for text in texts}
    for language, groups in SYNONYM_GROUPS.items()
}
CLEANED_TEXTS = {"salt  trades": "salt trades", "Duke&#39;s Hall": "Duke's Hall", "cafe\u0301": "café"}
GROUP_IDS["en"] |= {cleaned_text: GROUP_IDS["en"][text] for text, cleaned_text in CLEANED_TEXTS.items()}
DISTRACTOR_RULES = 'distractors = [{ same = "area" }, {}, { from = "foreign" }]'
RECIPE = f"""
catalogue = {{ file = "main.json", photos = "{{key}}" }}
others.foreign = {{ file = "foreign.json", photos = "{{key}}" }}
[[tasks]]
name = "choice"
field = "name"
ask = {{ en = ["What is shown?", "Which is shown here?"], cn = "这是什么？" }}
{DISTRACTOR_RULES}
[[tasks]]
name = "images"
kind = "image_choice"
field = "name"
ask = {{ en = "<{{value}}>", cn = "<{{value}}>" }}
{DISTRACTOR_RULES}
[[tasks]]
name = "yesno"
kind = "yesno"
field = "name"
ask = {{ en = "<{{value}}>", cn = "<{{value}}>" }}
"""


class EntitySpec(NamedTuple):
    name: dict[str, str]
    area: str
    image_count: int


NAMES = st.fixed_dictionaries({language: st.sampled_from(list(texts)) for language, texts in GROUP_IDS.items()})
ENTITIES = st.builds(EntitySpec, NAMES, st.sampled_from(["", "north", "south"]), st.sampled_from([0, 1, 1, 2, 3, 30]))
CATALOGUES = st.tuples(st.lists(ENTITIES, min_size=1, max_size=9), st.lists(ENTITIES, min_size=1, max_size=2))


def write_catalogue(directory, catalogue, reverse=False):
    """Write the main and the foreign table with their images, and return the entities by key."""
    entities_by_key = {}
    for table_name, entities in zip(("main", "foreign"), catalogue, strict=True):
        items = [(f"{table_name}{index}", entity) for index, entity in enumerate(entities)]
        entities_by_key.update(items)
        if reverse:
            items.reverse()
        records = {key: {"name": entity.name, "area": entity.area} for key, entity in items}
        (directory / f"{table_name}.json").write_text(json.dumps(records))
    for key, entity in entities_by_key.items():
        (directory / key).mkdir(exist_ok=True)
        for index in range(entity.image_count):
            (directory / key / f"{index}.jpg").write_text(f"{key} {index}")  # `build` does not decode images
    (directory / "recipe.toml").write_text(RECIPE, encoding="utf-8")
    return entities_by_key


def get_group_id(entity, language):
    return GROUP_IDS[language][entity.name[language]]


def has_distinct_pair(left_entities, right_entities):
    """Whether the names of some pair differ in every language."""
    return any(
        all(get_group_id(left, language) != get_group_id(right, language) for language in GROUP_IDS)
        for left, right in product(left_entities, right_entities)
    )


def make_entity(english, chinese, image_count):
    return EntitySpec({"en": english, "cn": chinese}, "", image_count)


@settings(max_examples=60)
@given(CATALOGUES, st.integers(0, 2**32))
@example(([make_entity("Ming", "明朝", 1)], [make_entity("MING.", "茶", 1)]), 0)
@example(([make_entity("Ming", "明朝", 30), make_entity("Qing", "清朝", 1)], [make_entity("café", "茶", 0)]), 0)
@pytest.mark.slow
def test_build_invariants_hold_for_random_catalogues(catalogue, seed):
    main_entities, foreign_entities = catalogue
    entities_with_images = [entity for entity in main_entities if entity.image_count]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        entities_by_key = write_catalogue(directory, catalogue)
        if not has_distinct_pair(entities_with_images, main_entities + foreign_entities):
            with pytest.raises(InputError, match=r"no image was found|no question was generated"):
                eyechart.build(directory, out=directory / "built", seed=seed)
            return
        try:
            result = eyechart.build(directory, out=directory / "built", seed=seed)
        except InputError as error:  # only the first task can use a foreign text
            assert error.code == "no_questions"
            assert "no question was generated" in str(error)
            assert not has_distinct_pair(entities_with_images, main_entities)
            return
        for task in result.record.tasks:
            assert task.questions + sum(task.skipped.values()) == sum(entity.image_count for entity in main_entities)
            for language in GROUP_IDS:
                rows = read_built_rows(result, task=task.task, lang=language)
                assert len(rows) == task.questions
                if task.kind == "yesno":
                    check_yes_no_rows(rows, language, entities_by_key)
                else:
                    for row in rows:
                        check_choice_row(row, language, entities_by_key, result.record.photos)
                    check_choice_counts(rows, task.fallbacks)
        rows = read_built_rows(result)
        assert not any("main" in image or "foreign" in image for row in rows for image in row["images"])
        golds = {question.id: question.gold for question in read_questions(result.folder / "questions.jsonl")}
        assert golds == {row["id"]: row["answer"] for row in rows}

        write_catalogue(directory, catalogue, reverse=True)
        reversed_result = eyechart.build(directory, out=directory / "reversed", seed=seed)
        assert read_files(reversed_result.folder) == read_files(result.folder)


def check_yes_no_rows(rows, language, entities_by_key):
    assert abs(2 * sum(row["answer"] == "yes" for row in rows) - len(rows)) <= 1
    for row in rows:
        entity = entities_by_key[row["tags"]["entity"]]
        is_true = GROUP_IDS[language][row["question"][1:-1]] == get_group_id(entity, language)
        assert is_true == (row["answer"] == "yes")


def check_choice_row(row, language, entities_by_key, source_names):
    entity = entities_by_key[row["tags"]["entity"]]
    has_image_options = row["tags"]["task"] == "images"
    image_keys = [source_names[image].split("/")[0] for image in row["images"]]
    texts = [entities_by_key[key].name[language] for key in image_keys] if has_image_options else row["options"]
    group_ids = [GROUP_IDS[language][text] for text in texts]
    assert len(texts) >= 2
    assert len(set(group_ids)) == len(group_ids)
    gold_index = LETTERS.index(row["answer"])
    assert group_ids[gold_index] == get_group_id(entity, language)
    assert row["option_roles"][gold_index] == "gold"
    assert image_keys[gold_index if has_image_options else 0] == row["tags"]["entity"]
    assert get_gold_text(row) not in row["question"]
    for group_id, role in zip(group_ids, row["option_roles"], strict=True):
        table_name = "foreign" if role == "foreign" else "main"
        candidates = [
            candidate
            for key, candidate in entities_by_key.items()
            if key.startswith(table_name) and get_group_id(candidate, language) == group_id
        ]
        assert candidates
        if role == "same_area":
            assert entity.area
            assert entity.area in {candidate.area for candidate in candidates}


def check_choice_counts(rows, fallbacks):
    area_fallback_count = sum(count for key, count in fallbacks.items() if key.startswith("same_area"))
    assert area_fallback_count == sum("same_area" not in row["option_roles"] for row in rows)
    missing_option_count = sum(count for key, count in fallbacks.items() if key.endswith("none"))
    assert missing_option_count == sum(4 - len(row["options"]) for row in rows)
    for option_count in {len(row["options"]) for row in rows}:
        gold_counts = Counter(row["answer"] for row in rows if len(row["options"]) == option_count)
        assert max(gold_counts.values()) - min(gold_counts[letter] for letter in LETTERS[:option_count]) <= 1


@settings(max_examples=50)
@given(st.lists(st.text(min_size=1, max_size=12), min_size=2, max_size=6), st.sampled_from(["native", "fgbmk"]))
@example(["A", "B", "C"], "native")
@example(["<image 1>", "<image>", "rose"], "native")
@example(["A. rose", "B. iris"], "native")
@example(['12" disc', "a, b", "x?"], "fgbmk")
def test_arbitrary_names_round_trip_with_the_correct_gold(names, format):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        records = {f"k{index}": {"name": name} for index, name in enumerate(names)}
        (directory / "items.json").write_text(json.dumps(records))
        for index in range(len(names)):
            (directory / f"k{index}.jpg").write_text(str(index))
        try:
            result = eyechart.build(directory / "items.json", out=directory / "built", format=format)
        except InputError as error:
            assert "no question was generated" in str(error) or "items.json, row" in str(error)
            return
        questions = read_questions(result.folder, result.images)
        assert len(questions) == result.record.total
        for question in questions:
            assert question.kind == "choice"
            assert question.extra["option_roles"][LETTERS.index(question.gold)] == "gold"
            has_image_options = question.option_style == "images"
            assert len(set(question.images if has_image_options else question.options)) == len(question.options)
            assert len(question.images) == (len(question.options) if has_image_options else 1)
