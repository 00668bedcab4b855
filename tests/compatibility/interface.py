"""Descriptions of the commands, and an instance of each object that users receive."""

import typer.main

import eyechart
import eyechart.cli
from compatibility.scenarios import run_benchmark, run_search
from compatibility.stubs import Author, Classifier

FUNCTIONS = (
    *("run", "score", "compare", "report", "export", "probe"),
    *("retrieve", "build", "audit", "synthesize", "demo"),
)


def describe_parameter(parameter):
    """A default of None defers to the setting's own, which the snapshots of run.json and synthesis.json hold."""
    description = {
        "takes_value": not getattr(parameter, "is_flag", False),
        "repeatable": parameter.multiple or parameter.nargs == -1,
        "default": parameter.default,
        "optional": not parameter.required,
    }
    if parameter.default is None:
        del description["default"]
    if parameter.required:  # it may become optional
        del description["optional"]
    return description


def describe_commands():
    """By command, a description of each positional argument (`#1`) and of each spelling of each flag."""
    commands = {}
    for name, command in typer.main.get_command(eyechart.cli.app).commands.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        parameters = {f"#{position}": parameter for position, parameter in enumerate(arguments, 1)}
        for option in command.params:
            if option.param_type_name == "option":
                parameters |= dict.fromkeys([*option.opts, *option.secondary_opts], option)
        commands[name] = {spelling: describe_parameter(parameter) for spelling, parameter in parameters.items()}
    return commands


def create_public_objects():
    """By the expression that gives it to a user, one instance of each kind of object."""
    model = Classifier()
    result = run_benchmark("table", model, "strong", limit=10)
    compared = eyechart.compare(result, run_benchmark("table", Classifier("weak", 0.6), "weak", limit=10))
    request = model.requests[0]
    audit = eyechart.audit("faulty.jsonl")
    built = eyechart.build("flowers", out="built", per_entity=1)
    synthesis = run_search(Author(), "search")
    return {
        "run()": result,
        "run().summary": result.summary,
        "run().summary.sample": result.summary.sample,
        "run().summary.groups[tag][value]": result.summary.groups["kind"]["choice"],
        "run().summary.tables[0]": result.summary.tables[0],
        "run().manifest": result.manifest,
        "run(dry_run=True)": run_benchmark("table", model, None, dry_run=True),
        "request": request,
        "request.turns[0]": request.turns[0],
        "request.images[0]": request.images[0],
        "request.decoding": request.decoding,
        "Reply()": eyechart.Reply("text"),
        "RunSettings()": eyechart.RunSettings(),
        "compare()": compared,
        "compare().leaderboard[0]": compared.leaderboard[0],
        "compare().differences[0]": compared.differences[0],
        "report()": eyechart.report(result, out="report.html"),
        "export()": eyechart.export(result, format="csv", out="answers.csv"),
        "audit()": audit,
        "audit().faults[0]": audit.faults[0],
        "audit().guessing[0]": eyechart.audit("table.csv", images="flowers").guessing[0],
        "build()": built,
        "build().record": built.record,
        "synthesize()": synthesis,
        "synthesize().summary": synthesis.summary,
    }


def get_frame_columns(objects):
    frames = {
        "run().answers": objects["run()"].answers,
        "run().to_frame()": objects["run()"].to_frame(),
        "compare().to_frame()": objects["compare()"].to_frame(),
        "compare().disagreements()": objects["compare()"].disagreements(),
    }
    return {name: frame.columns for name, frame in frames.items()}
