"""FG-BMK's breakdowns. Each accuracy is shown beside its value under the authors' containment rule."""

from statistics import pstdev
from typing import Any, NamedTuple

import polars as pl

from eyechart.benchmarks.fgbmk.containment import contains_gold
from eyechart.benchmarks.fgbmk.question_source import ATTRIBUTES, GRANULARITY, KNOWLEDGE_BIAS
from eyechart.dataframes import CHUNK_ROWS, GRADED_STATUSES, add_tag_columns
from eyechart.estimates import Cell, Estimate, MetricReport, ResultTable
from eyechart.scoring.metrics.accuracy import get_score_values
from eyechart.stats.intervals import compute_means, estimate_mean, estimate_mean_of_groups
from eyechart.types import TAXONOMIC_RANKS

_TAGS = ("task", "dataset", "level", "class", "attribute", "group")
_FILE_KEYS = ("task", "dataset", "level", "part")  # together they identify a question file
_KIND_NAMES = {"choice": "choice", "yesno": "true/false", "short": "short answer"}
_OFFICIAL = "Authors' rule"
_ACCURACY_COLUMNS = ("Questions", "Accuracy", _OFFICIAL)


class _Accuracies(NamedTuple):
    question_count: int
    accuracy: Estimate
    official: Estimate

    def to_dict(self) -> dict[str, Any]:
        values = {"accuracy": self.accuracy.value, "interval": self.accuracy.interval}
        return {"questions": self.question_count, **values, "containment": self.official.value}


def analyze_answers(answers: pl.DataFrame) -> MetricReport:
    report = MetricReport()
    if not answers["status"].is_in(GRADED_STATUSES).any():
        return report
    rule = contains_gold(pl.col("reply"), pl.col("extra").str.json_path_match("$.class"))
    official = pl.concat(chunk.select(rule).to_series() for chunk in answers.iter_slices(CHUNK_ROWS))  # less memory
    tags = (pl.col(f"tag:{name}").alias(name) for name in _TAGS)
    rows = add_tag_columns(answers, *_TAGS).select(
        "kind", "cluster", *tags, value=get_score_values(answers), official=official
    )
    rows = rows.cast(dict.fromkeys(("kind", *_TAGS), pl.Categorical))
    rows = rows.with_columns(part=pl.when(task=GRANULARITY).then("kind").otherwise("task"))
    analyses = {GRANULARITY: _add_granularity, KNOWLEDGE_BIAS: _add_knowledge_bias, ATTRIBUTES: _add_attributes}
    for task, add_analysis in analyses.items():
        task_rows = rows.filter(task=task)
        if task_rows.height:
            add_analysis(task_rows, report)
    _add_containment(rows, report)
    return report


def _apply_official_rule(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(value="official")


def _compute_accuracies(rows: pl.DataFrame, *keys: str) -> dict[tuple[Any, ...], _Accuracies]:
    means = compute_means(rows, keys).with_columns(official=compute_means(_apply_official_rule(rows), keys)["mean"])
    return {
        tuple(key): _Accuracies(count, Estimate(mean, None if mean is None else (low, high)), Estimate(official))
        for *key, count, mean, low, high, official in means.iter_rows()
    }


def _add_granularity(rows: pl.DataFrame, report: MetricReport) -> None:
    def get_sort_key(key: tuple[Any, ...]) -> tuple[str, int, str, int]:
        dataset, level, kind = key
        return dataset.casefold(), (*TAXONOMIC_RANKS, level).index(level), level, list(_KIND_NAMES).index(kind)

    accuracies = _compute_accuracies(rows, "dataset", "level", "kind")
    table = ResultTable("FG-BMK by dataset, level and kind", ["Dataset", "Level", "Kind", *_ACCURACY_COLUMNS], [])
    metrics = report.metrics[GRANULARITY] = {}
    for key in sorted(accuracies, key=get_sort_key):
        dataset, level, kind = key
        table.rows.append([dataset, level, _KIND_NAMES[kind], *accuracies[key]])
        metrics.setdefault(dataset, {}).setdefault(level, {})[kind] = accuracies[key].to_dict()
    report.tables.append(table)


def _add_knowledge_bias(rows: pl.DataFrame, report: MetricReport) -> None:
    columns = ["Dataset", "Rule", "Overall", "Best class", "Best", "Worst class", "Worst", "Spread", "Deviation"]
    note = "Spread is best minus worst; deviation is the standard deviation over classes. Chance alone causes some."
    overview = ResultTable("Knowledge bias", columns, [], note)
    report.tables.append(overview)
    metrics = report.metrics[KNOWLEDGE_BIAS] = {}
    for (dataset,), dataset_rows in sorted(rows.partition_by("dataset", as_dict=True).items()):
        classes = {
            name: item for (name,), item in _compute_accuracies(dataset_rows.drop_nulls("class"), "class").items()
        }
        ranking = _rank_classes(dataset_rows, {name: item.accuracy for name, item in classes.items()})
        official_estimates = {name: item.official for name, item in classes.items()}
        official_ranking = _rank_classes(_apply_official_rule(dataset_rows), official_estimates)
        metrics[dataset] = ranking | {"containment": official_ranking}
        for rule, entry in (("eyechart", ranking), (_OFFICIAL, official_ranking)):
            best, worst, spread, deviation = (
                Estimate(entry[name]) for name in ("best", "worst", "spread", "deviation")
            )
            extremes: list[Cell] = [entry["best_class"], best, entry["worst_class"], worst]
            overall = Estimate(entry["accuracy"], entry["interval"])
            overview.rows.append([dataset, rule, overall, *extremes, spread, deviation])
        if ranking["classes"]:
            table = ResultTable(f"Knowledge bias: {dataset} by class", ["Rank", "Class", *_ACCURACY_COLUMNS], [])
            table.rows += [[rank, name, *classes[name]] for rank, name in enumerate(ranking["classes"], start=1)]
            report.tables.append(table)
    if count := rows["class"].null_count():
        report.notes.append(f"{count:,} knowledge-bias questions name no true class, so they are in no class's score.")


def _rank_classes(rows: pl.DataFrame, estimates: dict[str, Estimate]) -> dict[str, Any]:
    values = [(name, estimate.value) for name, estimate in estimates.items() if estimate.value is not None]
    values.sort(key=lambda item: (-item[1], item[0]))
    best_class, best = values[0] if values else (None, None)
    worst_class, worst = values[-1] if values else (None, None)
    overall = estimate_mean(rows)
    return {
        "accuracy": overall.value,
        "interval": overall.interval,
        "best_class": best_class,
        "best": best,
        "worst_class": worst_class,
        "worst": worst,
        "spread": None if best is None or worst is None else best - worst,
        "deviation": pstdev(value for _, value in values) if values else None,
        "classes": dict(values),
    }


def _add_attributes(rows: pl.DataFrame, report: MetricReport) -> None:
    note = "The unweighted mean over a group's attributes. An attribute's choice and true/false questions are pooled."
    group_table = ResultTable("Attributes by group", ["Group", "Attributes", "Accuracy", _OFFICIAL], [], note)
    attribute_table = ResultTable("Attributes", ["Group", "Attribute", *_ACCURACY_COLUMNS], [])
    report.tables += [group_table, attribute_table]
    metrics = report.metrics[ATTRIBUTES] = {"groups": {}, "attributes": {}}
    for (group,), group_rows in sorted(rows.partition_by("group", as_dict=True).items()):
        accuracy = estimate_mean_of_groups(group_rows, "attribute")
        official = Estimate(estimate_mean_of_groups(_apply_official_rule(group_rows), "attribute").value)
        group_table.rows.append([group, group_rows["attribute"].n_unique(), accuracy, official])
        metrics["groups"][group] = _Accuracies(group_rows.height, accuracy, official).to_dict()
    for (group, attribute), accuracies in _compute_accuracies(rows, "group", "attribute").items():
        attribute_table.rows.append([group, attribute, *accuracies])
        metrics["attributes"][attribute] = accuracies.to_dict()
    if count := (rows["group"] == "other").sum():
        report.notes.append(f"{count:,} attribute questions name no known attribute, and are listed as `other`.")


def _add_containment(rows: pl.DataFrame, report: MetricReport) -> None:
    # The authors' script reads one answer file at a time. An image with a missing reply has no value.
    all_correct = pl.when(pl.col("official").null_count() == 0).then(pl.col("official").all())
    per_question = estimate_mean(rows, "official")
    per_image = estimate_mean(rows.group_by(*_FILE_KEYS, "cluster").agg(value=all_correct))
    report.add_estimate("containment", per_question)
    report.add_estimate("containment_per_image", per_image)
    table_rows: list[list[Cell]] = [
        ["eyechart", estimate_mean(rows)],
        [f"{_OFFICIAL}, per question", per_question],
        [f"{_OFFICIAL}, per image", per_image],
    ]
    note = (
        "The authors' rule is for comparing with their paper: a reply is correct if it contains the gold anywhere, "
        "so `I do not know` counts as `no`. Per image, all of an image's replies in one file must be correct."
    )
    report.tables.append(ResultTable("FG-BMK by scoring rule", ["Rule", "Accuracy"], table_rows, note))
