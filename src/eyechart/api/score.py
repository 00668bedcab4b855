"""`eyechart.score`"""

import logging
from typing import Unpack

from eyechart.api.arguments import Paths, flatten_paths
from eyechart.api.keywords import ScoringKeywords
from eyechart.api.result import Result, publish_run
from eyechart.benchmarks.registry import load_benchmark
from eyechart.config.common import ScoringSettings
from eyechart.errors import InputError
from eyechart.runner.lifecycle import RunData
from eyechart.runner.loading import load_runs
from eyechart.runner.run_directory import RunDirectory

logger = logging.getLogger(__name__)


def score(*paths: Paths, **settings: Unpack[ScoringKeywords]) -> Result | list[Result]:
    """Score runs again, without a model, and update the files of each run directory.

    Args:
        paths: Run directories or result files. Files that their benchmark's layout puts in one run are scored together.
        settings: `scorer` replaces the run's scorer. `benchmark` supplies the code of the run's custom benchmark.

    Returns:
        A Result for one run, or a list for several. Raises InputError.
    """
    scoring = ScoringSettings.from_keywords(settings)
    benchmark = scoring.benchmark and load_benchmark(scoring.benchmark)
    runs = load_runs(flatten_paths(paths), benchmark, scoring.scorer, is_rescoring=True)
    if not runs:
        raise InputError("pass at least one run directory or result file")
    results = list(map(_save_run, runs))
    return results[0] if len(results) == 1 else results


def _save_run(run: RunData) -> Result:
    if run.folder and run.manifest:
        run.manifest.complete = run.summary.complete
        try:
            RunDirectory(run.folder).write_results(run.answers, run.summary, run.manifest)
            return publish_run(run)
        except InputError as error:
            logger.warning("The run directory was not updated. %s", error)
    return Result(**vars(run))
