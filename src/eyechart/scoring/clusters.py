"""Clusters by the content of images, for statistics. A dataset's clusters go by path, since sampling reads no image."""

import polars as pl

from eyechart.dataframes import BASE_ID, IS_ORIGINAL


def select_cluster_image(rows: pl.DataFrame, column: str) -> pl.Expr:
    """Return the first item of each list in `column` that is not a reference, or else its first item.

    A reference is an image in more than half of the questions with several images, such as a shared legend.
    """
    images = pl.col(column)
    lists = rows.select(images.filter(images.list.len() > 1).list.unique())[column]
    counts = lists.explode().value_counts()
    references = counts.filter(pl.col("count") > max(len(lists) / 2, 1))[column]
    if references.is_empty():
        return images.list.first()
    others = images.list.filter(~pl.element().is_in(references.implode()))
    return pl.coalesce(others.list.first(), images.list.first())


def propagate_clusters(rows: pl.DataFrame) -> pl.DataFrame:
    """Give the steps of a chain, and a question's variations, the cluster of the first of them."""
    order = (pl.col("variant") != "", "rotation", "step")
    if rows["chain"].null_count() < rows.height:
        first = pl.col("cluster").sort_by(*order).first().over("chain")
        rows = rows.with_columns(cluster=pl.when(pl.col("chain").is_null()).then("cluster").otherwise(first))
    if rows["base"].null_count() < rows.height:
        rows = rows.with_columns(cluster=pl.col("cluster").sort_by(*order).first().over(BASE_ID))
    return rows


def compute_content_clusters(answers: pl.DataFrame) -> pl.Series:
    """Return a hash of each answer's cluster. Clusters that are copies of one image get the same hash."""
    images, digests, cluster = pl.col("images"), pl.col("image_digests"), pl.col("cluster")
    if not answers["image_digests"].list.len().max():
        return answers["cluster"].hash()
    rows = answers.select("id", "base", "chain", "step", "variant", "rotation", cluster, images, digests)
    if (rows["images"].list.len() > 1).any():
        # A reference that was saved once for each question shows only in the digests.
        originals = rows.filter(IS_ORIGINAL)
        own_digest = select_cluster_image(originals, "image_digests")
        is_path_cluster = (cluster == images.list.first()) | (cluster == select_cluster_image(originals, "images"))
        is_reference = is_path_cluster & (own_digest != digests.list.first())
        if rows.select(is_reference.any()).item():
            rows = propagate_clusters(
                rows.with_columns(cluster=pl.when(is_reference).then(own_digest).otherwise(cluster))
            )
    files = rows.filter(images.list.len() == digests.list.len(), digests.list.len() > 0).select(images, digests)
    files = files.explode("images", "image_digests").select(pl.all().hash()).unique("images")
    return rows.select(cluster.hash().replace(files["images"], files["image_digests"]))["cluster"]
