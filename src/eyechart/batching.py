"""Bisection of a failed batch, so that an invalid item fails alone."""

from collections.abc import Callable, Iterator, Sequence

from eyechart.errors import ModelError


def run_with_bisection[Item, Result](
    process_batch: Callable[[Sequence[Item]], Result], items: Sequence[Item]
) -> Iterator[tuple[Sequence[Item], Result | Exception]]:
    """Call `process_batch` on `items`, and then on both halves of every batch that fails, in item order.

    Each iteration makes one call, so the caller can release memory or stop between calls.

    Yields:
        The batch of each call, with its result or exception. An exception is final only for a batch of one item.

    Raises:
        ModelError: As raised by `process_batch`, because a smaller batch would fail too.
    """
    stack = [items]
    while stack:
        batch = stack.pop()
        outcome: Result | Exception
        try:
            outcome = process_batch(batch)
        except ModelError:
            raise
        except Exception as error:
            outcome = error
            if len(batch) > 1:
                middle = len(batch) // 2
                stack += [batch[middle:], batch[:middle]]
        yield batch, outcome
