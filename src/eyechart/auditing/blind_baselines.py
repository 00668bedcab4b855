"""The accuracy of guessing strategies that do not see the image."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from eyechart.auditing.issues import MAX_EXAMPLES, STRATEGIES, AuditIssue, BlindBaseline, Severity
from eyechart.estimates import Estimate
from eyechart.stats.intervals import compute_wilson_interval

WARNING_POINTS = 5
MIN_CLUSTERS = 10  # to report a constant gold or options that are never correct
_FAULT_FRACTION = 1 / 3  # of the distance from chance to 100%
_MIN_ELIMINATION_GAIN = 0.02


def compute_blind_baselines(questions: pl.DataFrame) -> tuple[list[BlindBaseline], list[AuditIssue]]:
    """Return each group's baseline and issues, by two-fold cross-validation over clusters."""
    rows = questions.drop_nulls("answer").with_row_index("row")
    if rows.is_empty():
        return [], []
    # Number the clusters by their first row, so that moving the image files does not change the folds.
    rows = rows.with_columns(cluster=pl.col("row").min().over("cluster"), group_id=pl.col("row").min().over("group"))
    folds = np.random.default_rng(0).integers(2, size=rows.height, dtype=np.int8)
    rows = rows.with_columns(fold=pl.Series(folds[rows["cluster"].to_numpy()]))
    choices = rows.filter(kind="choice")
    options = _explode_options(choices)
    scores = [_score_choices(choices, options), _score_by_prompt(rows.filter(pl.col("kind") != "choice"))]
    baselines = []
    issues: list[AuditIssue] = []
    for row in _aggregate_scores(pl.concat(scores, how="diagonal")).iter_rows(named=True):
        estimates = {name: _make_estimate(row[name], row["size"]) for name in STRATEGIES if row[name] is not None}
        baseline = BlindBaseline(row["group"], row["question_count"], 100 * row["chance"], estimates)
        baselines.append(baseline)
        issues += _check_guessable(baseline)
        min_gain = max(_MIN_ELIMINATION_GAIN, 3 * (row["standard_error"] or 0))
        if row["size"] >= MIN_CLUSTERS and (row["gain"] or 0) > min_gain:
            issues.append(_make_elimination_issue(baseline, options.filter(group_id=row["group_id"])))
    return baselines, issues


def _explode_options(choices: pl.DataFrame) -> pl.DataFrame:
    """Return a row per option. The `text` of an image is its label, or else its directory."""
    text = pl.col("text")
    options = choices.select("group_id", "cluster", "fold", "has_image_options", "label", "gold_index", text="options")
    options = options.with_columns(index=pl.int_ranges(text.list.len())).explode("text", "index")
    options = options.with_columns(is_gold=pl.col("index") == pl.col("gold_index"))
    if options["has_image_options"].any():
        labels = options.filter("has_image_options", "is_gold").drop_nulls("label").unique("text", keep="first")
        directory = pl.format("another image in {}/", text.str.extract(r"([^/\\]*)[/\\][^/\\]*$"))
        label = text.replace_strict(labels["text"], labels["label"], default=directory)
        options = options.with_columns(text=pl.when("has_image_options").then(label).otherwise(text))
    return options.with_columns(key=text.hash())


def _count_other_fold_golds(column: str) -> pl.Expr:
    count = pl.col("is_gold").sum()
    return count.over("group_id", column) - count.over("group_id", column, "fold")


def _score_choices(choices: pl.DataFrame, options: pl.DataFrame) -> pl.DataFrame:
    """Each strategy picks uniformly among the options that it ranks highest."""
    cluster = pl.col("cluster")
    golds = options.filter("is_gold").group_by("group_id", "key").agg(min=cluster.min(), max=cluster.max())
    ranks = options.join(golds, on=["group_id", "key"], how="left", maintain_order="left").select(
        commonest=_count_other_fold_golds("key"),
        position=_count_other_fold_golds("index"),
        longest=pl.when("has_image_options").then(0).otherwise(pl.col("text").str.len_chars()),
        never_right=((pl.col("min") != cluster) | (pl.col("max") != cluster)).fill_null(False),
    )
    counts = choices["options"].list.len().to_numpy().astype(np.int64)
    offsets = np.cumsum(counts) - counts
    is_gold = options["is_gold"].to_numpy()
    scores = []
    for column in ranks:
        values = column.to_numpy().astype(np.int64)
        is_max = values == np.repeat(np.maximum.reduceat(values, offsets), counts)
        scores.append(pl.Series(column.name, is_max[is_gold] / np.add.reduceat(is_max, offsets), pl.Float64))
    return choices.select("group_id", "group", "cluster", *scores, chance=1 / pl.col("options").list.len())


def _score_by_prompt(rows: pl.DataFrame) -> pl.DataFrame:
    """Guess the other fold's most common answer to the same prompt, or else in the group."""
    answer = pl.when(kind="multiselect").then("gold").otherwise("answer")  # a guesser repeats the same letters
    set_count = 2.0 ** pl.col("options").list.len() - 1
    rows = rows.select(
        "group_id",
        "group",
        "cluster",
        "fold",
        "kind",
        pl.col("prompt").hash(),
        answer=answer.hash(),
        set_count=set_count,
    )
    for name, keys in (("prompt_mode", ["group_id", "prompt"]), ("group_mode", ["group_id"])):
        counts = rows.group_by(*keys, "fold", "answer").len().sort("len", "answer")
        modes = counts.unique([*keys, "fold"], keep="last")
        modes = modes.select(*keys, pl.col("answer").alias(name), fold=1 - pl.col("fold"))
        rows = rows.join(modes, on=[*keys, "fold"], how="left")
    fixed_count = pl.when(kind="yesno").then(2).when(kind="multiselect").then("set_count")
    answer_count = fixed_count.otherwise(pl.col("answer").n_unique().over("group_id"))
    is_correct = pl.coalesce("prompt_mode", "group_mode").eq_missing(pl.col("answer"))
    return rows.select("group_id", "group", "cluster", commonest=is_correct.cast(pl.Float64), chance=1 / answer_count)


def _aggregate_scores(scores: pl.DataFrame) -> pl.DataFrame:
    """Return each group's means, and its effective sample `size` with each cluster as one observation."""
    names = ["chance", *STRATEGIES]
    weight = pl.col("len").cast(pl.Float64)
    gain = pl.col("never_right") - pl.col("chance")
    means = [pl.when(score.count() > 0).then((score * weight).sum() / weight.sum()) for score in map(pl.col, names)]
    clusters = scores.group_by("group_id", "cluster").agg(pl.len(), pl.col("group").first(), pl.col(names).mean())
    groups = clusters.sort("group_id", "cluster").group_by("group_id", maintain_order=True)
    return groups.agg(
        pl.col("group").first(),
        *means,
        question_count=pl.col("len").sum(),
        size=weight.sum() ** 2 / (weight**2).sum(),
        gain=gain.mean(),
        standard_error=gain.std() / pl.len().sqrt(),
    )


def _make_estimate(accuracy: float, sample_size: float) -> Estimate:
    accuracy = min(accuracy, 1)
    low, high = compute_wilson_interval(accuracy, sample_size)
    return Estimate(100 * accuracy, (100 * float(low), 100 * float(high)))


def _check_guessable(baseline: BlindBaseline) -> Iterator[AuditIssue]:
    name, best = max(baseline.scores.items(), key=lambda item: item[1].value or 0)
    assert best.interval
    margin = best.interval[0] - baseline.chance
    if margin > WARNING_POINTS:
        severity: Severity = "fault" if margin > _FAULT_FRACTION * (100 - baseline.chance) else "warning"
        message = f"without the image, {STRATEGIES[name]} scores {best.value:.1f}% (chance: {baseline.chance:.1f}%)"
        yield AuditIssue(severity, "guessable", baseline.group, message, baseline.questions)


def _make_elimination_issue(baseline: BlindBaseline, options: pl.DataFrame) -> AuditIssue:
    distractors = options.group_by("text").agg(pl.len(), pl.col("is_gold").any()).filter(~pl.col("is_gold"))
    most_common = distractors.sort("len", "text", descending=[True, False]).head(MAX_EXAMPLES)
    examples = [f'"{text[:200]}" occurs {count:,} times' for text, count, _ in most_common.iter_rows()]
    chance = baseline.scores["never_right"].value
    message = f"some options are never correct, so effective chance is {chance:.1f}%, not {baseline.chance:.1f}%"
    return AuditIssue("warning", "never_right", baseline.group, message, distractors.height, examples)
