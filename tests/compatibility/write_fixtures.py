"""Write the fixtures and snapshots with the source of release 0.1.0 (commit 3e55799). From the repository root:

    mkdir release && git archive 3e55799 src | tar -x -C release
    PYTHONPATH=release/src:tests python -m compatibility.write_fixtures

Only missing files are written, so a new scenario adds its snapshot and changes no other. This is the only module
here that imports the release's internal modules, to list the keywords that its functions take as `**settings`.
"""

import inspect
import io
import json
import os
import shutil
import tempfile
import zipfile
from contextlib import chdir, contextmanager
from pathlib import Path

import eyechart
from compatibility import interface, scenarios
from compatibility.observations import digest_columns
from compatibility.stubs import Author, Classifier, Encoder, serve_api
from compatibility.workspace import (
    ENVIRONMENT_PREFIXES,
    INPUTS,
    NEUTRAL_ROOT,
    OUTPUTS,
    SNAPSHOTS,
    enter_workspace,
    execute_sql,
    read_json_lines,
)
from compatibility.write_inputs import write_inputs

MAX_LINE_LENGTH = 400
# Reachable in the release, but neither documented nor a key of any file.
INTERNAL_ATTRIBUTES = {"found", "key", "tiles", "edits", "shows_thumbnails"}


@contextmanager
def enter_temporary_workspace():
    with tempfile.TemporaryDirectory() as directory, enter_workspace(directory):
        yield


def format_json(value, indent=""):
    """JSON with each value on one line if it fits MAX_LINE_LENGTH."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if len(text) <= MAX_LINE_LENGTH or not isinstance(value, dict | list):
        return text
    inner = indent + " "
    if isinstance(value, list) and all(isinstance(item, str) and len(item) < 40 for item in value):
        return text
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + format_json(item, inner) for item in value) + "]"
    if len(text) <= 3 * MAX_LINE_LENGTH and not any(item and isinstance(item, dict) for item in value.values()):
        return text
    lines = (f"{inner}{json.dumps(key, ensure_ascii=False)}:{format_json(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + "}"


def write_snapshot(name, observe):
    path = SNAPSHOTS / f"{name}.json"
    if not path.exists():
        with enter_temporary_workspace():
            content = json.loads(json.dumps(observe()))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(format_json(content) + "\n", encoding="utf-8")


def neutralize_paths(content):
    if not content.startswith(b"PK"):
        return content.replace(os.fsencode(Path.cwd()), NEUTRAL_ROOT.encode())
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(buffer, "w") as target:
        for member in source.infolist():
            target.writestr(member, neutralize_paths(source.read(member)))
    return buffer.getvalue()


def save_output(source, name):
    """Copy a directory to OUTPUTS without its reports and locks, and with NEUTRAL_ROOT in its paths."""
    shutil.copytree(source, OUTPUTS / name, ignore=shutil.ignore_patterns("*.html", "*.lock", "locks"))
    for path in (OUTPUTS / name).rglob("*"):
        if path.suffix in (".json", ".jsonl", ".xlsx"):
            path.write_bytes(neutralize_paths(path.read_bytes()))


def save_store(name):
    execute_sql("DELETE FROM files")  # digests by absolute path and inode
    execute_sql("VACUUM")
    save_output("cache", name)


def write_store(name, **settings):
    answers = {}
    for run_name in scenarios.STORED_RUNS:
        result = scenarios.run_stored(run_name, out=run_name, **settings)
        assert result.summary.complete
        answers[run_name] = digest_columns(read_json_lines(f"{run_name}/answers.jsonl"))
    save_store(name)
    return answers


def write_api_store():
    with serve_api() as server:
        return write_store("api-store", base_url=server.url, **scenarios.API_SETTINGS)


def write_feature_cache():
    scores = {}
    for name, model in (("custom", Encoder()), ("local", "checkpoint")):
        summary = eyechart.probe("flowers", model=model, out=name, **scenarios.CACHED_PROBE).summary
        scores[name] = [summary.accuracy, summary.interval]
    save_output("cache/features", "features")
    save_output("custom", "probe")
    return scores


def write_searches():
    interrupted = scenarios.run_search(Author(max_calls=14), "interrupted")
    assert not interrupted.summary.complete
    save_output("interrupted", "search-interrupted")
    assert scenarios.run_search(Author(), "search").summary.complete
    save_output("search", "search")
    save_store("search-store")


def write_builds():
    for name in ("catalogue", "labeled"):
        source, settings = scenarios.BUILDS[name]
        eyechart.build(source, out=f"built-{name}", **settings)
        save_output(f"built-{name}", f"built-{name}")
    return scenarios.observe_built_runs()


def write_benchmark_runs():
    """An incomplete run directory and the exported result files for each published benchmark."""
    scores = {}
    for name in ("hvcu", "heritage", "fgbmk"):
        result = scenarios.run_benchmark(name, Classifier(failure_rate=0.15), f"run-{name}", limit=3)
        assert not result.summary.complete
        eyechart.export(result, format=name, out=f"export-{name}")
        for directory in (f"run-{name}", f"export-{name}"):
            save_output(directory, directory)
            scores[directory] = scenarios.observe_scores(directory)
        scenarios.run_benchmark(name, Classifier(), f"run-{name}", limit=3)
        scores[f"resumed-{name}"] = scenarios.observe_scores(f"run-{name}")
    return scores


def describe_functions():
    from eyechart.encoders.settings import KEYWORDS as ENCODER_KEYWORDS
    from eyechart.synthesis.recipe import Recipe
    from eyechart.synthesis.team import MODEL_KEYS

    from eyechart.api.audit import _TAKEN as AUDIT_KEYWORDS
    from eyechart.api.build import _TAKEN as BUILD_KEYWORDS

    settings = {
        "run": eyechart.RunSettings.__struct_fields__,
        "probe": ENCODER_KEYWORDS["probe"],
        "retrieve": ENCODER_KEYWORDS["retrieval"],
        "build": BUILD_KEYWORDS,
        "audit": AUDIT_KEYWORDS,
        "synthesize": (*MODEL_KEYS, *Recipe.__struct_fields__),
    }
    functions = {}
    for name in interface.FUNCTIONS:
        parameters = inspect.signature(getattr(eyechart, name)).parameters.values()
        named = [item.name for item in parameters if item.kind in (item.KEYWORD_ONLY, item.POSITIONAL_OR_KEYWORD)]
        functions[name] = [*named, *settings.get(name, ())]
    return functions


def describe_objects():
    objects = interface.create_public_objects()
    attributes = {
        expression: [name for name in dir(instance) if not name.startswith("_") and name not in INTERNAL_ATTRIBUTES]
        for expression, instance in objects.items()
    }
    attributes["RunSettings()"] = eyechart.RunSettings.__struct_fields__
    return {"exports": dir(eyechart), "attributes": attributes, "columns": interface.get_frame_columns(objects)}


def main():
    if "top_p" in eyechart.RunSettings.__struct_fields__:
        raise SystemExit(f"{eyechart.__file__} is not release 0.1.0: put its source first in PYTHONPATH")
    for name in list(os.environ):
        if name.startswith(ENVIRONMENT_PREFIXES):
            del os.environ[name]
    if not INPUTS.exists():
        INPUTS.mkdir()
        with chdir(INPUTS):
            write_inputs()
    write_snapshot("commands", interface.describe_commands)
    write_snapshot("functions", describe_functions)
    write_snapshot("objects", describe_objects)
    write_snapshot("api-store", write_api_store)
    write_snapshot("local-store", lambda: write_store("local-store", **scenarios.LOCAL_SETTINGS))
    write_snapshot("features", write_feature_cache)
    write_snapshot("built", write_builds)
    write_snapshot("benchmark-runs", write_benchmark_runs)
    if not (OUTPUTS / "search").exists():
        with enter_temporary_workspace():
            write_searches()
    for name, observe in scenarios.SCENARIOS.items():
        write_snapshot(f"scenarios/{name}", observe)


if __name__ == "__main__":
    main()
