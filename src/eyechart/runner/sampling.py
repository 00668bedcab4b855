"""The questions of a run: all, a sample of fixed size or a growing sample, each with its variations."""

from collections.abc import Callable

import polars as pl

from eyechart.benchmarks.base import get_run_metrics
from eyechart.benchmarks.dataset import Dataset
from eyechart.config.run import RunSettings
from eyechart.media.corruptions import find_masks, parse_corruptions
from eyechart.runner.early_stopping import FIRST_ROUND_SIZE, EarlyStoppingRule
from eyechart.runner.ordering import compute_image_digests, list_images, shuffle_clusters
from eyechart.runner.request_factory import RequestFactory
from eyechart.runner.runner import Runner
from eyechart.runner.variations import apply_variations, uses_masks
from eyechart.storage.pixel_digests import find_pixel_digests
from eyechart.storage.reply_store import ReplyStore


class QuestionSampler:
    """Reads only the images of the questions that it samples."""

    def __init__(self, dataset: Dataset, settings: RunSettings, store: ReplyStore) -> None:
        questions = dataset.questions
        self._dataset = dataset
        self._settings = settings
        self._store = store
        is_sampled = settings.limit or settings.margin
        self._clusters = shuffle_clusters(questions, settings.seed)[: settings.limit] if is_sampled else []
        self._stopping_rule = None
        if settings.margin:
            primary_metric = get_run_metrics(dataset.benchmarks, questions)[0]
            self._stopping_rule = EarlyStoppingRule(settings.margin, primary_metric, questions)
        candidates = self._select_clusters(0, len(self._clusters)) if settings.limit else questions
        self.image_digests: dict[str, str] = {}  # of the images and masks that have been sampled so far
        self._pixel_digests: dict[str, str] = {}
        self._masks: dict[str, str] = {}
        if uses_masks(settings):
            self._masks = find_masks(list_images(candidates), settings.masks, list_images(questions))
        self.request_factory = RequestFactory(
            digests=self.image_digests,
            sampling_params=settings.to_sampling_params(),
            system=settings.system,
            uses_collage=settings.collage,
            uses_likelihood=settings.method == "likelihood",
            corruptions=parse_corruptions(settings.corrupt),
            masks=self._masks,
            seed=settings.seed,
            pixel_digests=self._pixel_digests,
            max_pixels=settings.max_pixels,
        )
        first_round = self._select_clusters(0, FIRST_ROUND_SIZE) if self._stopping_rule else candidates
        self.first_questions = self._prepare_questions(first_round)

    def collect_answers(self, answer_questions: Callable[[pl.DataFrame], pl.DataFrame], runner: Runner) -> pl.DataFrame:
        """Call `answer_questions` on the questions of each round, and return all answers in the dataset's order."""
        if self._stopping_rule is None:
            return answer_questions(self.first_questions)
        client = runner.client
        answers, end = pl.DataFrame(), 0
        for start, end in self._stopping_rule.iter_rounds(len(self._clusters)):
            previous_versions = set(client.versions)
            questions = self._prepare_questions(self._select_clusters(start, end)) if start else self.first_questions
            new_answers = answer_questions(questions)
            if not previous_versions <= client.versions:  # the earlier rounds' model version is no longer served
                answers = answer_questions(self._prepare_questions(self._select_clusters(0, start)))
            answers = pl.concat([answers, new_answers]) if start else new_answers
            if (client.cancellation.reason and runner.skipped_count) or (new_answers["status"] == "error").all():
                break
            self._stopping_rule.update_estimate(answers)
        ids = apply_variations(self._select_clusters(0, end), self._settings, self._dataset.names).select("id")
        return ids.join(answers, on="id", maintain_order="left")

    def _select_clusters(self, start: int, end: int) -> pl.DataFrame:
        return self._dataset.questions.filter(pl.col("cluster").is_in(self._clusters[start:end]))

    def _prepare_questions(self, questions: pl.DataFrame) -> pl.DataFrame:
        """Hash the questions' images and masks, and add the variations."""
        digests = compute_image_digests(questions, self._store)
        mask_paths = [self._masks[path] for path in digests if self._masks]
        self.image_digests |= digests | self._store.get_file_digests(mask_paths)
        self._pixel_digests |= find_pixel_digests(digests)
        return apply_variations(questions, self._settings, self._dataset.names)
