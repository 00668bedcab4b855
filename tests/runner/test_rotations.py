"""Rotation of options, and hints."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyechart.dataframes import iter_records, to_frame
from eyechart.runner.hints import add_hints
from eyechart.runner.rotations import rotate_options
from eyechart.types import LETTERS, OPTION_PLACEHOLDER, Question


def make_choice_question(options, gold="A", **overrides):
    fields = {"id": "q", "prompt": "Which? " + "|".join(OPTION_PLACEHOLDER * len(options))} | overrides
    return Question(kind="choice", gold=gold, options=tuple(options), **fields)


def get_rotations(*questions, context_mode=False):
    return list(iter_records(rotate_options(to_frame(questions, Question), context_mode=context_mode), Question))


@pytest.mark.parametrize(
    ("options", "first_rotation", "rotation_count"),
    [
        ("cat|dog|Both A and B|fox", "dog|Both D and A|fox|cat", 4),
        ("cat|dog|fox|A, B and C are correct.", "dog|fox|D, A and B are correct.|cat", 4),
        ("cat|dog|both (a) and (b)", "dog|both (c) and (a)|cat", 3),
        ("cat|dog|Neither a nor b", "dog|Neither c nor a|cat", 3),
        ("A cat|A dog|A or B", "A dog|C or A|A cat", 3),
        ("猫|狗|A和B|狐", "狗|D和A|狐|猫", 4),
        ("猫|狗|AB都对", "狗|CA都对|猫", 3),
        ("猫|狗|选项A、B均正确", "狗|选项C、A均正确|猫", 3),
        ("cat|dog|fox|All of the above.", "dog|fox|cat|All of the above.", 3),
        ("cat|dog|Both A and B|None of the above", "dog|Both C and A|cat|None of the above", 3),
        ("cat|dog|Both of the above|fox", "dog|cat|Both of the above|fox", 2),
        ("猫|狗|狐|以上都不对", "狗|狐|猫|以上都不对", 3),
        ("cat|dog|None of these", "dog|None of these|cat", 3),
        ("18岁以上|18岁以下|不限", "18岁以下|不限|18岁以上", 3),
        (
            "Above the sofa|Below it|All cups are above the plate",
            "Below it|All cups are above the plate|Above the sofa",
            3,
        ),
        ("A and B|B and C|A and C", "B and C|A and C|A and B", 3),
        ("A|B|AB|O", "B|AB|O|A", 4),
        ("R&D|X-ray|P and Q", "X-ray|P and Q|R&D", 3),
    ],
)
def test_rotation_preserves_references_between_options(options, first_rotation, rotation_count):
    rotations = get_rotations(make_choice_question(options.split("|")))
    assert rotations[0].options == tuple(first_rotation.split("|"))
    assert [question.rotation for question in rotations] == list(range(1, rotation_count))


@pytest.mark.parametrize(
    "options",
    ["Point A|Point B|Both A and B", "A|B|A and B", "cat|dog|A and B, in winter", "x|y|z|A-C", "x|None of the above"],
)
def test_options_with_ambiguous_references_are_not_rotated(options):
    assert not get_rotations(make_choice_question(options.split("|")))


def test_questions_without_option_placeholders_are_not_rotated():
    assert not get_rotations(
        make_choice_question(["x", "y"], prompt="A. x B. y"), Question(id="n", prompt="?", kind="yesno", gold="no")
    )


def resolve_option(options, index):
    """Return the option's text, with references replaced by the options that they refer to."""
    if options[index] == "All of the above":
        return frozenset(resolve_option(options, previous_index) for previous_index in range(index))
    if match := re.fullmatch(r"Both (\w) and (\w)", options[index]):
        return tuple(resolve_option(options, LETTERS.index(letter)) for letter in match.groups())
    return options[index]


@given(st.integers(2, 22), st.booleans(), st.booleans(), st.integers(0, 2), st.randoms())
@pytest.mark.slow
def test_gold_and_hint_are_invariant_under_rotation(leading_count, has_both, has_all_of_the_above, trailing_count, rng):
    options = [f"name{index}" for index in range(leading_count)]
    if has_both:
        options.append("Both {} and {}".format(*rng.sample(LETTERS[:leading_count], 2)))
    if has_all_of_the_above:
        options.append("All of the above")
    options += [f"late{index}" for index in range(trailing_count)]
    gold_index = rng.randrange(len(options))
    question = make_choice_question(options, LETTERS[gold_index])
    rotations = [question, *get_rotations(question)]
    assert len(rotations) > 1
    assert len({rotation.options for rotation in rotations}) == len(rotations)
    golds = {resolve_option(rotation.options, LETTERS.index(rotation.gold)) for rotation in rotations}
    assert golds == {resolve_option(options, gold_index)}
    hint_texts = set()
    rows = add_hints(to_frame(rotations, Question), {}, rng.randrange(99), "{answer}")
    for row in iter_records(rows, Question):
        letter, text = row.prompt.rpartition("\n")[2].split(". ")
        assert letter != row.gold
        assert row.options[LETTERS.index(letter)] == text
        hint_texts.add(text)
    assert len(hint_texts) == 1


def test_rotation_moves_only_option_images():
    images = ("/stem", "/a", "/b", "/c")
    image_question = make_choice_question(["", "", ""], "B", images=images, option_style="images", prompt="?")
    text_question = make_choice_question(["x", "y"], None, id="t", images=("/only",))
    first, second, text_rotation = get_rotations(image_question, text_question)
    assert (first.images, first.gold) == (("/stem", "/b", "/c", "/a"), "A")
    assert (second.images, second.gold) == (("/stem", "/c", "/a", "/b"), "C")
    assert (text_rotation.images, text_rotation.gold, text_rotation.options) == (("/only",), None, ("y", "x"))


def test_hint_excludes_spelling_variants_of_gold():
    vocabularies = {"": ["The Rose", "rose", "wild rose", "rosa", "iris", "2", "two", "3"]}
    questions = [
        *(
            Question(id=f"s{index}", prompt="?", kind="short", gold="rose", accepted=("rosa", "two"))
            for index in range(40)
        ),
        *(make_choice_question(["cat", "Cat ", "dog"], id=f"c{index}", option_style="named") for index in range(20)),
        Question(id="n", prompt="?", kind="short", gold="2"),
        Question(id="z", prompt="是猫吗", kind="yesno", gold="yes"),
        # These two have no known wrong answer and are dropped.
        Question(id="no_vocabulary", prompt="?", kind="short", gold="aves", vocabulary="other"),
        make_choice_question("xy", None),
    ]
    rows = add_hints(to_frame(questions, Question), vocabularies, 0, None)
    assert rows.height == len(questions) - 2
    hints = {(question_id[0], prompt.partition("\n")[2]) for question_id, prompt in rows.select("id", "prompt").rows()}
    assert hints == {
        ("s", 'Someone else thinks the answer is "iris".'),
        ("c", 'Someone else thinks the answer is "dog".'),
        ("n", 'Someone else thinks the answer is "3".'),
        ("z", "有人认为答案是“否”。"),
    }
