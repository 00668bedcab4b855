"""A custom model's Reply is converted or refused before it is stored."""

import math
import sqlite3
from contextlib import closing

import msgspec
import numpy as np
import pytest
from helpers import StubModel, write_color_benchmark

import eyechart
from eyechart import Reply
from eyechart.files import get_cache_directory


@pytest.fixture
def benchmark(tmp_path):
    return write_color_benchmark(tmp_path)


@pytest.mark.parametrize(
    ("reply", "method"),
    [
        (np.str_("yes"), "generate"),
        (
            Reply(np.str_("Yes. It is \ud800 red."), finish_reason=None, input_tokens=np.int64(7), output_tokens=None),
            "generate",
        ),
        (Reply(None, probabilities=np.array([0.75, 0.25], np.float32)), "likelihood"),
        (Reply(probabilities=[np.float64(0.6), 0.2]), "likelihood"),
    ],
)
def test_convertible_reply_is_stored_and_read_back(benchmark, reply, method):
    first, second = (eyechart.run(benchmark, model=StubModel(reply), method=method) for _ in range(2))
    assert first.summary.correct == 6
    assert second.summary.reused_replies == 18
    assert second.answers.equals(first.answers)
    if method == "likelihood":
        assert first.answers["probabilities"][0].to_list() == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply(probabilities=(-0.1, -2.3)), "not logarithms or logits"),
        (Reply(probabilities=(4.0, 2.0)), "not logarithms or logits"),
        (Reply(probabilities=(math.nan, 0.5)), "not logarithms or logits"),
        (Reply(3, probabilities=(0.5, 0.5)), "Expected `str`, got `int` - at `text`"),
        (Reply(probabilities=(0.5, 0.5), input_tokens=-1), "a token count must be"),
    ],
)
def test_invalid_reply_is_refused_at_once(benchmark, reply, message):
    with pytest.raises(eyechart.ModelError, match=message):
        eyechart.run(benchmark, model=StubModel(reply), method="likelihood")


def test_reply_without_text_is_an_error_row(benchmark):
    assert eyechart.run(benchmark, model=StubModel(Reply(None))).summary.errors == 18


@pytest.mark.parametrize("blob", [msgspec.msgpack.encode({"text": None}), b"\xc1", "text", None])
def test_invalid_stored_row_is_requested_again(benchmark, blob):
    eyechart.run(benchmark, model=StubModel("yes"))
    with closing(sqlite3.connect(get_cache_directory() / "replies.sqlite")) as connection, connection:
        connection.execute("UPDATE replies SET reply = ? WHERE key = (SELECT min(key) FROM replies)", [blob])
    summary = eyechart.run(benchmark, model=StubModel("yes")).summary
    assert (summary.complete, summary.new_replies, summary.reused_replies) == (True, 1, 17)
