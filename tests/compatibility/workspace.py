"""Locations of the released data, and access to working directories and reply stores."""

import hashlib
import json
import os
import shutil
import sqlite3
from contextlib import chdir, closing, contextmanager
from pathlib import Path
from unittest import mock

RELEASED = Path(__file__).parents[1] / "released" / "format-1"
INPUTS, OUTPUTS, SNAPSHOTS = RELEASED / "inputs", RELEASED / "outputs", RELEASED / "snapshots"
NEUTRAL_ROOT = "/srv/benchmarks"  # replaces the working directory in stored paths
ENVIRONMENT_PREFIXES = (
    *("OPENAI_", "AZURE_", "GEMINI_", "GOOGLE_", "EYECHART_API_"),
    *("DATA_DIR", "IMAGE_DIR", "RESULTS_DIR", "LMUData"),
)


@contextmanager
def enter_workspace(directory):
    """Copy the input files to `directory`, make it the working directory and put the cache in it."""
    shutil.copytree(INPUTS, directory, dirs_exist_ok=True, copy_function=shutil.copyfile)
    with chdir(directory), mock.patch.dict(os.environ, EYECHART_CACHE=str(Path(directory, "cache"))):
        yield


def restore_output(name, destination=None):
    """Copy a directory that the release wrote into the working directory."""
    return Path(shutil.copytree(OUTPUTS / name, destination or name, dirs_exist_ok=True))


def read_text(path):
    return Path(path).read_text(encoding="utf-8").replace(str(Path.cwd()), NEUTRAL_ROOT)


def read_json(path):
    return json.loads(read_text(path))


def read_json_lines(path):
    return [json.loads(line) for line in read_text(path).splitlines()]


def read_snapshot(name):
    return read_json(SNAPSHOTS / f"{name}.json")


def execute_sql(statement, parameters=()):
    """Run one statement on the reply store of the working directory, and return its rows."""
    with closing(sqlite3.connect("cache/replies.sqlite")) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def read_stored_replies():
    return execute_sql("SELECT model, key, time, reply FROM replies ORDER BY model, key")


def compute_identity_digest(identity):
    """The digest by which the release selects a model's replies and an encoder's features."""
    return hashlib.sha256(json.dumps(identity, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def update_stored_identity(**changes):
    """Set the values of the stored identity that depend on the machine: a server's port or a library's version."""
    [(digest, encoded_identity)] = execute_sql("SELECT digest, identity FROM models")
    identity = json.loads(encoded_identity)
    assert compute_identity_digest(identity) == digest
    assert changes.keys() <= identity.keys()
    identity |= changes
    execute_sql(
        "UPDATE models SET digest = ?, identity = ?", (compute_identity_digest(identity), json.dumps(identity).encode())
    )
