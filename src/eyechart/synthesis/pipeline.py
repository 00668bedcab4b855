"""Opens the models, searches every image and writes the output directory."""

import logging
from collections.abc import Sequence
from pathlib import Path

from eyechart.cancellation import cancel_on_interrupt
from eyechart.config.synthesis import SynthesisSettings
from eyechart.errors import format_list
from eyechart.models.registry import AnyModel
from eyechart.models.session import ModelSession
from eyechart.synthesis.config import SearchConfig
from eyechart.synthesis.input_images import collect_images, list_excluded_images, require_confined_lists
from eyechart.synthesis.model_roles import has_remote_model, open_model_roles
from eyechart.synthesis.output_directory import SynthesisDirectory, SynthesisManifest
from eyechart.synthesis.outputs import write_outputs
from eyechart.synthesis.report import write_report
from eyechart.synthesis.scheduler import SearchScheduler

logger = logging.getLogger(__name__)


def run_synthesis(
    sources: Sequence[str | Path], generator: AnyModel, output_directory: Path, settings: SynthesisSettings
) -> SynthesisManifest:
    """Start or resume the search of the images in `sources`."""
    config = SearchConfig.from_settings(settings).resolve_values()
    directory = SynthesisDirectory(output_directory, len(config.levels))
    excluded_paths = list_excluded_images(settings)
    if has_remote_model(generator, settings):
        require_confined_lists(sources, settings.allow_images)
    with ModelSession(settings.max_cost) as session:
        roles = open_model_roles(session, generator, settings)
        images = collect_images(sources, excluded_paths, config, session.store)
        manifest = SynthesisManifest(
            generator=roles["generator"].client.name,
            judge=roles["judge"].client.name,
            identities={role: handle.client.identity for role, handle in roles.items()},
            recipe=config,
            thumbnails=settings.thumbnails,
            left_out=images.skipped,
        )
        with directory.acquire(manifest):
            scheduler = SearchScheduler(directory, config, session, roles)
            max_call_count = len(images.usable) * config.budget
            with cancel_on_interrupt(session.cancellation), session.show_progress(max_call_count, "calls"):
                scheduler.run_searches(images.usable)
            session.raise_if_failed()
            manifest.failed = dict(sorted((images.failed | scheduler.errors).items()))
            manifest.without_chain = sorted(scheduler.paths_without_chain)
            manifest.unfinished = scheduler.unfinished_count
            manifest.stopped = session.cancellation.reason if manifest.unfinished else None
            write_outputs(directory, images.usable, manifest)
            manifest.complete = any(manifest.chains.values()) and not (manifest.failed or manifest.unfinished)
            write_report(directory, images.usable, manifest)
            directory.write_manifest(manifest)
    _log_warnings(manifest)
    session.log_cost()
    return manifest


def _log_warnings(manifest: SynthesisManifest) -> None:
    for title, items in (
        ("Images skipped", [f"{path} ({reason})" for path, reason in manifest.left_out.items()]),
        ("Images that failed", [f"{path} ({error})" for path, error in manifest.failed.items()]),
        ("Images without a complete chain", manifest.without_chain),
    ):
        if items:
            logger.warning("%s (%s): %s.", title, f"{len(items):,}", format_list(items, 3))
    if manifest.stopped:
        reason = manifest.stopped.rstrip(".")
        logger.warning("Stopped with %s images unfinished: %s.", f"{manifest.unfinished:,}", reason)
    elif manifest.steps.get("rejected") and not any(manifest.chains.values()):
        logger.warning("report.html shows why steps were rejected. Try another --judge or a lower --acceptance.")
    elif manifest.chains["train"] and not manifest.chains["test"] and manifest.recipe.test_share:
        logger.warning("No held-out image has a chain, so benchmark.jsonl is empty.")
