"""The sample of questions that a report shows as cards, as JSON for gallery.js."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec
import polars as pl
from markupsafe import Markup

from eyechart.benchmarks.base import ScoredRun
from eyechart.charts import Facet
from eyechart.comparison.results import Comparison
from eyechart.dataframes import BASE_ID, IS_ORIGINAL, iter_answers
from eyechart.reports.html.cards import Card, describe_answer, describe_question, list_figures
from eyechart.reports.html.facets import compute_run_facets, format_facets, get_facet_name, iter_answer_facets
from eyechart.reports.html.previous import read_previous_thumbnails
from eyechart.reports.html.text import format_label, get_file_name
from eyechart.reports.html.thumbnails import ImageKey, Thumbnail, make_thumbnails
from eyechart.types import Answer

_MAX_CARDS = 4_000
_CHUNK_CARDS = 500  # whose answers are in memory at a time
_MAX_TEXT_FRACTION = 0.45  # of `max_bytes`; the rest is for thumbnails
_RUN_STATUS_LABELS = {name: name for name in ("correct", "wrong", "unreadable", "error", "ungraded")}
_COMPARISON_STATUS_LABELS = {
    "disagree": "some correct",
    "correct": "all correct",
    "wrong": "none correct",
    "error": "with an error",
    "ungraded": "ungraded",
    "unpaired": "in one run only",
}


@dataclass(frozen=True)
class Gallery:
    data: Markup  # JSON that cannot close its script element
    note: str


def build_gallery(
    runs: Sequence[ScoredRun],
    comparison: Comparison | None,
    max_bytes: int,
    previous_reports: Mapping[int, Path] | None,
) -> Gallery:
    """Return the cards and thumbnails that fit in `max_bytes`.

    `previous_reports` has, by run index, the reports whose thumbnails may be reused. None omits all thumbnails.
    """
    questions = _index_questions(runs, comparison)
    cards = []
    text_bytes = 0
    for card in _iter_cards(runs, _sample_questions(questions)):
        card_bytes = len(_encode_json(card))
        if text_bytes + card_bytes > _MAX_TEXT_FRACTION * max_bytes:
            break
        text_bytes += card_bytes
        cards.append(card)
    figures = [figure for card in cards for figure in list_figures(card)]
    keys = list(dict.fromkeys(figure["image"] for figure in figures))
    thumbnails = {}
    if previous_reports is not None:
        thumbnails = _make_card_thumbnails(cards, keys, max_bytes - text_bytes, previous_reports)
    cards.sort(
        key=lambda card: (any(item["image"] not in thumbnails for item in list_figures(card)), card.pop("order"))
    )
    image_indices = {key: index for index, key in enumerate(keys)}
    for figure in figures:
        figure["image"] = image_indices[figure["image"]]

    labels = _RUN_STATUS_LABELS
    if comparison:
        labels = {f"only-{index}": f"only {format_label(run.name)} correct" for index, run in enumerate(runs)}
        labels |= _COMPARISON_STATUS_LABELS
    totals = Counter(dict(questions["status"].value_counts().iter_rows()))
    counts = Counter(card["status"] for card in cards)
    # If one of two runs wins a question, the other side's count is of interest even if it is 0.
    statuses = [name for name in labels if totals[name] or (len(runs) == 2 and name.startswith("only-"))]
    data = {
        "statuses": [{"name": name, "label": labels[name], "total": totals[name]} for name in statuses],
        "runs": [format_label(run.name) for run in runs],
        "cards": cards,
        "images": [[get_file_name(key[0]), *thumbnails.get(key, Thumbnail(None))[:2]] for key in keys],
    }
    notes = []
    if counts != totals:
        parts = ", ".join(f"{counts[name]:,} of {totals[name]:,} {labels[name]}" for name in statuses)
        notes.append(
            f"A sample of {len(cards):,} of {questions.height:,} questions, drawn at random by image with an equal "
            f"quota for each status: {parts}. Filters search the sample. The scores and charts use every question."
        )
    if previous_reports is None:
        notes.append("Thumbnails are omitted.")
    elif len(thumbnails) < len(keys):
        notes.append(f"To keep the file small, {len(thumbnails):,} of {len(keys):,} images have a thumbnail.")
    return Gallery(Markup(_encode_json(data).decode()), " ".join(notes))


def _encode_json(value: object) -> bytes:
    return msgspec.json.encode(value).replace(b"<", b"\\u003c")


def _make_card_thumbnails(
    cards: Sequence[Card], keys: Sequence[ImageKey], max_bytes: int, previous_reports: Mapping[int, Path]
) -> dict[ImageKey, Thumbnail]:
    @cache
    def get_previous_urls() -> dict[ImageKey, str]:
        reports = {index: read_previous_thumbnails(path) for index, path in previous_reports.items()}
        urls = {}
        for card in cards:
            for answer in card["answers"]:
                for index, figure in enumerate([*card["figures"], *answer["neighbors"]]):
                    figure_key = (answer["id"], index, get_file_name(figure["image"][0]))
                    if url := reports.get(answer["run"], {}).get(figure_key):
                        urls[figure["image"]] = url
        return urls

    neighbor_keys = set(keys) - {figure["image"] for card in cards for figure in card["figures"]}
    return make_thumbnails(keys, max_bytes, neighbor_keys, lambda key: get_previous_urls().get(key))


def _index_questions(runs: Sequence[ScoredRun], comparison: Comparison | None) -> pl.DataFrame:
    """Return each question's `status`, a hash of its `cluster`, and in the column `N` its row index in run N."""
    if comparison is None:
        originals = runs[0].answers.with_row_index("0").lazy().filter(IS_ORIGINAL)
        return originals.select("0", "status", pl.col("cluster").hash()).collect()
    keys = {keyed.run.name: keyed.rows for group in comparison.benchmarks for keyed in group}
    questions = pl.concat(keys[run.name].select("key", "cluster") for run in runs).unique("key", maintain_order=True)
    for index, run in enumerate(runs):
        status = run.answers["status"].gather(keys[run.name]["row"]).alias(f"status {index}")
        rows = keys[run.name].select("key", pl.col("row").alias(str(index)), status)
        questions = questions.join(rows, on="key", how="left", maintain_order="left")

    def count_runs(*statuses: str) -> pl.Expr:
        return pl.sum_horizontal(pl.col("^status .*$").is_in(statuses).fill_null(False))

    # As in the table of disagreements, an unreadable reply is not correct, and an error counts on neither side.
    correct_count = count_runs("correct")
    is_disagreement = (correct_count > 0) & (count_runs("wrong", "unreadable") > 0)
    winner = pl.coalesce(
        pl.when(pl.col(f"status {index}") == "correct").then(pl.lit(f"only-{index}")) for index in range(len(runs))
    )
    combined_status = pl.coalesce(
        pl.when(is_disagreement, correct_count == 1).then(winner),
        pl.when(is_disagreement).then(pl.lit("disagree")),
        *(pl.when(count_runs(name) > 0).then(pl.lit(name)) for name in ("error", "ungraded")),
        pl.when(count_runs(*_RUN_STATUS_LABELS) == 1).then(pl.lit("unpaired")),
        pl.when(correct_count > 0).then(pl.lit("correct")).otherwise(pl.lit("wrong")),
    )
    return questions.with_columns(status=combined_status)


def _sample_questions(questions: pl.DataFrame) -> pl.DataFrame:
    """Interleave the statuses, so that every prefix of the sample includes the rare ones."""
    rows = questions.with_row_index().sort("cluster", "index").with_columns(rank=pl.int_range(pl.len()).over("status"))
    sample = rows.filter(pl.col("rank") < _MAX_CARDS).sort("rank", "status").head(_MAX_CARDS)
    # The display order interleaves the clusters, so that the first screen shows many images.
    random_key = pl.col("index").hash()
    return sample.with_columns(order=pl.arg_sort_by(random_key.rank("ordinal").over("cluster"), random_key).arg_sort())


def _iter_cards(runs: Sequence[ScoredRun], sample: pl.DataFrame) -> Iterator[Card]:
    iterators = [_iter_run_answers(run, sample[str(index)].drop_nulls()) for index, run in enumerate(runs)]
    id_counts: Counter[str] = Counter()
    for row in sample.iter_rows(named=True):
        items = {index: next(iterator) for index, iterator in enumerate(iterators) if row[str(index)] is not None}
        card = describe_question([answer for answer, _, _ in items.values()])
        card |= {"order": row["order"], "status": row["status"], "answers": []}
        id_counts[card["id"]] += 1
        if id_counts[card["id"]] > 1:  # the address names a card by its id, which two benchmarks may share
            card["id"] += f" ({id_counts[card['id']]})"
        facets: list[Facet] = [("status", row["status"])]
        for index, (answer, varied_answers, run_facets) in items.items():
            run = runs[index]
            card["answers"].append(
                describe_answer(answer, varied_answers) | {"run": index, "id": format_label(answer.id)}
            )
            facets += iter_answer_facets(run, answer, varied_answers)
            facets += [(get_facet_name(name, run, len(runs) > 1), value) for name, value in run_facets]
            if len(runs) > 1:
                facets.append((f"run:{run.name}", answer.status))
        yield card | {"facets": format_facets(facets)}


def _iter_run_answers(run: ScoredRun, indices: pl.Series) -> Iterator[tuple[Answer, list[Answer], list[Facet]]]:
    """Yield the answer at each of `indices`, its varied answers and its facets."""
    originals = run.answers[indices]
    facets = compute_run_facets(run, originals)
    varied_rows = run.answers.filter(~IS_ORIGINAL).filter(BASE_ID.is_in(originals["id"].implode()))
    for chunk in originals.iter_slices(_CHUNK_CARDS):
        varied_answers: dict[str | None, list[Answer]] = {}
        rows = varied_rows.filter(BASE_ID.is_in(chunk["id"].implode())).sort("variant", "rotation")
        for answer in iter_answers(rows):
            varied_answers.setdefault(answer.base or answer.id, []).append(answer)
        for answer in iter_answers(chunk):
            yield answer, varied_answers.get(answer.id, []), facets.get(answer.id, [])
