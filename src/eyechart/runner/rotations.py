"""`--circular`: generate a row for each rotation of a question's options."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby

import polars as pl

from eyechart.dataframes import HAS_OPTIONS
from eyechart.types import LETTERS, OPTION_PLACEHOLDER

# References from one option to others. These patterns must be valid in both `re` and polars.
_POSITION_REFERENCE = (
    r"(?i:\b(?:(?:all|none|both|neither|either|any|each|one|two|three|some)(?: \w+){0,4} "
    r"(?:above|below|preceding|previous|following|foregoing|aforementioned)"
    r"(?:\W*$|\W+(?:are|is|apply|options?|answers?|choices?|statements?|mentioned|listed|and|except)\b)"
    r"|(?:above|previous|preceding|first|second|third|last)(?: \w+)? (?:options?|answers?|choices?)\b|the above\b))"
    r"|(?:^|\W|[是非])以[上下]|上述|前述|前[两二三四][项者个种]"
)
_LABEL = r"(?:[A-Z]|\([A-Za-z]\))"
_LETTER_REFERENCE = (
    rf"(?:^|[^A-Za-z0-9]){_LABEL} ?(?:,? ?(?i:and|or|nor|but not) |to |[,&+/、，和与及或-] ?){_LABEL}(?:$|[^A-Za-z0-9])"
    rf"|(?:(?i:\b(?:options?|choices?|answers?|same as)) |选项 ?){_LABEL}(?:$|[^A-Za-z0-9])"
    r"|^(?i:(?:both|neither|either|only) )?[a-z](?:, ?[a-z])*,? (?:and|n?or|&) [a-z](?:\W*$| are | only)"
    r"|^[A-Z]{2,}[都均皆]"
)
REFERENCE_PATTERN = f"{_POSITION_REFERENCE}|{_LETTER_REFERENCE}"
_ENDS_IN_LABEL = r"(?<![A-Za-z0-9])[A-Z](?: only)?\W*$|^[A-Z][点处区图]"
_LETTER = re.compile(r"(?<![A-Za-z0-9'])[A-Za-z](?![A-Za-z0-9'])|[A-Z](?=[A-Z]{0,25}[都均皆])")
_CONNECTIVE = re.compile(
    r"\b(?:both|neither|either|only|all|none|of|the|and|n?or|but|not|options?|choices?|answers?|same|as|are|is"
    r"|(?:in)?correct|true|false|right|wrong)\b|[\s,.&+/()（）、，。]|选项|正确|错误|两者|[和与及或都均皆不对错是仅只有项]",
    re.IGNORECASE,
)
_PERMUTATION_SCHEMA = pl.Schema(
    {
        "first_row": pl.UInt32(),
        "shift": pl.Int32(),
        "order": pl.List(pl.Int8),  # the original index of the option at each position
        "order_letters": pl.String(),
        "texts": pl.List(pl.String),  # null unless an option refers to others
    }
)


def rotate_options(questions: pl.DataFrame, *, context_mode: bool) -> pl.DataFrame:
    """Return the rows to add: rotations 1 and up of each rotatable question whose file has no rotations for it."""
    has_rotations = pl.coalesce("base", "id").is_in(questions["base"].drop_nulls().implode())
    if context_mode:
        rotated_chains = questions.filter(has_rotations)["chain"].drop_nulls().implode()
        has_rotations |= pl.col("chain").is_in(rotated_chains).fill_null(False)
    rows = questions.with_row_index("row").filter(~has_rotations)
    permutations = _build_permutations(rows)
    rotation_count = period = pl.col("shift_count").fill_null(0).cast(pl.Int32) + 1
    if context_mode:
        # A later step's history rotates with it, so an earlier step with fewer options repeats its cycle.
        max_later_period = period.cum_max(reverse=True).over("chain", order_by="step")
        rotation_count = pl.when(pl.col("chain").is_null()).then(period).otherwise(max_later_period)
    rotations = (
        rows.select("row", "chain", "step")
        .join(permutations.group_by("row").len("shift_count"), on="row", how="left")
        .select("row", period=period, count=rotation_count)
        .filter(pl.col("count") > 1)
        .select("row", "period", rotation=pl.int_ranges(1, "count", dtype=pl.Int32))
        .explode("rotation")
        .with_columns(shift=pl.col("rotation") % pl.col("period"))
        .join(permutations, on=["row", "shift"], how="left")
        .sort("row", "rotation")
    )
    columns = rotations.select("rotation", "order", "order_letters", "texts")
    return _apply_permutations(questions[rotations["row"]].with_columns(columns))


def _apply_permutations(rows: pl.DataFrame) -> pl.DataFrame:
    order, images = pl.col("order"), pl.col("images")
    gold_index = pl.col("order_letters").str.find(pl.col("gold"), literal=True)
    gold = gold_index.replace_strict(dict(enumerate(LETTERS)), default=None)
    if (rows["kind"] == "multiselect").any():
        old_letters = (pl.col("order_letters").str.slice(index, 1).replace("", None) for index in range(len(LETTERS)))
        is_gold = (pl.col("gold").str.contains(letter, literal=True) for letter in old_letters)
        new_letters = (pl.when(flag).then(pl.lit(letter)) for flag, letter in zip(is_gold, LETTERS, strict=True))
        gold = pl.concat_str(new_letters, ignore_nulls=True).replace("", None)
    rows = rows.with_columns(
        id=pl.format("{}@{}", "id", "rotation"),
        base="id",
        gold=pl.coalesce(gold, "gold"),
        options=pl.coalesce("texts", _gather_items(pl.col("options"), order), "options"),
    )
    has_image_options = (rows["option_style"] == "images") & rows["order"].is_not_null()
    if has_image_options.any():
        # The options are the last images.
        stem_count = images.list.len() - pl.min_horizontal(pl.col("options").list.len(), images.list.len())
        option_images = _gather_items(images.list.slice(stem_count), pl.when(has_image_options).then(order))
        rotated_images = images.list.head(stem_count).list.concat(option_images)
        rows = rows.with_columns(images=pl.when(has_image_options).then(rotated_images).otherwise(images))
    return rows.drop("order", "order_letters", "texts")


def _gather_items(items: pl.Expr, order: pl.Expr) -> pl.Expr:
    return pl.when(order.is_not_null()).then(items.list.gather(order.fill_null([])))


def _build_permutations(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the permutation of each rotatable `row` for each `shift` from 1."""
    option_count, style = pl.col("options").list.len(), pl.col("option_style")
    has_placeholders = pl.col("prompt").str.contains(OPTION_PLACEHOLDER, literal=True)
    can_rotate = (
        pl.when(style == "images").then(pl.col("images").list.len() >= option_count).otherwise(has_placeholders)
    )
    has_reference = pl.col("options").list.eval(pl.element().str.contains(REFERENCE_PATTERN)).list.any()
    # Options without references rotate identically. Blank them, so that Python sees one row per option count.
    options = pl.when(has_reference).then("options").otherwise(pl.lit("").repeat_by(option_count))
    rows = rows.filter(can_rotate, HAS_OPTIONS).select("row", options=options, is_lettered=style == "lettered")
    first_row = pl.col("row").min().over(pl.col("options").list.join(OPTION_PLACEHOLDER), "is_lettered")
    rows = rows.with_columns(first_row=first_row)
    records = []
    for row, option_texts, is_lettered, _ in rows.filter(pl.col("row") == pl.col("first_row")).iter_rows():
        for shift, (order, texts) in enumerate(_iter_rotations(option_texts, is_lettered), start=1):
            order_letters = "".join(LETTERS[index] for index in order)
            records.append((row, shift, order, order_letters, texts if any(texts) else None))
    permutations = pl.DataFrame(records, _PERMUTATION_SCHEMA, orient="row")
    return rows.select("row", "first_row").join(permutations, on="first_row").drop("first_row")


def _iter_rotations(options: Sequence[str], is_lettered: bool) -> Iterator[tuple[list[int], list[str]]]:
    """Yield the options' original indices and their texts, in the order of each rotation from 1.

    "All of the above" keeps its index and no option moves past it. "Both A and B" moves and is relabeled.
    """
    references = _find_letter_references(options) if is_lettered else set()
    if references is None:
        return
    blocks: list[list[int]] = []
    for is_fixed, run in groupby(range(len(options)), lambda index: _has_position_reference(options[index])):
        indices = list(run)
        blocks += [[index] for index in indices] if is_fixed else [indices]
    for shift in range(1, max(map(len, blocks))):
        order = [block[(index + shift) % len(block)] for block in blocks for index in range(len(block))]
        texts = [_relabel_option(options[index], order) if index in references else options[index] for index in order]
        yield order, texts


@lru_cache(maxsize=4096)
def _has_position_reference(option: str) -> bool:
    return re.search(_POSITION_REFERENCE, option) is not None


def _find_letter_references(options: Sequence[str]) -> set[int] | None:
    """Return the indices of the options that refer to others by letter, or None if the letters may label the image."""
    references = set()
    is_ambiguous = False
    for index, option in enumerate(options):
        if not re.search(_LETTER_REFERENCE, option):
            continue
        has_only_letters = not _CONNECTIVE.sub("", _LETTER.sub("", option))
        letters = [letter for letter in _LETTER.findall(option) if has_only_letters or letter != "a"]
        targets = {LETTERS.index(letter.upper()) for letter in letters}
        if index in targets or max(targets, default=len(options)) >= len(options):
            if has_only_letters:  # "A and B" as option A: the letters are labels in the question
                return set()
        elif has_only_letters and not any(re.search(_ENDS_IN_LABEL, options[target]) for target in targets):
            references.add(index)
        else:
            is_ambiguous = True
    return None if is_ambiguous else references


def _relabel_option(option: str, order: list[int]) -> str:
    def replace_letter(match: re.Match[str]) -> str:
        letter = LETTERS[order.index(LETTERS.index(match[0].upper()))]
        return letter if match[0].isupper() else letter.lower()

    return _LETTER.sub(replace_letter, option)
