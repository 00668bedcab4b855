"""Generation of a task's questions. Nothing depends on the order of a set, so the seed determines every byte."""

from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random

from msgspec import Struct

from eyechart.building.config import PLACEHOLDER, TaskConfig
from eyechart.building.distractors import DistractorSampler, Option
from eyechart.building.entities import Entity
from eyechart.building.field_values import FieldValue, ValueRegistry
from eyechart.building.text_similarity import TextSignature, compute_signature, is_subset

GOLD_ROLE = "gold"
# The skip reasons are keys in build.json.
_EMPTY_FIELD = "a field is empty"
_NO_DISTRACTOR = "no distractor"
_ANSWER_LEAK = "the wording gives it away"
SKIP_EXPLANATIONS = {
    _EMPTY_FIELD: "it needs a text in every language: see --translate",
    _NO_DISTRACTOR: "there is no other value, or each equals the answer or only adds words to it",
    _ANSWER_LEAK: "it contains the answer's words",
}


class GeneratedQuestion(Struct, gc=False):
    """A question in all its languages."""

    entity: Entity
    image_path: str
    stems: tuple[str, ...]  # per language; {value} is not filled in yet
    context: list[FieldValue]  # of the other placeholders
    gold: FieldValue
    options: list[FieldValue]  # for yes/no, the value asked about; for a short answer, all correct values
    roles: list[str]
    option_images: list[str]


class TaskStatistics(Struct, kw_only=True):
    """The counts of one task, for one language."""

    task: str
    about: str
    kind: str
    questions: int = 0
    fallbacks: dict[str, int] = {}  # by "requested role -> actual role"
    skipped: dict[str, int] = {}  # images, by reason


class QuestionGenerator:
    def __init__(self, task: TaskConfig, entities: Sequence[Entity], registry: ValueRegistry, seed: int) -> None:
        self.sampler = DistractorSampler(task, entities, registry)
        self._task = task
        self._registry = registry
        self._placeholders = task.get_placeholders()
        self._rng = Random(f"{seed}/{task.name}/{task.field}/{task.kind}")
        self._permutations: dict[int, list[int]] = {}
        self._question_count = 0
        self._fallback_counts = Counter[str]()
        image_count = sum(len(entity.image_paths) for entity in entities if entity.has_questions)
        self._skip_counts = Counter({_EMPTY_FIELD: image_count})  # decremented for each complete entity
        by_language = [task.get_templates(language) for language in registry.languages]
        count = max(map(len, by_language))
        self._templates = [[texts[index % len(texts)] for texts in by_language] for index in range(count)]

    def iter_questions(self) -> Iterator[GeneratedQuestion]:
        for entity, answers in self.sampler.entity_values:
            fields = [self._registry.get_values(entity, name) for name in self._placeholders]
            if entity.has_questions and all(fields):
                self._skip_counts[_EMPTY_FIELD] -= len(entity.image_paths)
                yield from self._iter_entity_questions(entity, answers, [values[0] for values in fields])

    def get_statistics(self) -> TaskStatistics:
        return TaskStatistics(
            task=self._task.name,
            about=self._task.subject,
            kind=self._task.kind,
            questions=self._question_count,
            fallbacks=dict(sorted(self._fallback_counts.items())),
            skipped={reason: count for reason, count in self._skip_counts.items() if count},
        )

    def _iter_entity_questions(
        self, entity: Entity, answers: list[FieldValue], context: list[FieldValue]
    ) -> Iterator[GeneratedQuestion]:
        candidates = self._make_stems(context, answers)
        has_image_options = self._task.kind == "image_choice"
        for path in entity.image_paths:
            gold = self._rng.choice(answers)
            if not candidates:
                self._skip_counts[_ANSWER_LEAK] += 1
                continue
            distractors, fallbacks = self.sampler.sample_distractors(entity, answers, gold, self._rng)
            if not distractors:  # even a short answer needs one, or else it is the same for every image
                self._skip_counts[_NO_DISTRACTOR] += 1
                continue
            stems = self._rng.choice(candidates)
            for options in self._arrange_options(Option(gold, GOLD_ROLE, []), answers, distractors):
                roles = [option.role for option in options]
                self._question_count += 1
                if fallbacks and roles.count(GOLD_ROLE) < len(roles):
                    self._fallback_counts.update(fallbacks)
                values = [option.value for option in options]
                images = [self._sample_image(option, path) for option in options] if has_image_options else []
                yield GeneratedQuestion(entity, path, stems, context, gold, values, roles, option_images=images)

    def _arrange_options(
        self, gold: Option, answers: list[FieldValue], distractors: list[Option]
    ) -> list[list[Option]]:
        """Return the options of each question about one image."""
        match self._task.kind:
            case "short":
                return [[gold, *(Option(value, GOLD_ROLE, []) for value in answers if value is not gold.value)]]
            case "pair":
                return [[gold], distractors]
            case "yesno":
                return [[gold] if self._sample_balanced_index(2) else distractors]
        self._rng.shuffle(distractors)
        distractors.insert(self._sample_balanced_index(len(distractors) + 1), gold)
        return [distractors]

    def _sample_balanced_index(self, size: int) -> int:
        """Sample without replacement from repeated permutations, so that counts differ by at most one."""
        if not self._permutations.get(size):
            self._permutations[size] = self._rng.sample(range(size), size)
        return self._permutations[size].pop()

    def _sample_image(self, option: Option, gold_path: str) -> str:
        return self._rng.choice(self._rng.choice(option.entities).image_paths) if option.entities else gold_path

    def _make_stems(self, context: list[FieldValue], answers: list[FieldValue]) -> list[tuple[str, ...]]:
        """Fill in the templates, and drop those that reveal the answer in any language."""
        values = dict(zip(self._placeholders, context, strict=True))
        candidates = [
            tuple(_fill_placeholders(template, values, index) for index, template in enumerate(templates))
            for templates in self._templates
        ]
        if self._task.kind == "image_choice":  # no text can match an image option
            return candidates
        if any(_has_subset(context, value.signatures) for value in answers):
            return []
        return [
            stems
            for stems in candidates
            if not _has_subset(answers, [compute_signature(stem.replace("{value}", " ")) for stem in stems])
        ]


def _has_subset(values: list[FieldValue], signatures: list[TextSignature]) -> bool:
    """Whether, in some language, all words of one of `values` are in that language's signature."""
    return any(any(map(is_subset, value.signatures, signatures, strict=True)) for value in values)


def _fill_placeholders(template: str, values: dict[str, FieldValue], language_index: int) -> str:
    texts = {name: value.texts[language_index] for name, value in values.items()}
    return PLACEHOLDER.sub(lambda match: texts.get(match[1], match[0]), template) if texts else template
