"""Weighted sampling of distractors by a task's rules, with fallbacks."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate, islice
from random import Random
from typing import NamedTuple

from eyechart.building.config import MAIN_SOURCE, DistractorRule, TaskConfig, ensure_list
from eyechart.building.entities import Entity, fold_text
from eyechart.building.field_values import FieldValue, ValueRegistry
from eyechart.datasets.columns import normalize_column_name

_NEAREST_ROLE = "nearest"
_MAX_ATTEMPTS = 200

_Predicate = Callable[[FieldValue], bool]


class Option(NamedTuple):
    value: FieldValue
    role: str
    entities: list[Entity]  # that have the value; empty for the gold


class WeightedSampler:
    """Rejection sampling of weighted values. `entities` lists those that have each value."""

    def __init__(self, weights: dict[FieldValue, float], entities: dict[FieldValue, list[Entity]]) -> None:
        self.entities = entities
        self._values = sorted(weights, key=lambda value: -weights[value])
        self._offsets = [0.0, *accumulate(weights[value] for value in self._values)]

    def sample_value(self, rng: Random, is_valid: _Predicate) -> FieldValue | None:
        # Starting at the valid value with the highest weight limits rejections, however skewed the weights are.
        for start_index, value in enumerate(islice(self._values, _MAX_ATTEMPTS)):  # noqa: B007
            if is_valid(value):
                break
        else:
            return None
        low, high = self._offsets[start_index], self._offsets[-1]
        for _ in range(_MAX_ATTEMPTS):
            index = bisect_right(self._offsets, low + rng.random() * (high - low), hi=len(self._values)) - 1
            if index == start_index or is_valid(self._values[index]):
                return self._values[index]
        return value


class _Source(NamedTuple):
    table: str
    shared_field: str = ""  # equal for the distractor and the answer
    allow_imageless: bool = False

    @property
    def role(self) -> str:
        return self.table or (f"same_{normalize_column_name(self.shared_field)}" if self.shared_field else "other")

    @property
    def description(self) -> str:
        """The role in the fallback keys of build.json."""
        if self.table and self.shared_field:
            return f"{self.table} of same_{normalize_column_name(self.shared_field)}"
        return self.role


class DistractorSampler:
    """Samples the distractors of one task. A value is sampled about as often as it is the answer."""

    def __init__(self, task: TaskConfig, entities: Sequence[Entity], registry: ValueRegistry) -> None:
        self.neighbors: dict[FieldValue, list[FieldValue]] = {}  # if filled, replaces the rules on the main table
        pairs = ((entity, registry.get_values(entity, task.field)) for entity in entities)
        self.entity_values = [(entity, values) for entity, values in pairs if values]
        self._task = task
        all_values = {value for _, values in self.entity_values for value in values}
        self._has_conflict = registry.make_conflict_test(task.field, all_values)
        self._answer_counts: dict[FieldValue, float] = defaultdict(float)
        for entity, values in self.entity_values:
            if entity.has_questions:
                for value in values:
                    self._answer_counts[value] += len(entity.image_paths) / len(values)
        self._sources_by_rule = [list(dict.fromkeys(self._iter_sources(rule))) for rule in task.expand_rules()]
        self._get_samplers = cache(self._make_samplers)

    def _iter_sources(self, rule: DistractorRule) -> Iterator[_Source]:
        """Yield the rule's source, then its fallbacks."""

        def make_source(table: str, shared_field: str = "") -> _Source:
            return _Source(table, shared_field, self._task.allow_imageless or table != MAIN_SOURCE)

        shared_fields = ensure_list(rule.shared_fields)
        yield from (make_source(rule.source, field) for field in shared_fields)
        if not (shared_fields and rule.fallback_source):
            yield make_source(rule.source)
        yield make_source(rule.fallback_source)
        yield make_source(MAIN_SOURCE)
        for table in (MAIN_SOURCE, *(other.source for other in self._task.expand_rules())):
            yield _Source(table, allow_imageless=True)

    def sample_distractors(
        self, entity: Entity, answers: list[FieldValue], gold: FieldValue, rng: Random
    ) -> tuple[list[Option], list[str]]:
        """Return at most one distractor per rule, and each fallback as "requested role -> actual role"."""
        used_values = list(answers)

        def is_valid(value: FieldValue) -> bool:
            keys = value.blocking_keys
            for other in used_values:
                if not keys.isdisjoint(other.blocking_keys) and self._has_conflict(other, value):
                    return False
            return True

        distractors = []
        unmet_rules = []
        for sources in self._sources_by_rule:
            is_hard = self.neighbors and sources[0].table == MAIN_SOURCE
            if is_hard:
                option = self._find_nearest(gold, is_valid)
            else:
                option = self._sample_option(sources[0], entity, rng, is_valid)
            if option:
                distractors.append(option)
                used_values.append(option.value)
            else:
                unmet_rules.append((_NEAREST_ROLE, sources) if is_hard else (sources[0].description, sources[1:]))
        # Fallbacks come last, so that none uses a value that a later rule needs.
        fallbacks = []
        for requested_role, sources in unmet_rules:
            options = (self._sample_option(source, entity, rng, is_valid) for source in sources)
            option = next(filter(None, options), None)
            fallbacks.append(f"{requested_role} -> {option.role if option else 'none'}")
            if option:
                distractors.append(option)
                used_values.append(option.value)
        return distractors, fallbacks

    def _find_nearest(self, gold: FieldValue, is_valid: _Predicate) -> Option | None:
        if sampler := self._get_samplers(_Source(MAIN_SOURCE)).get(""):
            for value in self.neighbors[gold]:
                if value in sampler.entities and is_valid(value):
                    return Option(value, _NEAREST_ROLE, sampler.entities[value])
        return None

    def _sample_option(self, source: _Source, entity: Entity, rng: Random, is_valid: _Predicate) -> Option | None:
        samplers = self._get_samplers(source)
        for key in _get_group_keys(entity, source.shared_field):
            if key in samplers and (value := samplers[key].sample_value(rng, is_valid)):
                return Option(value, source.role, samplers[key].entities[value])
        return None

    def _make_samplers(self, source: _Source) -> dict[str, WeightedSampler]:
        """Return a sampler for each value of the source's shared field."""
        weights: dict[str, dict[FieldValue, float]] = defaultdict(lambda: defaultdict(float))
        entities: dict[str, dict[FieldValue, list[Entity]]] = defaultdict(lambda: defaultdict(list))
        for entity, values in self.entity_values:
            if self._task.kind == "image_choice":  # an image with several values might also show the gold
                is_usable = entity.image_paths and len(values) == 1
            else:
                is_usable = entity.image_paths or source.allow_imageless
            if not is_usable or entity.source != source.table:
                continue
            for key in _get_group_keys(entity, source.shared_field):
                for value in values:
                    if source.table == MAIN_SOURCE:
                        weights[key][value] += max(len(entity.image_paths), 1) / len(values)
                    else:
                        weights[key][value] = max(self._answer_counts.get(value, 1), 1)
                    entities[key][value].append(entity)
        return {key: WeightedSampler(weights[key], dict(entities[key])) for key in weights}


def _get_group_keys(entity: Entity, field: str) -> list[str]:
    """Return the field's normalized values, each in its first language. Without a field, there is one group."""
    if not field:
        return [""]
    return [fold_text(next(iter(text.values()))) for text in entity.fields.get(normalize_column_name(field), ())]
