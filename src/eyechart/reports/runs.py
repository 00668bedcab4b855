"""The names and settings under which comparisons and reports show runs."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from eyechart.benchmarks.base import ScoredRun
from eyechart.benchmarks.registry import select_builtin_benchmarks
from eyechart.config.fields import Role
from eyechart.config.run import RunSettings
from eyechart.runner.lifecycle import RunData
from eyechart.runner.run_directory import RunManifest


def name_runs(runs: Sequence[RunData]) -> list[ScoredRun]:
    """Return the runs with unique names, and with the settings that can change a reply."""
    scored_runs = []
    for name, run in zip(_select_names(runs), runs, strict=True):
        benchmarks = run.benchmarks or select_builtin_benchmarks(run.answers["format"].unique())
        settings = _get_effective_settings(run.manifest) if run.manifest else None
        scored_runs.append(ScoredRun(name, run.summary, run.answers, benchmarks, settings))
    return scored_runs


def _get_effective_settings(manifest: RunManifest) -> dict[str, Any]:
    ignored_names = {name for name, spec in RunSettings.get_specs().items() if spec.role is Role.EXECUTION}
    settings = {name: value for name, value in manifest.settings.items() if name not in ignored_names}
    # The values that were used count, not those that were requested.
    settings.pop("dtype", None)
    settings |= {name: manifest.identity[name] for name in ("dtype", "transformers") if name in manifest.identity}
    settings["revision"] = manifest.revision or ", ".join(manifest.served_by) or manifest.identity.get("version")
    return settings


def _select_names(runs: Sequence[RunData]) -> list[str]:
    """Return the shortest names that are unique: the models, the run directories, or both."""
    models = [re.split(r"[/\\]", run.summary.model.rstrip("/\\"))[-1] for run in runs]
    directories = [run.folder.resolve().name if run.folder else "result file" for run in runs]
    counts = Counter(models)
    candidates = (
        models,
        directories if len(counts) == 1 else models,
        [f"{model} ({name})" if counts[model] > 1 else model for model, name in zip(models, directories, strict=True)],
        [f"{model} ({number})" for number, model in enumerate(models, start=1)],
    )
    return next(names for names in candidates if len(set(names)) == len(names))
