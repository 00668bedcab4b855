"""Detection of exact duplicates. near_duplicates.py finds resized and recompressed copies."""

from collections.abc import Callable, Hashable, Iterable


def find_duplicates[Item](items: Iterable[Item], get_digest: Callable[[Item], Hashable | None]) -> dict[Item, Item]:
    """Map each item whose digest equals that of an earlier item to the first such item, in input order.

    An item whose digest is None, such as an unreadable file, matches no other.
    """
    first_by_digest: dict[Hashable, Item] = {}
    duplicates = {}
    for item in items:
        digest = get_digest(item)
        if digest in first_by_digest:
            duplicates[item] = first_by_digest[digest]
        elif digest is not None:
            first_by_digest[digest] = item
    return duplicates
