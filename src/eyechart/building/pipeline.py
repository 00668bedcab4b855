"""The steps of a build: read the source, select images, translate, and write the questions."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from eyechart.benchmarks.read_options import make_read_options
from eyechart.building.catalogue import read_catalogue
from eyechart.building.config import BuildConfig
from eyechart.building.entities import FieldParser, SourceData, resolve_languages, unify_spellings
from eyechart.building.field_values import ValueRegistry
from eyechart.building.generator import SKIP_EXPLANATIONS, QuestionGenerator, TaskStatistics
from eyechart.building.hard_negatives import rank_by_embedding
from eyechart.building.image_files import ImageSelection, copy_images, select_images
from eyechart.building.labeled_images import read_labeled_images
from eyechart.building.output_directory import (
    MANIFEST_NAME,
    BuildDirectory,
    BuildManifest,
    list_files,
    require_sources_outside,
)
from eyechart.building.recipes.detection import resolve_recipe
from eyechart.building.recipes.registry import WRITERS
from eyechart.building.translation import fill_missing_languages
from eyechart.building.writer import NativeWriter
from eyechart.config.build import BuildSettings
from eyechart.datasets.splits import find_split_directories
from eyechart.errors import InputError, SettingError
from eyechart.files import make_absolute, write_json
from eyechart.media.special_files import reject_special_file

logger = logging.getLogger(__name__)


def build_benchmark(source: Path, output_directory: Path, settings: BuildSettings) -> tuple[BuildManifest, Path | None]:
    """Return the new manifest, and the --images value that `run` needs, if any. Both paths must be absolute."""
    if settings.format not in WRITERS:
        raise SettingError(f"--format must be one of {', '.join(WRITERS)}, not {settings.format!r}")
    reject_special_file(source)
    source, recipe = resolve_recipe(source, settings.recipe)
    directory = BuildDirectory(output_directory)
    previous_entries = directory.list_previous_entries(settings.overwrite)
    languages = resolve_languages(settings.lang, recipe)
    data = _read_source(source, output_directory, recipe, languages, settings)
    unify_spellings(data.entities)
    require_sources_outside(previous_entries, data.image_names)
    images = select_images(data, settings)
    translator, translations = fill_missing_languages(data, languages, settings) if settings.translate else (None, {})

    with directory.stage_entries(previous_entries) as staging_directory:
        split_directories = [] if recipe.catalogue else find_split_directories(source)
        writer = WRITERS[settings.format](
            directory=staging_directory,
            dataset=(split_directories[0] if split_directories else source).stem,
            entity_tag=recipe.entity_tag,
            languages=languages,
            translated_texts={language: set(texts.values()) for language, texts in translations.items()},
        )
        _assign_image_names(writer, data, images, output_directory)
        statistics = _write_tasks(writer, data, ValueRegistry(languages, recipe), settings)
        question_files = list_files(staging_directory)
        copied_names = writer.image_names if images.hashed_names else {}
        copy_images(copied_names, staging_directory / writer.image_root, use_links=settings.photos == "link")
        encoder = settings.hard
        manifest = BuildManifest(
            format=settings.format,
            seed=settings.seed,
            languages=languages,
            total=sum(task.questions for task in statistics) * len(languages),
            tasks=statistics,
            encoder=encoder and (str(encoder) if isinstance(encoder, str | Path) else type(encoder).__name__),
            translator=translator,
            machine_translations=translations,
            photos_left_out=images.excluded_names,
            photos={name: data.image_names[path] for path, name in copied_names.items()},
            entries=sorted(path.name for path in staging_directory.iterdir()),
            files=question_files,
        )
        write_json(staging_directory / MANIFEST_NAME, manifest)
    if not images.has_files:
        return manifest, Path("DIR")  # a placeholder, since the location is unknown
    return manifest, output_directory if writer.needs_images_flag else None


def _read_source(
    source: Path, output_directory: Path, recipe: BuildConfig, languages: Sequence[str], settings: BuildSettings
) -> SourceData:
    options = make_read_options(settings)
    parser = FieldParser(recipe, languages, options.encoding)
    tables = [make_absolute(path) if path else None for path in (settings.taxonomy, settings.attributes)]
    if recipe.catalogue:
        if any(tables):
            raise SettingError("--taxonomy and --attributes are for labeled images; a catalogue has them as columns")
        return read_catalogue(source, recipe, parser, options.get_image_directory(source.stem))
    if output_directory.is_relative_to(source) and not find_split_directories(source):
        message = "--out is inside the source and would become a class; use another directory"
        raise InputError.from_location(output_directory, None, message, "output_conflict")
    return read_labeled_images(source, recipe, parser, options, *tables)


def _assign_image_names(writer: NativeWriter, data: SourceData, images: ImageSelection, output_directory: Path) -> None:
    image_root = output_directory / writer.image_root
    for entity in data.entities:
        for path in entity.image_paths:
            if images.hashed_names:
                writer.image_names[path] = writer.make_image_name(entity, images.hashed_names[path])
            elif images.has_files:
                writer.image_names[path] = os.path.relpath(path, image_root)
            else:
                writer.image_names[path] = data.image_names[path]


def _write_tasks(
    writer: NativeWriter, data: SourceData, registry: ValueRegistry, settings: BuildSettings
) -> list[TaskStatistics]:
    statistics = []
    for task in data.tasks:
        for language in writer.languages:
            if not task.get_templates(language):
                hint = f"add ask.{language} to the recipe or use --translate MODEL"
                raise InputError(f"the task {task.name} has no template in {language}; {hint}")
        if not writer.prepare_task(task):
            logger.warning("The format does not support the %s questions of %s.", task.kind, task.name)
            continue
        generator = QuestionGenerator(task, data.entities, registry, settings.seed)
        if settings.hard and task.kind not in ("short", "pair") and task.field_type != "attribute":
            from eyechart.encoders.features import embed_images

            rank_by_embedding(generator.sampler, partial(embed_images, settings.hard))
        writer.write_questions(task, generator.iter_questions())
        statistics.append(generator.get_statistics())
    if not any(task.questions for task in statistics):
        reasons = sorted({reason for task in statistics for reason in task.skipped})
        details = "; ".join(f"{reason} ({SKIP_EXPLANATIONS[reason]})" for reason in reasons)
        raise InputError(f"no question was generated: {details or 'the format supports no task'}", code="no_questions")
    return statistics
