"""Invariants of extraction, on generated replies and on the questions of the real FG-BMK files."""

import json
import os
import re
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eyechart.scoring.extraction import Vocabulary, extract_choice, extract_short_answer, extract_yes_no, normalize_name

OPTIONS = ["pear", "plum", "mango", "lime"]
FRAGMENTS = [
    *OPTIONS,
    *"ABCIa \n.,:()*\"'-1二是不İ٣\ud800",
    "Answer",
    "not ",
    " or ",
    "<think>",
    "\\boxed{",
    "}",
    "yes",
    "图",
]
REPLY_STRATEGY = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=25).map("".join)
deterministic = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@pytest.mark.parametrize(
    "spellings",
    [
        ("Brewer's Blackbird", "brewer_blackbird", "the Brewer’s blackbirds", "Brewer&#39;s Blackbird"),
        ("707-320", "707 - 320", "７０７－３２０"),
        ("F/A-18", "FA-18", "fa18"),
        ("1200", "1,200", "1200.0", "one thousand two hundred", "一千二百"),
        ("crème brûlée", "Creme Brulee"),
        ("peach", "peaches"),
        ("lotus", "lotuses"),
        ("puppy", "puppies"),
    ],
)
def test_normalize_name_gives_spelling_variants_one_key(spellings):
    assert len({normalize_name(spelling) for spelling in spellings}) == 1


def test_normalize_name_gives_distinct_names_distinct_keys():
    spellings = ["C", "C++", "C#", "1.5", "15", "1-5", "-8", "8", "A-10", "10", "A", "glass", "glasses", "+", "-", "?"]
    assert len({normalize_name(spelling) for spelling in spellings}) == len(spellings)


@pytest.mark.parametrize(
    ("reply", "golds", "expected"),
    [
        ("It's a Brewer's Blackbird.", ["rusty blackbird"], ("Brewer's Blackbird", False)),
        ("It's a Brewer's Blackbird.", [], ("Brewer's Blackbird", False)),
        ("This is a **snow goose**, I think.", [], ("snow goose", False)),
        ("Otter. Final answer: beaver", ["otter"], ("beaver", False)),
        ("A sofa, or couch.", ["couch", "sofa"], (None, False)),
        ("Rusty blackbird or Brewer's blackbird", ["rusty blackbird"], (None, False)),
        ("Sorry, I can't help with that.", ["otter"], (None, False)),
        (" ", [""], (None, False)),
    ],
)
def test_short_answer_returns_prediction_and_correctness(reply, golds, expected):
    assert (
        extract_short_answer(reply, golds, vocabulary=Vocabulary(["brewer blackbird", "rusty blackbird"])) == expected
    )


@deterministic
@given(
    REPLY_STRATEGY,
    st.lists(REPLY_STRATEGY, max_size=5) | st.just(["", ""]),
    REPLY_STRATEGY,
    st.booleans(),
    st.booleans(),
)
def test_arbitrary_text_gives_valid_answer_or_none(reply, options, prompt, is_lettered, is_truncated):
    letter = extract_choice(reply, options, is_lettered=is_lettered, prompt=prompt, is_truncated=is_truncated)
    assert letter in [None, *"ABCDE"[: len(options)]]
    assert extract_yes_no(reply, prompt=prompt, is_truncated=is_truncated) in (None, "yes", "no")
    prediction, _ = extract_short_answer(reply, options, prompt=prompt, is_truncated=is_truncated)
    assert prediction is None or prediction in reply or prediction in ("yes", "no")


@deterministic
@given(REPLY_STRATEGY, st.sampled_from("ABCD"))
def test_reasoning_block_does_not_affect_answer(reasoning, letter):
    assert extract_choice(f"<think>{reasoning}</think>{letter}", OPTIONS) == letter
    assert extract_choice(f"<think>{reasoning} Answer: {letter}", OPTIONS) is None


def test_real_questions_extract_golds_and_distractors_but_not_echoes():
    data_directory = os.environ.get("EYECHART_TEST_DATA")
    if not data_directory:
        pytest.skip("EYECHART_TEST_DATA is not set to the directory that contains flowers102")
    paths = Path(data_directory, "flowers102").rglob("*.jsonl")
    rows = [json.loads(line) for path in paths for line in path.read_text(encoding="utf-8").splitlines()]
    assert rows
    vocabulary = Vocabulary({row["class"] for row in rows} - {"yes", "no"})
    for row in rows:
        prompt, gold = row["text"], row["class"]
        options = re.findall(r'"([^"]+)"', prompt)
        echoes = [prompt, *(prompt[:end].upper() for end in range(20, len(prompt), 23))]
        if options:
            extract = partial(extract_choice, options=options, is_lettered=False, prompt=prompt, vocabulary=vocabulary)
            assert [extract(f"It is a {option.title()}.") for option in options] == list("ABCD")
            assert not any(extract(echo, is_truncated=True) for echo in echoes)
        elif gold in ("yes", "no"):
            assert extract_yes_no(f"{prompt} {gold}", prompt=prompt) == gold
            assert not any(extract_yes_no(echo, prompt=prompt, is_truncated=True) for echo in echoes)
        else:
            extract = partial(extract_short_answer, golds=[gold], prompt=prompt, vocabulary=vocabulary)
            assert extract(f"It is a {gold.title()}.") == (gold.title(), True)
            assert not any(extract(echo, is_truncated=True)[0] for echo in echoes)
