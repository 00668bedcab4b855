"""The original questions, with the rows that `--circular`, `--blind`, `--corrupt` and `--hint` add."""

from collections.abc import Mapping, Sequence

import polars as pl

from eyechart.config.common import EvaluationSettings
from eyechart.config.run import RunSettings
from eyechart.dataframes import BASE_ID
from eyechart.errors import InputError, SettingError
from eyechart.media.corruptions import has_masked_corruption, parse_corruptions
from eyechart.runner.hints import add_hints
from eyechart.runner.rotations import rotate_options
from eyechart.types import IMAGE_PLACEHOLDER


def uses_masks(settings: EvaluationSettings) -> bool:
    """Whether a corruption needs masks. Raises InputError for an invalid --corrupt or an unused --masks."""
    has_masks = any(map(has_masked_corruption, parse_corruptions(settings.corrupt).values()))
    if settings.masks and not has_masks:
        raise SettingError("--masks applies only with --corrupt background, hue or saturation")
    return has_masks


def apply_variations(
    questions: pl.DataFrame, settings: RunSettings, vocabularies: Mapping[str, Sequence[str]]
) -> pl.DataFrame:
    """A corrupted row differs only in its `variant`, which names the corruptions that its request will carry."""
    base_rows = questions
    if settings.circular:
        base_rows = pl.concat([questions, rotate_options(questions, context_mode=settings.context_mode)])
    variants = dict.fromkeys(parse_corruptions(settings.corrupt), base_rows)
    if settings.hint:
        variants["hint"] = add_hints(base_rows, vocabularies, settings.seed, settings.hint_text)
    if settings.blind:
        variants["blind"] = remove_images(base_rows)
    variant_frames = [
        rows.with_columns(id=pl.col("id") + f"@{name}", base=BASE_ID, variant=pl.lit(name))
        for name, rows in variants.items()
    ]
    rows = pl.concat([base_rows, *variant_frames])
    if rows.height > questions.height:
        _validate_new_ids(questions["id"], rows["id"][questions.height :])
    return rows


def _validate_new_ids(original_ids: pl.Series, new_ids: pl.Series) -> None:
    ambiguous_ids = original_ids.filter(original_ids.str.contains("@"))
    duplicates = new_ids.filter(new_ids.is_in(ambiguous_ids.implode())) if len(ambiguous_ids) else ambiguous_ids
    if len(duplicates):
        message = f"the id {duplicates[0]!r} is also that of another question's variation; rename it"
        raise InputError(message, code="duplicate_id")


def remove_images(questions: pl.DataFrame) -> pl.DataFrame:
    prompt = pl.col("prompt").str.replace_all(IMAGE_PLACEHOLDER, "", literal=True)
    return questions.with_columns(images=pl.lit([], pl.List(pl.String)), prompt=prompt)
