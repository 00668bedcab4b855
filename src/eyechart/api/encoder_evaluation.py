"""`eyechart.probe` and `eyechart.retrieve`"""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Unpack

from eyechart.api.arguments import Paths, flatten_paths
from eyechart.api.keywords import EncoderKeywords, RetrievalKeywords
from eyechart.api.result import Result, publish_run
from eyechart.benchmarks.read_options import make_read_options
from eyechart.benchmarks.registry import select_builtin_benchmarks
from eyechart.config.encoder import EncoderSettings, RetrievalSettings
from eyechart.config.model import ModelSettings
from eyechart.dataframes import to_frame
from eyechart.datasets.splits import read_splits
from eyechart.encoders.executors import open_executor
from eyechart.encoders.spec import Encoder, require_local_extra
from eyechart.files import compute_digest
from eyechart.runner.lifecycle import RunRecorder
from eyechart.runner.scoring import AnswerScorer
from eyechart.runner.variations import uses_masks
from eyechart.storage.reply_store import ReplyStore
from eyechart.types import Answer


def probe(
    *directories: Paths, model: str | Path | Encoder, out: str | Path | None = None, **settings: Unpack[EncoderKeywords]
) -> Result:
    """Fit a linear head on a frozen encoder's features, evaluate it on the test images and write a run directory.

    Features are cached as they are computed, so calling it again resumes. Raises InputError or ModelError.

    Args:
        directories: Each has split files or a subdirectory per class. Several make one probe over all their classes.
        model: A Hub id, a directory, `timm:NAME`, `open_clip:ARCHITECTURE/TAG` or an object with `encode`.
        out: The run directory. Default: one under `runs/`.
        settings: The flags of `eyechart probe`, such as `shots=5` or `pgd=[1, 4]`.
    """
    return _evaluate_encoder("probe", flatten_paths(directories), model, out, EncoderSettings.from_keywords(settings))


def retrieve(
    folder: str | Path,
    *,
    model: str | Path | Encoder,
    out: str | Path | None = None,
    **settings: Unpack[RetrievalKeywords],
) -> Result:
    """Rank all train images for each test image by an encoder's features, and write a run directory.

    The arguments are those of `eyechart.probe`, with which it shares the feature cache, for one directory.
    """
    encoder_settings = EncoderSettings.from_settings(RetrievalSettings.from_keywords(settings))
    return _evaluate_encoder("retrieval", [folder], model, out, encoder_settings)


def _evaluate_encoder(
    task: str,
    directories: Sequence[str | Path],
    model: str | Path | Encoder,
    out: str | Path | None,
    settings: EncoderSettings,
) -> Result:
    """`task` is the name of the benchmark: `probe` or `retrieval`."""
    uses_masks(settings)
    require_local_extra("Evaluating an encoder")
    benchmarks = select_builtin_benchmarks([task])
    with RunRecorder(out) as recorder, ExitStack() as stack:
        splits = read_splits(directories, make_read_options(settings))
        from eyechart.encoders.evaluation import EncoderEvaluation
        from eyechart.encoders.linear_probe import compute_probe_answers
        from eyechart.encoders.retrieval import compute_retrieval_answers

        with ReplyStore() as store:
            executor = open_executor(model, ModelSettings.from_settings(settings), store, settings.get_worker_config())
            stack.enter_context(closing(executor))
            evaluation = EncoderEvaluation(task, splits, executor, settings, store)
        spec = executor.spec
        head = settings.features or ("zero-shot" if settings.zero_shot else None)
        file_digests = [(file.name, file.sha256) for file in splits.files]
        recorder.start_run(
            benchmarks,
            {},
            evaluation.digests,
            model=f"{spec.name} ({head})" if head else spec.name,
            identity=spec.identity,
            settings={"task": task} | settings.to_manifest_dict(),
            inputs=splits.files,
            fingerprint=compute_digest([task, file_digests, spec.identity, settings.get_fingerprint_fields()]),
            clusters=splits.test.height,
            clusters_asked=evaluation.test.height,
        )
        compute_answers = compute_probe_answers if task == "probe" else compute_retrieval_answers
        answers = to_frame(AnswerScorer(benchmarks, {}).iter_scored(compute_answers(evaluation)), Answer)
    return publish_run(recorder.finalize_run(answers))
