"""The rows of a chart that ranks many labels. A tie is never cut, since the order within it is arbitrary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from eyechart.charts import Chart
from eyechart.estimates import Estimate

_END_ROWS = 5  # at each end of a `ranked` chart; a `top` chart has both quotas at its top
_MAX_LINKED_TIE = 200  # labels; a longer filter would not fit in an address
_MAX_EXTRA_ROWS = 5  # that complete a tie
_LIST_ITEM_BYTES = 110


@dataclass(frozen=True)
class Ranking:
    chart: Chart  # with an extra label for each tie that is drawn as one row
    top_labels: list[str]
    bottom_labels: list[str]
    omitted_count: int  # between the ends
    list_items: list[tuple[int, bool, str]]  # the rank, whether it is tied, and the label


def build_ranking(chart: Chart, max_list_bytes: int) -> Ranking:
    """Return the rows for a chart whose one series is sorted by descending value."""
    estimates = chart.series[""]
    groups = [list(labels) for _, labels in groupby(estimates, lambda label: round(estimates[label].value or 0, 9))]
    top_groups = _take_groups(groups, _END_ROWS if chart.kind == "ranked" else 2 * _END_ROWS)
    bottom_groups = _take_groups(groups[len(top_groups) :][::-1], _END_ROWS if chart.kind == "ranked" else 0)[::-1]
    tie_estimates = {}
    tie_filters = {}
    annotations = dict(chart.annotations)

    def list_labels(selected_groups: Sequence[tuple[list[str], bool]]) -> list[str]:
        labels = []
        for group, is_merged in selected_groups:
            if not is_merged:
                labels += group
                for member in group if len(group) > 1 else ():
                    annotations[member] = ", ".join(filter(None, (annotations.get(member), f"{len(group)}-way tie")))
                continue
            label = f"{len(group):,} tie at {chart.format_value(estimates[group[0]])}"
            labels.append(label)
            tie_estimates[label] = Estimate(estimates[group[0]].value)
            if len(group) <= _MAX_LINKED_TIE:
                tie_filters[label] = [facet for member in group for facet in chart.filters.get(member, ())]
        return labels

    top_labels, bottom_labels = list_labels(top_groups), list_labels(bottom_groups)
    items: list[tuple[int, bool, str]] = []
    for group in groups:
        rank = len(items) + 1
        items += [(rank, len(group) > 1, label) for label in group]
    for index, (_, _, label) in enumerate(items):
        max_list_bytes -= _LIST_ITEM_BYTES + 6 * len(label[:600].encode())  # as escaped text and in the link
        if max_list_bytes < 0:
            items = items[:index]
            break
    filters = {**chart.filters, **tie_filters}
    chart = replace(chart, series={"": {**estimates, **tie_estimates}}, filters=filters, annotations=annotations)
    omitted_count = len(estimates) - sum(len(group) for group, _ in [*top_groups, *bottom_groups])
    return Ranking(chart, top_labels, bottom_labels, omitted_count, items)


def _take_groups(groups: Sequence[list[str]], max_rows: int) -> list[tuple[list[str], bool]]:
    """Return the first groups that fill `max_rows`, each with whether it is too large and is merged into one row."""
    results = []
    for group in groups:
        if max_rows <= 0:
            break
        results.append((group, len(group) > max_rows + _MAX_EXTRA_ROWS))
        max_rows -= len(group)
    return results
