"""Detection of rows that repeat a question with rotated options."""

from collections import defaultdict
from collections.abc import Callable

from eyechart.benchmarks.table.row_parser import ParsedRow

_INDEX_STRIDE = 1_000_000  # rotation k has the `index` of its base row plus k times this


class RotationDetector:
    def __init__(self) -> None:
        self._declared_groups: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)  # by `g_index`
        self._indexed_rows: list[tuple[int, str, int, list[str]]] = []
        self.has_large_index = False

    def add_row(self, row: ParsedRow, index_text: str, group: str) -> None:
        index = int(index_text) if index_text.isdecimal() and len(index_text) < 19 else None
        if group:
            self._declared_groups[group].append((row.number if index is None else index, row.id))
        elif index is not None:
            self._indexed_rows.append((index, row.id, hash((row.text, *sorted(row.options))), row.images))
        self.has_large_index |= (index or 0) >= _INDEX_STRIDE

    def find_rotations(self, resolve_paths: Callable[[list[str]], list[str]]) -> dict[str, tuple[int, str]]:
        """Return (rotation, base id) by id, for each row but the first of its group."""
        inferred_groups: defaultdict[tuple[object, ...], list[tuple[int, str]]] = defaultdict(list)
        if self.has_large_index:
            # The index alone is not sufficient: the text, options and images must also be equal.
            for index, row_id, content_hash, images in self._indexed_rows:
                inferred_groups[index % _INDEX_STRIDE, content_hash, *resolve_paths(images)].append((index, row_id))
        rotations: dict[str, tuple[int, str]] = {}
        for group in (*self._declared_groups.values(), *inferred_groups.values()):
            (_, base_id), *members = sorted(group)
            rotations |= {row_id: (rotation, base_id) for rotation, (_, row_id) in enumerate(members, start=1)}
        return rotations
