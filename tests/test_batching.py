"""Bisection of a failed batch."""

import pytest

from eyechart.batching import run_with_bisection
from eyechart.errors import ModelError


def invert_values(values):
    return [1 / value for value in values]


def test_successful_batch_is_processed_once():
    assert list(run_with_bisection(invert_values, [1, 2, 4])) == [([1, 2, 4], [1, 0.5, 0.25])]


def test_failed_batch_is_bisected_in_item_order():
    outcomes = run_with_bisection(invert_values, [1, 0, 2, 4, 8])
    assert [(batch, type(outcome)) for batch, outcome in outcomes] == [
        ([1, 0, 2, 4, 8], ZeroDivisionError),
        ([1, 0], ZeroDivisionError),
        ([1], list),
        ([0], ZeroDivisionError),
        ([2, 4, 8], list),
    ]


def test_each_iteration_makes_one_call():
    batches = []

    def fail_batch(batch):
        batches.append(batch)
        raise ValueError

    next(run_with_bisection(fail_batch, [1, 2]))
    assert batches == [[1, 2]]


def test_model_error_propagates():
    def fail_batch(batch):
        raise ModelError("the model is unavailable")

    with pytest.raises(ModelError):
        next(run_with_bisection(fail_batch, [1, 2]))
