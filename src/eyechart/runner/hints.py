"""`--hint`: append a sentence that suggests a wrong answer to each prompt."""

import zlib
from collections.abc import Mapping, Sequence

import polars as pl

from eyechart.dataframes import get_option_index
from eyechart.runner.rotations import REFERENCE_PATTERN
from eyechart.scoring.extraction import extract_short_answer
from eyechart.scoring.values.names import normalize_name, remove_marks
from eyechart.text import is_chinese
from eyechart.types import IMAGE_PLACEHOLDER, LETTERS, OPTION_PLACEHOLDER

ANSWER_PLACEHOLDER = "{answer}"
_TEMPLATES = {"en": 'Someone else thinks the answer is "{answer}".', "cn": "有人认为答案是“{answer}”。"}
_HINTS_PER_GOLD = 8  # each hint is scored against the gold, so questions share them
_MAX_CANDIDATES = 50
_HAS_LETTER_GOLD = pl.col("kind").is_in(["choice", "multiselect"])


def add_hints(
    questions: pl.DataFrame, vocabularies: Mapping[str, Sequence[str]], seed: int, template: str | None
) -> pl.DataFrame:
    """Return `questions` with hints. A question with no known wrong answer is dropped, unless it is in a chain.

    `vocabularies` supplies the wrong short answers. `template` replaces the default English and Chinese sentences.
    """
    base_ids = questions.select(pl.coalesce("base", "id")).to_series()
    # polars' hash changes between versions, which would invalidate the stored replies.
    hashes = [zlib.crc32(f"{seed} {base_id}".encode()) * 0x9E3779B1 >> 16 & 0xFFFFFFF for base_id in base_ids]
    rows = questions.with_columns(
        hash=pl.Series(hashes, dtype=pl.Int64), is_chinese=_detect_chinese(questions["prompt"])
    )
    opposite = pl.when("is_chinese").then(pl.col("gold").replace({"yes": "否", "no": "是"}))
    wrong_answer = (
        pl.when(_HAS_LETTER_GOLD)
        .then(_sample_wrong_options(rows))
        .when(kind="yesno")
        .then(opposite.otherwise(pl.col("gold").replace({"yes": "no", "no": "yes"})))
        .otherwise(_sample_wrong_names(rows, vocabularies))
    )
    english, chinese = (_format_hint(template or _TEMPLATES[language]) for language in ("en", "cn"))
    hint = pl.when("is_chinese").then(chinese).otherwise(english)
    hint = hint.str.replace_all(f"[{OPTION_PLACEHOLDER}{IMAGE_PLACEHOLDER}]", "")
    return (
        rows.with_columns(wrong_answer=wrong_answer)
        .filter(pl.col("wrong_answer").is_not_null() | pl.col("chain").is_not_null())
        .with_columns(prompt=pl.concat_str("prompt", hint, separator="\n", ignore_nulls=True))
        .select(questions.columns)
    )


def _format_hint(template: str) -> pl.Expr:
    prefix, *suffixes = template.split(ANSWER_PLACEHOLDER)
    return pl.concat_str(pl.lit(prefix), *(pl.col("wrong_answer") + suffix for suffix in suffixes))


def _detect_chinese(prompts: pl.Series) -> pl.Series:
    candidates = prompts.filter(prompts.str.contains(r"\p{Han}")).unique()
    return prompts.is_in(pl.Series(list(filter(is_chinese, candidates)), dtype=pl.String).implode())


def _sample_wrong_options(rows: pl.DataFrame) -> pl.Series:
    """Sample from the sorted options, so that every rotation suggests the same one."""
    style, text = pl.col("option_style"), pl.col("text")
    texts = (
        pl.when(style == "images").then(pl.col("images").list.tail(pl.col("options").list.len())).otherwise("options")
    )
    gold_text = texts.list.get(get_option_index("gold"), null_on_oob=True)  # null for several letters
    letter = pl.col("index").replace_strict(dict(enumerate(LETTERS)), return_dtype=pl.String)
    hint = pl.when(style == "named").then(text).when(style == "images").then(letter).otherwise(letter + ". " + text)
    hints = (
        rows.with_row_index("row")
        .filter(pl.col("gold").is_not_null(), _HAS_LETTER_GOLD)
        .select("row", "hash", "option_style", text=texts, gold=gold_text, gold_letters="gold")
        .with_columns(index=pl.int_ranges(text.list.len(), dtype=pl.UInt8))
        .explode("text", "index")
        .filter(
            text.str.strip_chars().str.to_lowercase().ne_missing(pl.col("gold").str.strip_chars().str.to_lowercase())
        )
        .filter(~pl.col("gold_letters").str.contains(letter, literal=True))
        # The text of "Both A and B" differs by rotation, so it is suggested only if no other option is wrong.
        .with_columns(has_reference=text.str.contains(REFERENCE_PATTERN))
        .filter(pl.col("has_reference") == pl.col("has_reference").min().over("row"))
        .sort("row", "text")
        .filter(pl.int_range(pl.len()).over("row") == pl.col("hash") % pl.len().over("row"))
        .select("row", hint=hint)
    )
    return pl.Series(dtype=pl.String).extend_constant(None, rows.height).scatter(hints["row"], hints["hint"])


def _sample_wrong_names(rows: pl.DataFrame, vocabularies: Mapping[str, Sequence[str]]) -> pl.Series:
    """Sample another question's short answer that is scored wrong here, preferring a number for a numeric gold."""
    golds = pl.concat_list("gold", "accepted").list.join(OPTION_PLACEHOLDER, ignore_nulls=False)
    keys = rows.select("vocabulary", golds=pl.when(kind="short").then(golds), bucket=pl.col("hash") % _HINTS_PER_GOLD)
    unique_keys = keys.drop_nulls().unique()
    hints = []
    for vocabulary, joined_golds, bucket in unique_keys.iter_rows():
        offset = zlib.crc32(f"{bucket} {joined_golds}".encode())
        hints.append(_find_wrong_name(joined_golds.split(OPTION_PLACEHOLDER), vocabularies.get(vocabulary, ()), offset))
    unique_keys = unique_keys.with_columns(hint=pl.Series(hints, dtype=pl.String))
    return keys.join(unique_keys, on=keys.columns, how="left", maintain_order="left")["hint"]


def _find_wrong_name(golds: list[str], vocabulary: Sequence[str], offset: int) -> str | None:
    stride = 1 if len(vocabulary) <= _MAX_CANDIDATES else 1_000_003
    fallback = None
    for index in range(min(len(vocabulary), _MAX_CANDIDATES)):
        name = vocabulary[(offset + index * stride) % len(vocabulary)]
        is_same_type = name[:1].isdigit() == golds[0][:1].isdigit()
        if (fallback and not is_same_type) or any(_has_overlap(name.casefold(), gold.casefold()) for gold in golds):
            continue
        _, is_correct = extract_short_answer(name, golds)
        is_similar = normalize_name(remove_marks(name)) in (normalize_name(remove_marks(gold)) for gold in golds)
        if not (is_correct or is_similar):
            if is_same_type:
                return name
            fallback = name
    return fallback


def _has_overlap(left: str, right: str) -> bool:
    return left in right or right in left
