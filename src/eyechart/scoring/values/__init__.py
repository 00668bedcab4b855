"""Parse an answer as a number with a unit, an expression, a list or text, and compare answers by value."""

from eyechart.scoring.values.comparison import has_unit, is_same_value

__all__ = ["has_unit", "is_same_value"]
