"""Reduce output files to the data that must not change, and compare that with a snapshot."""

import csv
import hashlib
import json
import math
from collections import defaultdict
from pathlib import Path

import fastexcel

from compatibility.stubs import compute_hash
from compatibility.workspace import NEUTRAL_ROOT, execute_sql, read_json, read_json_lines, read_text

ANY = "*"  # in a snapshot: the key must exist, with any value
TOLERANCE = 1e-9
UNPINNED_KEYS = {"notes", "note", "message", "examples", "error", "stopped", "libraries", "started", "fresh_since"}


def normalize_json(value):
    """Replace prose, times and versions by ANY, and reduce each table to its numeric cells."""
    if isinstance(value, float):
        return round(value, 11)
    if isinstance(value, list | tuple):
        return [normalize_json(item) for item in value]
    if isinstance(value, str):
        return value.replace(str(Path.cwd()), NEUTRAL_ROOT)
    if not isinstance(value, dict):
        return value
    if {"title", "columns", "rows"} <= value.keys():
        rows = [[cell for cell in row if not isinstance(cell, str)] for row in value["rows"]]
        value = dict.fromkeys(value, ANY) | {"rows": rows}
    return {key: ANY if key in UNPINNED_KEYS else normalize_json(item) for key, item in value.items()}


def iter_leaves(value, path=""):
    """Yield the dotted key and the value of each scalar, including those of JSON objects stored as text."""
    if isinstance(value, str) and value.startswith('{"'):
        value = json.loads(value)
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from iter_leaves(ANY if key in UNPINNED_KEYS else item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value:
        for item in value:
            yield from iter_leaves(item, path)
    else:
        yield path, normalize_json(value)


def digest_columns(rows, *, pin_floats=True):
    """The row count and a digest for each key, so that a difference names its key and new keys are allowed."""
    columns = defaultdict(list)
    for index, row in enumerate(rows):
        for key, value in iter_leaves(row):
            if isinstance(value, float):
                value = round(value, 9) if pin_floats else ANY
            columns[key].append((index, value))
    digests = {
        key: ANY if all(value in (ANY, {}) for _, value in cells) else compute_hash(cells)[:8]
        for key, cells in columns.items()
    }
    return {"row_count": len(rows), "columns": digests}


def digest_file(path):
    match path.suffix:
        case ".jsonl":
            return digest_columns(read_json_lines(path))
        case ".json":
            content = read_json(path)
            return digest_columns(content if isinstance(content, list) else [content])
        case ".csv":
            return digest_columns(list(csv.DictReader(read_text(path).splitlines(keepends=True))))
        case ".xlsx":
            return digest_columns(fastexcel.read_excel(path).load_sheet(0).to_polars().to_dicts())
    return ANY


def digest_directory(directory):
    """A digest of each data file by its relative path, and one of all images with their paths."""
    paths = {path.relative_to(directory).as_posix(): path for path in Path(directory).rglob("*") if path.is_file()}
    image_names = sorted(name for name in paths if name.endswith((".png", ".jpg")))
    images = [(name, hashlib.sha256(paths.pop(name).read_bytes()).hexdigest()) for name in image_names]
    return {name: digest_file(paths[name]) for name in sorted(paths)} | {"images": compute_hash(images)[:8]}


def observe_run(directory, *, pin_floats=True):
    """`pin_floats=False` omits the float32 outputs in answers.jsonl, whose last digits depend on the CPU."""
    directory = Path(directory)
    return {
        "files": {path.name: ANY for path in sorted(directory.iterdir())},
        "run.json": normalize_json(read_json(directory / "run.json")),
        "summary.json": normalize_json(read_json(directory / "summary.json")),
        "names.json": compute_hash(sorted(read_json(directory / "names.json").items()))[:8],
        "answers.jsonl": digest_columns(read_json_lines(directory / "answers.jsonl"), pin_floats=pin_floats),
    }


def observe_comparison(content):
    pairs = [pair | {"questions": digest_columns(pair["questions"])} for pair in content["disagreements"]]
    return normalize_json(content | {"disagreements": pairs})


def digest_request_keys():
    """The count and the digest of the keys in the reply store. They hash prompts, images and decoding settings."""
    keys = [key.hex() for (key,) in execute_sql("SELECT key FROM replies ORDER BY key")]
    return [len(keys), compute_hash(keys)[:16]]


def iter_differences(actual, expected, path=""):
    """Yield each part of `expected` that `actual` lacks. It may have more keys and tables, and reorder the tables."""
    if expected == ANY:
        return
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in actual:
                yield from iter_differences(actual[key], value, f"{path}/{key}")
            else:
                yield f"{path}/{key}: missing"
    elif path.endswith("/tables"):
        for index, table in enumerate(expected):
            if all(any(iter_differences(candidate, table)) for candidate in actual):
                yield f"{path}/{index}: no table has the numeric cells {table['rows']}"
    elif isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            yield from iter_differences(actual_item, expected_item, f"{path}/{index}")
    elif not is_equal(actual, expected):
        yield f"{path}: expected {expected!r}, got {actual!r}"


def is_equal(actual, expected):
    if type(expected) is float and type(actual) in (int, float):
        return math.isclose(actual, expected, rel_tol=0, abs_tol=TOLERANCE)
    return type(actual) is type(expected) and actual == expected


def assert_superset(actual, expected):
    __tracebackhide__ = True
    differences = list(iter_differences(json.loads(json.dumps(actual)), expected))
    assert not differences, "\n".join([f"{len(differences)} differences from the release:", *differences[:40]])
