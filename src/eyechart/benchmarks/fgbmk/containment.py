"""FG-BMK's official scoring rule: a reply is correct if the gold is a substring of it."""

import polars as pl

# The characters that Python's `str.strip` removes, a superset of polars' default.
_WHITESPACE = "".join(character for character in map(chr, range(0x3001)) if character.isspace())


def contains_gold(reply: pl.Expr, gold: pl.Expr) -> pl.Expr:
    """Return a Boolean expression, which is null where `reply` or `gold` is null."""
    return _normalize_text(reply).str.contains(_normalize_text(gold), literal=True)


def _normalize_text(text: pl.Expr) -> pl.Expr:
    return text.str.replace_all("[-_,]+", " ").str.to_lowercase().str.strip_chars(_WHITESPACE)
