"""Results go to standard output, and everything else to standard error."""

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import msgspec
import typer

if TYPE_CHECKING:
    from eyechart.api.result import Result

_PIPE_WIDTH = 200


def print_message(message: str, style: str = "") -> None:
    from rich.console import Console

    from eyechart.reports.terminal import escape_terminal_text

    Console(stderr=True).print(escape_terminal_text(message, style), soft_wrap=True)


def print_result(result: object, *, as_json: bool = False) -> None:
    from rich.console import Console

    if as_json:
        print(json.dumps(msgspec.to_builtins(result), indent=2))  # the json module escapes control characters
    else:
        Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH).print(result)


def print_runs(results: Sequence[Result], *, as_json: bool = False) -> NoReturn:
    """Print the results, and exit with 1 if any is incomplete."""
    summaries = [result.summary for result in results]
    if as_json:
        print_result(summaries[0] if len(summaries) == 1 else summaries, as_json=True)
    else:
        for result in results:
            print_result(result)
    exit_with_status(all(summary.complete for summary in summaries))


def exit_with_status(is_success: bool) -> NoReturn:
    raise typer.Exit(0 if is_success else 1)
