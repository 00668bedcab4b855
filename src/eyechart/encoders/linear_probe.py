"""The linear probe: build a head, classify the test images, and attack them."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch.nn.functional import normalize

from eyechart.encoders.attack import ATTACKED_FEATURE, attack_images
from eyechart.encoders.evaluation import DescribedHead, EncoderEvaluation, Prediction, Predictor, TestBlocks
from eyechart.encoders.executors import Job
from eyechart.encoders.extraction import EncodedBatch, encode_texts
from eyechart.encoders.features import FeatureMatrix
from eyechart.encoders.head_selection import PENALTIES, list_feature_sets, select_head
from eyechart.encoders.heads import UNSEEN_CLASS_SCORE, LinearHead, TrainingSet, count_steps, fit_head
from eyechart.encoders.knn import find_neighbors
from eyechart.encoders.labels import Labels
from eyechart.encoders.paper_protocol import GridTrainer
from eyechart.errors import InputError, format_list
from eyechart.progress import ignore_progress, show_progress
from eyechart.storage.feature_cache import FeatureCache, Indices, Vectors, compute_keys
from eyechart.text import fill_template
from eyechart.types import Answer

_DEFAULT_PROMPT = "a photo of a {name}."
_MAX_SCORE_COUNT = 50_000_000  # a multi-label run stores every class's score for every test image
_LOGIT_SCALE = 100  # CLIP's; it affects only the attack


def compute_probe_answers(evaluation: EncoderEvaluation) -> Iterator[Answer]:
    """Yield unscored answers for the original, corrupted and attacked test images."""
    settings = evaluation.settings
    classes = evaluation.splits.classes
    if evaluation.is_multi_label and evaluation.test.height * len(classes) > _MAX_SCORE_COUNT:
        raise InputError(f"a multi-label probe is limited to {_MAX_SCORE_COUNT:,} images × classes; use --limit")
    if settings.zero_shot:
        head, metadata = _build_text_head(evaluation)
    elif settings.protocol == "paper":
        head, metadata = evaluation.select_paper_head(GridTrainer.train_classifiers, partial(_count_hits, evaluation))
    else:
        head, metadata = _train_head(evaluation)
    gallery = None if settings.zero_shot else evaluation.get_gallery(head.feature_names)

    def predict_classes(vectors: Vectors, labels: Labels) -> Iterator[Prediction]:
        neighbor_lists: Iterator[Any] = find_neighbors(vectors, gallery, evaluation.device) if gallery else repeat([])
        for scores, label_mask in head.iter_scores(vectors, labels):
            for index, (class_index, rank) in enumerate(zip(*_compute_ranks(scores, label_mask), strict=True)):
                extra: dict[str, Any] = {"rank": rank or None}
                if neighbors := next(neighbor_lists):
                    extra["neighbours"] = evaluation.format_neighbors(neighbors)
                if evaluation.is_multi_label:
                    extra["scores"] = dict(zip(classes, scores[index].tolist(), strict=True))
                yield class_index, extra

    predictor = Predictor(head.feature_names, predict_classes, metadata)
    yield from evaluation.iter_answers(predictor)
    for epsilon in dict.fromkeys(settings.pgd):
        blocks = _attack_test_set(evaluation, head, epsilon)
        yield from evaluation.iter_variant_answers(predictor, f"pgd={epsilon:g}", blocks)


def _compute_ranks(scores: torch.Tensor, label_mask: torch.Tensor) -> tuple[list[int], list[int]]:
    """Return the predicted classes and the best rank of a gold class, or 0 if all are unseen. Gold loses ties."""
    best_gold = scores.masked_fill(~label_mask, -torch.inf).max(1)
    wrong_scores = scores.masked_fill(label_mask, -torch.inf)
    ranks = (wrong_scores >= best_gold.values[:, None]).sum(1) + 1
    ranks = torch.where(best_gold.values > UNSEEN_CLASS_SCORE, ranks, 0)
    return torch.where(ranks == 1, best_gold.indices, wrong_scores.argmax(1)).tolist(), ranks.tolist()


def _count_hits(evaluation: EncoderEvaluation, head: LinearHead) -> int:
    return sum(
        _compute_ranks(scores, label_mask)[1].count(1)
        for frame, vectors in evaluation.iter_test_blocks(head.feature_names)
        for scores, label_mask in head.iter_scores(vectors, evaluation.get_labels(frame))
    )


def _train_head(evaluation: EncoderEvaluation) -> DescribedHead:
    settings = evaluation.settings

    def fit_with_progress(subset: TrainingSet, penalty: float) -> LinearHead:
        step_count = count_steps(subset)
        with show_progress(step_count, "steps") if step_count else nullcontext(ignore_progress) as on_progress:
            return fit_head(subset, penalty, settings.seed, step_count, on_progress)

    dataset = evaluation.get_training_set()
    feature_sets = [dataset.features.names] if settings.features else list_feature_sets(dataset.features)
    penalties = [settings.l2] if settings.l2 else PENALTIES
    head, description = select_head(dataset, feature_sets, penalties, settings.seed, fit_with_progress)
    return head, {"head": description}


def _build_text_head(evaluation: EncoderEvaluation) -> DescribedHead:
    splits = evaluation.splits
    if splits.unnamed_datasets:
        names = format_list(splits.unnamed_datasets)
        raise InputError(f"--zero-shot needs class names, but {names} has no classes.txt")
    prompts = evaluation.settings.prompt or [_DEFAULT_PROMPT]
    texts = [fill_template(prompt, name=name.replace("_", " ")) for name in splits.classes for prompt in prompts]
    executor = evaluation.extractor.executor
    vectors = torch.from_numpy(executor.call_function(partial(encode_texts, texts=texts)).copy())
    name = evaluation.feature_names[0]
    if not vectors.isfinite().all() or vectors.shape[1] != evaluation.extractor.cache.dimensions[name]:
        raise InputError(f"{executor.spec.name} must return finite text features with the dimension of `{name}`")
    weights = normalize(normalize(vectors).unflatten(0, (-1, len(prompts))).mean(1)).to(evaluation.device)
    head = LinearHead((name,), _LOGIT_SCALE * weights, weights.new_zeros(len(weights)), is_cosine=True)
    return head, {"head": f"Zero-shot, from {format_list([repr(prompt) for prompt in prompts], 3)}."}


def _attack_test_set(evaluation: EncoderEvaluation, head: LinearHead, epsilon: float) -> TestBlocks:
    """The attacked features are cached by head, epsilon, step count, image and labels."""
    spec = evaluation.extractor.executor.spec
    step_count = evaluation.settings.pgd_steps
    cache = FeatureCache(spec.name, spec.identity | {"pgd": [head.compute_digest(), epsilon, step_count]})
    frame = evaluation.valid_test
    images, labels = evaluation.get_images(frame), evaluation.get_labels(frame)
    keys = compute_keys(f"{image.digest} {gold}" for image, gold in zip(images, frame["labels"].to_list(), strict=True))
    if evaluation.settings.get_worker_config():  # a worker may lack the driver's device
        head = head.to_cpu()
    attack = partial(attack_images, head=head, epsilon=epsilon, step_count=step_count)

    def create_job(indices: Indices) -> Job[EncodedBatch]:
        batch = [images[index] for index in indices]
        return partial(attack, images=batch, labels=labels[indices]), batch

    rows, _ = evaluation.extractor.fill_cache(cache, keys, create_job, f"pgd={epsilon:g}", use_threads=False)
    return FeatureMatrix(cache, rows, (ATTACKED_FEATURE,)).iter_frame_blocks(frame)
