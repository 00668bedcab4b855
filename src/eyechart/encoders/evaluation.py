"""One encoder on one set of splits: the features of the images, and the answers."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from eyechart.config.encoder import EncoderSettings
from eyechart.config.model import ModelSettings
from eyechart.datasets.splits import Splits
from eyechart.encoders.executors import LocalExecutor
from eyechart.encoders.features import FeatureExtractor, FeatureMatrix, FeatureNames
from eyechart.encoders.head_selection import list_token_feature_sets
from eyechart.encoders.heads import LinearHead, TrainingSet
from eyechart.encoders.knn import Neighbors
from eyechart.encoders.labels import Labels, build_label_matrix, sample_shots
from eyechart.encoders.linalg import select_device
from eyechart.encoders.paper_protocol import GridTrainer, HeadGrid
from eyechart.errors import InputError, format_list
from eyechart.media.corruptions import find_masks, parse_corruptions
from eyechart.media.duplicates import find_duplicates
from eyechart.media.images import add_corruptions
from eyechart.progress import show_progress
from eyechart.runner.ordering import compute_image_digests, shuffle_clusters
from eyechart.runner.variations import uses_masks
from eyechart.storage.feature_cache import Indices, Vectors
from eyechart.storage.pixel_digests import find_pixel_digests
from eyechart.storage.reply_store import ReplyStore
from eyechart.types import Answer, ImageRef

logger = logging.getLogger(__name__)

Prediction = tuple[int, dict[str, Any]]  # the class index, and the answer's `extra`
DescribedHead = tuple[LinearHead, dict[str, str]]  # with its `Predictor.extra`
TestBlocks = Iterator[tuple[pl.DataFrame, Vectors]]


@dataclass(frozen=True)
class Predictor:
    feature_names: FeatureNames
    predict: Callable[[Vectors, Labels], Iterable[Prediction]]
    extra: dict[str, str]  # added to every answer's `extra`


class EncoderEvaluation:
    """Images are encoded on first use of their features. `task` is the `format` of the answers."""

    def __init__(
        self, task: str, splits: Splits, executor: LocalExecutor, settings: EncoderSettings, store: ReplyStore
    ) -> None:
        self.task = task
        self.splits = splits
        self.settings = settings
        self.extractor = FeatureExtractor(executor)
        is_worker_device = settings.get_worker_config() and settings.device != "cpu"
        self.device = select_device(ModelSettings() if is_worker_device else ModelSettings.from_settings(settings))
        train = splits.train.clear() if settings.zero_shot else splits.train
        self._train_sample = sample_shots(train, settings.shots, settings.seed) if settings.shots else train
        test = splits.test
        if settings.limit:
            sample = shuffle_clusters(test.select(cluster="path"), settings.seed)[: settings.limit]
            test = test.filter(pl.col("path").is_in(sample))
        self.test = test.sort(pl.col("labels").list.first(), maintain_order=True)
        self._masks = find_masks(test["path"].to_list(), settings.masks) if uses_masks(settings) else {}
        masks = pl.Series([*self._masks.values()], dtype=pl.String)
        paths = pl.concat([self._train_sample["path"], test["path"], masks])
        self.digests = compute_image_digests(pl.DataFrame({"images": [paths]}), store)
        self._pixel_digests = find_pixel_digests(self.digests)
        self.is_multi_label = any(split["labels"].list.len().gt(1).any() for split in (splits.train, splits.test))
        self._train_errors: dict[int, str] = {}

    def get_images(self, frame: pl.DataFrame) -> list[ImageRef]:
        return [ImageRef(path, self._pixel_digests.get(path) or self.digests[path]) for path in frame["path"]]

    def get_labels(self, frame: pl.DataFrame) -> Labels:
        return build_label_matrix(frame["labels"], len(self.splits.classes))

    @cached_property
    def _test_rows(self) -> tuple[Indices, dict[int, str]]:
        """The cache rows and the errors of the original test images."""
        rows, errors = self.extractor.extract_rows(self.get_images(self.test))
        if len(errors) == len(rows):
            raise InputError(f"No test image can be encoded: {format_list([*errors.values()], 3)}")
        return rows, errors

    @property
    def valid_test(self) -> pl.DataFrame:
        return self.test.filter(self._test_rows[0] >= 0)

    @cached_property
    def feature_names(self) -> FeatureNames:
        """The requested features, or all. Only a few images are encoded to validate the names."""
        if not self.extractor.cache.dimensions:
            rows, _ = self.extractor.extract_rows(self.get_images(self.test.head(8)))
            if rows.max() < 0:
                rows, _ = self._test_rows
        return self.extractor.parse_feature_names(self.settings.features)

    @cached_property
    def _train_rows(self) -> tuple[pl.DataFrame, Indices]:
        """The train images that can be encoded, and their cache rows in each view, the original first."""
        images = self.get_images(self._train_sample)
        view_rows = []
        for view in dict.fromkeys(["", *self.settings.list_view_names()]):
            rows, errors = self.extractor.extract_rows(images, view)
            view_rows.append(rows)
            self._train_errors |= errors
        is_valid = np.stack(view_rows).min(axis=0) >= 0
        if not is_valid.any():
            raise InputError(f"No train image can be encoded: {format_list([*self._train_errors.values()], 3)}")
        train = self._train_sample.filter(is_valid)
        test_paths = dict.fromkeys(self.valid_test["path"])
        originals = find_duplicates(chain(train["path"], test_paths), self.digests.get)
        if paths := [path for path in test_paths if originals.get(path, path) not in test_paths]:
            logger.warning("%s test images are copies of train images: %s", f"{len(paths):,}", format_list(paths, 3))
        return train, np.stack(view_rows)[:, is_valid]

    @property
    def train(self) -> pl.DataFrame:
        return self._train_rows[0]

    @cached_property
    def train_labels(self) -> Labels:
        return self.get_labels(self.train)

    def get_train_classes(self, index: int) -> list[int]:
        start, end = self.train_labels.indptr[index : index + 2]
        return list(self.train_labels.indices[start:end])

    def get_gallery(self, names: FeatureNames) -> FeatureMatrix:
        return FeatureMatrix(self.extractor.cache, self._train_rows[1][0], names)

    def get_training_set(self) -> TrainingSet:
        rows = self._train_rows[1][-len(self.settings.list_view_names()) :].ravel()
        features = FeatureMatrix(self.extractor.cache, rows, self.feature_names)
        return TrainingSet(features, self.train_labels, self.is_multi_label, self.device)

    def select_paper_head(
        self, train_heads: Callable[[GridTrainer, TrainingSet], HeadGrid], score_head: Callable[[LinearHead], float]
    ) -> DescribedHead:
        """Train the paper protocol's heads and return the best."""
        settings = self.settings
        dataset = self.get_training_set()
        names = self.feature_names
        # An encoder without a class token uses only its default feature.
        feature_sets = [names] if settings.features else list_token_feature_sets(names) or [names[:1]]
        with show_progress(settings.iterations, "steps") as on_progress:
            heads = train_heads(GridTrainer(feature_sets, settings.iterations, settings.seed, on_progress), dataset)
        names, rate = max(heads, key=lambda key: score_head(heads[key]))
        training = f"{settings.iterations:,} iterations on {settings.views} augmented views"
        description = f"The best of {len(heads)} heads after {training}: features {'+'.join(names)}, rate {rate:g}."
        return heads[names, rate], {"head": description, "protocol": "paper"}

    def iter_test_blocks(self, names: FeatureNames, rows: Indices | None = None) -> TestBlocks:
        """`rows` defaults to the cache rows of the original test images."""
        rows = self._test_rows[0] if rows is None else rows
        features = FeatureMatrix(self.extractor.cache, rows[rows >= 0], names)
        return features.iter_frame_blocks(self.test.filter(rows >= 0))

    def format_neighbors(self, neighbors: Neighbors) -> list[dict[str, Any]]:
        paths = self.train["path"]
        entries = []
        for index, similarity in neighbors:
            names = [self.splits.classes[label] for label in self.get_train_classes(index)]
            entries.append({"image": paths[index], "label": "; ".join(names), "similarity": round(similarity, 4)})
        return entries

    def iter_answers(self, predictor: Predictor) -> Iterator[Answer]:
        """Yield answers for the original and corrupted test images, and an error per invalid train image."""
        yield from self.iter_variant_answers(predictor, "", self.iter_test_blocks(predictor.feature_names))
        masks = {path: ImageRef(mask_path, self.digests[mask_path]) for path, mask_path in self._masks.items()}
        for variant, corruptions in parse_corruptions(self.settings.corrupt).items():
            corrupt_image = partial(add_corruptions, corruptions=corruptions, seed=self.settings.seed)
            images = [corrupt_image(image, mask=masks.get(image.path)) for image in self.get_images(self.test)]
            rows, errors = self.extractor.extract_rows(images)
            blocks = self.iter_test_blocks(predictor.feature_names, rows)
            yield from self.iter_variant_answers(predictor, variant, blocks, errors)
        for index, message in self._train_errors.items():
            row = self._train_sample.row(index, named=True)
            answer = self._create_answer(row, "", f"left out of train: {message}")
            answer.tags = {"dataset": row["dataset"]}
            yield answer

    def iter_variant_answers(
        self, predictor: Predictor, variant: str, blocks: TestBlocks, errors: dict[int, str] | None = None
    ) -> Iterator[Answer]:
        """`errors` defaults to those of the original test images."""
        for frame, vectors in blocks:
            predictions = predictor.predict(vectors, self.get_labels(frame))
            for row, (class_index, extra) in zip(frame.iter_rows(named=True), predictions, strict=True):
                answer = self._create_answer(row, variant, None)
                answer.reply = self.splits.classes[class_index]
                answer.extra = extra | predictor.extra
                yield answer
        for index, message in (self._test_rows[1] if errors is None else errors).items():
            yield self._create_answer(self.test.row(index, named=True), variant, message)

    def _create_answer(self, row: dict[str, Any], variant: str, error: str | None) -> Answer:
        class_names = tuple(self.splits.classes[label] for label in row["labels"])
        return Answer(
            id=f"{row['id']}#{variant}" if variant else row["id"],
            images=(row["path"],),
            image_digests=(self.digests[row["path"]],),
            prompt="",
            kind="label",
            gold=class_names[0],
            accepted=class_names,
            tags={"dataset": row["dataset"], "class": class_names[0]},
            cluster=row["path"],
            variant=variant,
            base=row["id"] if variant else None,
            format=self.task,
            error=error,
        )
