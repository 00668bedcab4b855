"""Interned field values, and the test for values that must not be offered together."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial

from eyechart.building.config import BuildConfig
from eyechart.building.entities import Entity, get_text
from eyechart.building.text_similarity import FreeTextMatcher, TextSignature, compute_signature, is_confusable
from eyechart.datasets.columns import normalize_column_name


class FieldValue:
    """One value with a text per output language. Instances are compared by identity."""

    def __init__(self, texts: tuple[str, ...], synonym_ids: dict[str, int]) -> None:
        self.texts = texts
        self._synonym_ids = synonym_ids

    @cached_property
    def signatures(self) -> list[TextSignature]:
        return [compute_signature(text) for text in self.texts]

    @cached_property
    def synonym_groups(self) -> set[int]:
        return {self._synonym_ids[text.key] for text in self.signatures if text.key in self._synonym_ids}

    @cached_property
    def blocking_keys(self) -> set[str | int]:
        return {*self.synonym_groups, *(key for text in self.signatures for key in text.blocking_keys)}


class ValueRegistry:
    """Interns values, so that each distinct pair is compared once."""

    def __init__(self, languages: Sequence[str], recipe: BuildConfig) -> None:
        self.languages = languages
        self._recipe = recipe
        synonym_ids = {
            compute_signature(text).key: index for index, texts in enumerate(recipe.synonyms) for text in texts
        }
        self._intern_value = cache(partial(FieldValue, synonym_ids=synonym_ids))

    def get_values(self, entity: Entity, field: str) -> list[FieldValue]:
        """Return the field's values, or none if one lacks a language: it could then be offered as a distractor."""
        texts = entity.fields.get(normalize_column_name(field), ())
        values = [self._intern_value(tuple([get_text(text, code) for code in self.languages])) for text in texts]
        return values if all(all(value.texts) for value in values) else []

    def make_conflict_test(self, field: str, values: set[FieldValue]) -> Callable[[FieldValue, FieldValue], bool]:
        """Return a cached test of whether two of `values` could mean the same in any language."""
        language_indices = range(len(self.languages)) if self._recipe.is_free_text(field) else ()
        matchers = [FreeTextMatcher({value.signatures[index] for value in values}) for index in language_indices]

        @lru_cache(maxsize=2**19)
        def has_conflict(left: FieldValue, right: FieldValue) -> bool:
            return (
                any(map(is_confusable, left.signatures, right.signatures, strict=True))
                or not left.synonym_groups.isdisjoint(right.synonym_groups)
                or any(map(FreeTextMatcher.is_paraphrase, matchers, left.signatures, right.signatures, strict=False))
            )

        return has_conflict
