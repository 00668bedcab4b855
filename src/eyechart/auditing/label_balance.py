"""Checks for golds that are constant, or skewed toward one class, one letter, or yes or no."""

from collections.abc import Iterator

import polars as pl

from eyechart.auditing.blind_baselines import MIN_CLUSTERS, WARNING_POINTS
from eyechart.auditing.issues import MAX_EXAMPLES, AuditIssue
from eyechart.stats.intervals import compute_wilson_interval

_MAX_CLASS_RATIO = 3  # relative to a uniform distribution
_MIN_CLASS_PROPORTION = 0.05


def check_label_balance(questions: pl.DataFrame, labeled_images: pl.DataFrame) -> Iterator[AuditIssue]:
    rows = questions.drop_nulls("answer")
    answers = rows.filter(pl.col("kind") != "yesno", ~pl.col("has_image_options"))
    labels = labeled_images.filter(pl.col("split").ne_missing("train")).select("group", answer="label", cluster="path")
    classes = pl.concat([answers.select(labels.columns), labels])
    yield from _check_skew(classes, "answer", "skewed_classes", 1 / pl.col("answer").n_unique())
    yield from _check_skew(rows.filter(kind="yesno"), "answer", "skewed_yes_no", pl.lit(0.5))
    chance = (1 / pl.col("options").list.len()).mean()
    yield from _check_skew(rows.filter(kind="choice"), "gold", "skewed_positions", chance)


def _check_skew(rows: pl.DataFrame, column: str, check: str, uniform_proportion: pl.Expr) -> Iterator[AuditIssue]:
    """Compare the lower confidence bound of the most common value of `column` with `uniform_proportion`, by group."""
    totals = rows.group_by("group").agg(total=pl.len(), clusters=pl.n_unique("cluster"), uniform=uniform_proportion)
    frequencies = rows.group_by("group", column).len().sort("group", "len", column, descending=[False, True, False])
    groups = frequencies.group_by("group", maintain_order=True).agg(pl.col(column, "len").head(MAX_EXAMPLES))
    groups = groups.join(totals, on="group", maintain_order="left")
    for group, values, counts, total, cluster_count, uniform in groups.iter_rows():
        if len(values) == 1:
            if cluster_count >= MIN_CLUSTERS:
                yield AuditIssue("fault", "constant_gold", group, f'the answer is always "{values[0][:200]}"', total)
            continue
        threshold = uniform + WARNING_POINTS / 100
        if check == "skewed_classes":
            threshold = max(_MAX_CLASS_RATIO * uniform, _MIN_CLASS_PROPORTION)
        lower_bound, _ = compute_wilson_interval(counts[0] / total, cluster_count)
        if lower_bound > threshold:
            examples = [f'"{value[:200]}" is {count / total:.1%}' for value, count in zip(values, counts, strict=True)]
            message = f"{examples[0]} of the answers (uniform: {uniform:.1%})"
            yield AuditIssue("warning", check, group, message, counts[0], examples[1:])
