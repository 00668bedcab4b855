"""The metrics in which runs are compared, each with units that pair by `key`."""

from typing import NamedTuple

import polars as pl

from eyechart.benchmarks.base import get_run_metrics
from eyechart.comparison.pairing import KeyedRun
from eyechart.scoring.metrics.accuracy import get_score_values
from eyechart.scoring.metrics.base import ACCURACY, CHAIN_ACCURACY, Metric, compute_units
from eyechart.scoring.metrics.variations import drop_repeated_rotations, iter_variations


class KeyedUnits(NamedTuple):
    metric: Metric
    units: pl.DataFrame  # also has `key`, and the `row` of the unit's first answer


def compute_keyed_units(keyed_run: KeyedRun) -> dict[str, KeyedUnits]:
    """Return the run's metrics by name, the primary one first, and then its accuracy under each variation."""
    answers, keys = keyed_run.run.answers, keyed_run.rows.select("row", "key")
    originals = answers if answers.height == keys.height else answers[keys["row"]]
    metrics = [*get_run_metrics(keyed_run.run.benchmarks, originals), ACCURACY]
    if originals["chain"].is_not_null().any() and metrics[0].unit_column != "chain":
        metrics.append(CHAIN_ACCURACY)
    originals = originals.with_columns(keyed_run.rows["cluster"])
    metrics_by_name = {metric.name: metric for metric in metrics}
    results = {name: KeyedUnits(metric, _add_keys(metric, originals, keys)) for name, metric in metrics_by_name.items()}
    if originals.height < answers.height:
        questions = results[ACCURACY.name].units.drop("value")
        for name, rows in iter_variations(drop_repeated_rotations(answers), ["score"]):
            values = rows.select("id", value=get_score_values(rows))
            results[name] = KeyedUnits(ACCURACY, questions.join(values, on="id", maintain_order="left"))
    return results


def _add_keys(metric: Metric, answers: pl.DataFrame, keys: pl.DataFrame) -> pl.DataFrame:
    """A unit of several questions pairs only if all of them do."""
    units = compute_units(metric, answers)
    keys = keys.with_columns(id=answers[metric.unit_column])
    if units["id"].equals(keys["id"]):
        return units.with_columns(keys["row"], keys["key"])
    keys = keys.group_by("id").agg(pl.col("row").first(), pl.col("key").bitwise_xor())
    return units.join(keys, on="id", maintain_order="left")
