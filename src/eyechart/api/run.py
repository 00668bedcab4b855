"""`eyechart.run` and `eyechart.demo`"""

from pathlib import Path
from typing import Literal, Unpack, overload

from eyechart.api.arguments import Paths, flatten_paths
from eyechart.api.keywords import RunKeywords
from eyechart.api.result import Plan, Result, publish_run
from eyechart.benchmarks.base import Benchmark
from eyechart.models.registry import AnyModel
from eyechart.runner.evaluation import Evaluation
from eyechart.runner.lifecycle import RunRecorder

DEMO_BENCHMARK = Path(__file__).parent.parent / "demo_data" / "demo.jsonl"
DEMO_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_Source = Paths | Benchmark
_Out = str | Path | None


@overload
def run(
    *paths: _Source, model: AnyModel, out: _Out = None, dry_run: Literal[True], **settings: Unpack[RunKeywords]
) -> Plan: ...
@overload
def run(
    *paths: _Source, model: AnyModel, out: _Out = None, dry_run: Literal[False] = False, **settings: Unpack[RunKeywords]
) -> Result: ...
def run(
    *paths: _Source, model: AnyModel, out: _Out = None, dry_run: bool = False, **settings: Unpack[RunKeywords]
) -> Result | Plan:
    """Evaluate a model on benchmarks and write a run directory. Replies are stored, so calling it again resumes.

    Args:
        paths: Files, directories, `hf:owner/name`, or benchmarks with a `source`, as objects or by name.
        model: A Hub id, a directory, `openai:MODEL`, `azure:DEPLOYMENT`, `gemini:MODEL`, `package.module:Class`
            or an object with `version` and `generate`.
        out: The run directory. Default: one under `runs/`, named for the benchmark and the model.
        dry_run: Call no model, and return a Plan with the first requests and the count of calls.
        settings: The flags of `eyechart run` (see `eyechart.RunSettings`), such as `limit=50` or `images="photos"`.

    Returns:
        The Result. If some requests failed, its summary is not `complete`.

    Raises:
        InputError: A file or a setting is invalid.
        ModelError: The model gave no reply at all.
    """
    evaluation = Evaluation(flatten_paths(paths), model, settings)
    if dry_run:
        return Plan(*evaluation.plan_requests())
    with RunRecorder(out) as recorder:
        answers = evaluation.generate_answers(recorder)
    del evaluation  # frees the questions before the summary needs memory
    return publish_run(recorder.finalize_run(answers))


def demo(out: str | Path | None = None) -> Result:
    """Run the bundled benchmark on a small local model, which is downloaded once (0.5 GB). `out` is as in `run`."""
    return run(DEMO_BENCHMARK, model=DEMO_MODEL, out=out, processor={"do_image_splitting": False}, max_tokens=64)
