"""Progress reporting. Computations take a `ProgressCallback`; only their callers open a progress bar."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

# Called with the number of items just computed and the number just read from a cache.
ProgressCallback = Callable[[int, int], None]

_LOG_INTERVAL_SECONDS = 30


def ignore_progress(computed_count: int, cached_count: int) -> None:
    """The default `ProgressCallback`."""


@contextmanager
def show_progress(total: int, unit: str = "questions") -> Iterator[ProgressCallback]:
    """Show a progress bar on standard error, or periodic lines if that is not a terminal.

    Cached items advance the bar but do not count toward the rate.
    """
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = Console(stderr=True)
    is_interactive = console.is_terminal or console.is_jupyter
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, transient=True, disable=not is_interactive) as bar:
        task = bar.add_task("", total=total)
        computed_total = completed_total = 0
        start_time = log_time = time.monotonic()

        def update_progress(computed_count: int, cached_count: int) -> None:
            nonlocal computed_total, completed_total, start_time, log_time
            current_time = time.monotonic()
            computed_total += computed_count
            completed_total = min(completed_total + computed_count + cached_count, total)
            description = ""
            if computed_total:
                rate = computed_total / max(current_time - start_time, 1e-9)
                remaining_time = timedelta(seconds=round((total - completed_total) / rate))
                description = f"{rate:,.2f} {unit}/s, {remaining_time} left"
            else:
                start_time = current_time
            bar.update(task, completed=completed_total, description=description)
            if not is_interactive and current_time - log_time >= _LOG_INTERVAL_SECONDS:
                log_time = current_time
                console.print(f"{completed_total:,}/{total:,} {description}", highlight=False)

        yield update_progress
