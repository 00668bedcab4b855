"""The order in which questions are sampled and sent, and the digests of their images."""

import hashlib
import os

import polars as pl

from eyechart.dataframes import BASE_ID
from eyechart.errors import InputError
from eyechart.files import compute_digest, get_cache_directory, write_atomically
from eyechart.media.special_files import reject_special_file
from eyechart.runner.request_factory import RequestFactory
from eyechart.storage.reply_store import ReplyStore

_MAX_LISTED_PATHS = 200


def shuffle_clusters(questions: pl.DataFrame, seed: int) -> list[str]:
    """Return the clusters in a seeded random order that does not depend on the location of the files."""
    clusters = questions["cluster"].unique().to_list()
    paths = [cluster for cluster in clusters if cluster.startswith(os.sep)]
    root = os.path.commonpath(paths) if paths else ""
    return sorted(clusters, key=lambda name: hashlib.sha256(f"{seed} {name.removeprefix(root)}".encode()).digest())


def list_images(questions: pl.DataFrame) -> list[str]:
    return questions["images"].explode().drop_nulls().unique().sort().to_list()


def compute_image_digests(questions: pl.DataFrame, store: ReplyStore) -> dict[str, str]:
    """Return the digest of each image by its path. Raises InputError with a list of the missing images."""
    paths = list_images(questions)
    digests = store.get_file_digests(paths)
    missing_paths = [path for path in paths if path not in digests]
    if not missing_paths:
        return digests
    for path in missing_paths:
        reject_special_file(path)
    lines = missing_paths
    if len(missing_paths) > _MAX_LISTED_PATHS:
        list_path = get_cache_directory() / f"missing-{compute_digest(missing_paths)[:8]}.txt"
        with write_atomically(list_path) as temporary_path:
            temporary_path.write_text("\n".join(missing_paths) + "\n", encoding="utf-8")
        lines = [*missing_paths[:10], f"and the rest, all listed in {list_path}"]
    hint = "Is each a regular file, with a path relative to --images?"
    heading = f"Missing images: {len(missing_paths):,} of {len(paths):,}. {hint}"
    raise InputError("\n  ".join([heading, *lines]), code="not_found")


def order_by_image(questions: pl.DataFrame, factory: RequestFactory) -> pl.DataFrame:
    """Return each `row` index in the order to send it, and whether it `is_new_image`.

    An image's corrupted forms follow it. Blind rows come last, sorted by text, so that equal requests are adjacent.
    """
    paths = pl.Series(list(factory.digests), dtype=pl.String)
    digests = pl.Series(list(factory.digests.values()), dtype=pl.String)
    image_paths = (pl.col("cluster"), pl.col("images").list.first())
    digest = pl.coalesce(*(path.replace_strict(paths, digests, default=None) for path in image_paths), "cluster")
    variant = pl.col("variant")
    corruption = pl.when(variant.is_in(list(factory.corruptions))).then(variant).otherwise(pl.lit(""))
    rows = questions.select("chain", is_blind=variant == "blind", image=digest, corruption=corruption)
    rows = rows.with_row_index("row").with_columns(base_row="row")
    if questions["base"].null_count() < questions.height:  # a rotation of image options starts with another image
        rows = rows.with_columns(base_row=pl.col("row").min().over(questions.select(BASE_ID).to_series()))
        rows = rows.with_columns(pl.col("image").gather("base_row"))
    if rows["is_blind"].any():
        text = questions.select(pl.col("prompt") + pl.col("options").list.join("\n").fill_null("")).to_series()
        rows = rows.with_columns(image=pl.when("is_blind").then(text).otherwise("image"))
    image = pl.when(pl.col("chain").is_null()).then("image").otherwise(pl.col("image").min().over("chain", "is_blind"))
    rows = rows.with_columns(image=image).sort("is_blind", "image", "corruption", "chain", "base_row", "row")
    changes = [pl.col(name).ne_missing(pl.col(name).shift()) for name in ("image", "corruption")]
    return rows.select("row", is_new_image=pl.any_horizontal(changes))
