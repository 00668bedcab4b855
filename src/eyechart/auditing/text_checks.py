"""Checks for duplicate options, duplicate questions and HTML entities."""

from collections.abc import Iterator

import polars as pl

from eyechart.auditing.issues import AuditIssue, make_issues
from eyechart.building.text_similarity import HTML_ENTITY, STOP_WORDS, compute_signature, is_equivalent, unescape_html
from eyechart.types import IMAGE_PLACEHOLDER, OPTION_PLACEHOLDER

_MAX_PAIRS = 100_000  # compared word by word; with more, a prefilter selects them
_MIN_PREFILTER_OVERLAP = 0.7


def check_duplicate_options(questions: pl.DataFrame) -> Iterator[AuditIssue]:
    options = questions.select("options").with_row_index().explode("options").drop_nulls()
    texts = options.select(text=pl.col("options").unique(maintain_order=True)).with_row_index("right")
    codes = options.join(texts, left_on="options", right_on="text", maintain_order="left").select("index", "right")
    max_option_count = questions.select(pl.col("options").list.len().max()).item() or 0
    # A question's options are adjacent rows, so shifting by each offset gives every pair once.
    pairs = pl.concat(
        codes.with_columns(left=pl.col("right").shift(offset)).filter(pl.col("index") == pl.col("index").shift(offset))
        for offset in range(1, max(max_option_count, 2))
    )

    def format_pairs(matches: pl.DataFrame) -> pl.DataFrame:
        matches = matches.sort("index").unique("index", keep="first", maintain_order=True)
        left, right = (texts["text"].gather(matches[side]) for side in ("left", "right"))
        return questions[matches["index"]].select("group", example=pl.format('{}: "{}" and "{}"', "id", left, right))

    is_equal = pl.col("left") == pl.col("right")
    duplicates = format_pairs(pairs.filter(is_equal))
    yield from make_issues(duplicates, "fault", "repeated_option", "questions with a duplicate option")
    pairs = pairs.filter(~is_equal, ~questions["has_image_options"].gather(pairs["index"]))
    candidates = pairs.select("left", "right").unique(maintain_order=True)
    if candidates.height > _MAX_PAIRS:
        candidates = candidates.filter(_prefilter_pairs(texts["text"], candidates))
    description = "questions with nearly equal options"
    if candidates.height > _MAX_PAIRS:
        description += f" (in the first {_MAX_PAIRS:,} candidate pairs)"
        candidates = candidates.head(_MAX_PAIRS)
    signatures = (map(compute_signature, texts["text"].gather(candidates[side])) for side in ("right", "left"))
    similar = candidates.filter(pl.Series(list(map(is_equivalent, *signatures, strict=True)), dtype=pl.Boolean))
    similar = format_pairs(pairs.join(similar, on=["left", "right"], maintain_order="left"))
    yield from make_issues(similar, "warning", "near_equal_options", description)


def _prefilter_pairs(texts: pl.Series, pairs: pl.DataFrame) -> pl.Series:
    """Return a mask of the pairs with the same letters, or with the same digits and mostly the same word prefixes."""
    text, word = pl.col("text").str.to_lowercase(), pl.element()
    bit = pl.lit(2, pl.UInt64).pow((word.str.slice(0, 3).hash() % 64).cast(pl.UInt32))
    bits = text.str.extract_all(r"\p{Han}|[\w&&\P{Han}]+").list.eval(pl.when(~word.is_in(STOP_WORDS)).then(bit))
    features = pl.concat(
        chunk.select(
            digits=text.str.replace_all(r"\D+", "").hash(),
            letters=text.str.replace_all(r"\W+", "").hash(),
            words=bits.list.unique().list.sum(),
        )
        for chunk in texts.to_frame("text").iter_slices(200_000)
    )
    left, right = features[pairs["left"]], features[pairs["right"]]
    shared_count = (left["words"] & right["words"]).bitwise_count_ones()
    has_overlap = shared_count >= (left["words"] | right["words"]).bitwise_count_ones() * _MIN_PREFILTER_OVERLAP
    return (left["letters"] == right["letters"]) | ((left["digits"] == right["digits"]) & has_overlap)


def check_duplicate_questions(questions: pl.DataFrame) -> Iterator[AuditIssue]:
    """Duplicates have the same images, prompt and options, with the options in any order."""
    images = pl.when("has_image_options").then(pl.col("images").list.sort()).otherwise("images")
    key = pl.concat_str(images.list.join("\n"), "prompt", pl.col("options").list.sort().list.join("\n")).hash()
    rows = questions.select("group", "id", "answer", key=key).filter(pl.col("key").is_duplicated())
    rows = rows.with_columns(pl.col("id", "answer").first().over("key").name.prefix("first_"))
    rows = rows.filter(~pl.col("key").is_first_distinct())
    is_conflict = (pl.col("answer") != pl.col("first_answer")).fill_null(False)
    example = pl.format('{} has "{}", but {} has "{}"', "id", "answer", "first_id", "first_answer")
    conflicts = rows.filter(is_conflict).with_columns(example=example)
    yield from make_issues(conflicts, "fault", "contradiction", "duplicate questions with different answers")
    duplicates = rows.filter(~is_conflict).with_columns(example=pl.format("{} repeats {}", "id", "first_id"))
    yield from make_issues(duplicates, "warning", "repeated_question", "duplicate questions")


def check_html_entities(questions: pl.DataFrame) -> Iterator[AuditIssue]:
    options = pl.when(~pl.col("has_image_options")).then(pl.col("options").list.join(" | "))
    text = pl.concat_str(options, "prompt", "gold", separator=" | ", ignore_nulls=True)
    rows = questions.select("group", "id", text=text).filter(pl.col("text").str.contains(HTML_ENTITY))
    rows = rows.with_columns(entity=pl.col("text").str.extract_all(HTML_ENTITY)).explode("entity")
    valid_entities = [entity for entity in rows["entity"].unique() if unescape_html(entity) != entity]
    rows = rows.filter(pl.col("entity").is_in(valid_entities))
    rows = rows.unique(["group", "id"], keep="first", maintain_order=True)
    text = pl.col("text").str.replace_all(f"[{OPTION_PLACEHOLDER}{IMAGE_PLACEHOLDER}]", "")
    rows = rows.with_columns(example=pl.format("{}: {}", "id", text.str.extract(f".{{0,30}}{HTML_ENTITY}.{{0,30}}", 0)))
    yield from make_issues(rows, "warning", "html_entities", "questions with HTML entities")
