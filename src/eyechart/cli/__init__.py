"""The `eyechart` command."""

import logging
import sys

import typer

from eyechart.cli.commands import COMMANDS
from eyechart.cli.output import print_message
from eyechart.errors import EyechartError

app = typer.Typer(
    help="Build, run and diagnose benchmarks for vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can print local variables, including API keys
)
for command in COMMANDS:
    app.command()(command)


class _ConsoleLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "dim")


def main() -> None:
    logger = logging.getLogger("eyechart")
    logger.handlers = [_ConsoleLogHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="eyechart")
    except EyechartError as error:
        print_message(f"Error: {error}", "red")
        sys.exit(2)
