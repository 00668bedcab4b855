"""Extract the final answer from a reply, without guessing. docs/answers.md describes the stages."""

from eyechart.scoring.extraction.choice import extract_choice, parse_choice
from eyechart.scoring.extraction.multiselect import parse_multiselect
from eyechart.scoring.extraction.preprocessing import Extraction
from eyechart.scoring.extraction.short_answer import extract_short_answer
from eyechart.scoring.extraction.vocabulary import Vocabulary, normalize_name
from eyechart.scoring.extraction.yes_no import extract_yes_no, parse_yes_no

__all__ = [
    "Extraction",
    "Vocabulary",
    "extract_choice",
    "extract_short_answer",
    "extract_yes_no",
    "normalize_name",
    "parse_choice",
    "parse_multiselect",
    "parse_yes_no",
]
