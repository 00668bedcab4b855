"""Build, run and diagnose benchmarks for vision-language models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eyechart.api.audit import audit as audit
    from eyechart.api.build import build as build
    from eyechart.api.compare import compare as compare
    from eyechart.api.encoder_evaluation import probe as probe
    from eyechart.api.encoder_evaluation import retrieve as retrieve
    from eyechart.api.export import export as export
    from eyechart.api.report import report as report
    from eyechart.api.result import Plan as Plan
    from eyechart.api.result import Result as Result
    from eyechart.api.run import demo as demo
    from eyechart.api.run import run as run
    from eyechart.api.score import score as score
    from eyechart.api.synthesize import synthesize as synthesize
    from eyechart.benchmarks.base import Benchmark as Benchmark
    from eyechart.config.run import RunSettings as RunSettings
    from eyechart.errors import EyechartError as EyechartError
    from eyechart.errors import InputError as InputError
    from eyechart.errors import ModelError as ModelError
    from eyechart.estimates import Estimate as Estimate
    from eyechart.estimates import MetricReport as MetricReport
    from eyechart.estimates import ResultTable as ResultTable
    from eyechart.media.images import load_image as load_image
    from eyechart.models.custom import Model as Model
    from eyechart.scoring.metrics.base import Metric as Metric
    from eyechart.scoring.scorers.base import Scorer as Scorer
    from eyechart.scoring.scorers.base import ScoringContext as ScoringContext
    from eyechart.types import Answer as Answer
    from eyechart.types import ImageRef as ImageRef
    from eyechart.types import Question as Question
    from eyechart.types import Reply as Reply
    from eyechart.types import Request as Request
    from eyechart.types import Score as Score

# Each name is imported on first use, so that `eyechart --help` does not load the libraries behind it.
_MODULES = {
    **{name: f"api.{name}" for name in ("score", "compare", "report", "export", "audit", "build", "synthesize")},
    **dict.fromkeys(("run", "demo"), "api.run"),
    **dict.fromkeys(("probe", "retrieve"), "api.encoder_evaluation"),
    **dict.fromkeys(("Plan", "Result"), "api.result"),
    **dict.fromkeys(("EyechartError", "InputError", "ModelError"), "errors"),
    **dict.fromkeys(("Answer", "ImageRef", "Question", "Reply", "Request", "Score"), "types"),
    **dict.fromkeys(("Scorer", "ScoringContext"), "scoring.scorers.base"),
    "Benchmark": "benchmarks.base",
    **dict.fromkeys(("Estimate", "MetricReport", "ResultTable"), "estimates"),
    "Metric": "scoring.metrics.base",
    "Model": "models.custom",
    "RunSettings": "config.run",
    "load_image": "media.images",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'eyechart' has no attribute {name!r}")
    return getattr(importlib.import_module(f"eyechart.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_MODULES)
