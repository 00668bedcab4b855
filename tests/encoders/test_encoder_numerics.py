"""Fits, rankings and metrics against scikit-learn and autograd."""

from functools import partial
from itertools import islice

import numpy as np
import polars as pl
import pytest
import torch
from encoder_fixtures import CPU, cache_features, make_labels
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import normalize, scale

from eyechart.benchmarks import probe
from eyechart.dataframes import to_frame
from eyechart.encoders import features, heads, knn
from eyechart.encoders.head_selection import ValidationMetrics, find_best_index, list_feature_sets, select_head
from eyechart.encoders.heads import LinearHead, TrainingSet
from eyechart.encoders.labels import sample_shots, split_validation
from eyechart.encoders.paper_protocol import ClassRanker, GridTrainer, compute_triplet_gradient, iter_triplets
from eyechart.progress import ignore_progress
from eyechart.types import Answer


def make_blobs(row_count=300, class_count=5, dimension=12):
    rng = np.random.default_rng(0)
    classes = np.arange(row_count) % class_count
    centers = rng.normal(size=(class_count, dimension))
    return (centers[classes] + 2 * rng.normal(size=(row_count, dimension))) * 7 + 30, classes


@pytest.mark.parametrize("use_minibatches", [False, True])
@pytest.mark.parametrize("is_multi_label", [False, True])
def test_fit_equals_logistic_regression(monkeypatch, use_minibatches, is_multi_label):
    if use_minibatches:
        monkeypatch.setattr(heads, "_MAX_FULL_BATCH_COST", 0)
        monkeypatch.setattr(heads, "_MIN_STEP_COUNT", 300)
        monkeypatch.setattr(features, "MAX_MEMORY_BYTES", 0)
    vectors, classes = make_blobs()
    labels = make_labels([[label, (label + 1) % 5] for label in classes] if is_multi_label else classes, 5)
    dataset = TrainingSet(cache_features(x=vectors), labels, is_multi_label, CPU)
    step_count = heads.count_steps(dataset)
    assert step_count == (300 if use_minibatches else 0)
    progress = []
    head = heads.fit_head(dataset, 10, 0, step_count, lambda *counts: progress.append(counts))
    assert progress == [(1, 0)] * step_count
    scores = head.compute_scores(torch.from_numpy(vectors))
    model = LogisticRegression(alpha=10, tol=1e-8)
    if is_multi_label:
        model = OneVsRestClassifier(model).fit(scale(vectors), labels.toarray())
    else:
        model.fit(scale(vectors), classes)
    actual = scores.sigmoid() if is_multi_label else scores.softmax(1)
    assert actual.numpy() == pytest.approx(model.predict_proba(scale(vectors)), abs=0.01 if use_minibatches else 0.002)


def test_selection_finds_the_informative_features():
    vectors, classes = make_blobs()
    dataset = TrainingSet(cache_features(noise=vectors[::-1] % 1, signal=vectors), make_labels(classes, 5), False, CPU)
    fit_head = partial(heads.fit_head, seed=0, step_count=0)
    head, description = select_head(dataset, [("noise",), ("signal",)], [0.1, 1.0], seed=0, fit_head=fit_head)
    assert head.feature_names == ("signal",)
    assert "chosen on 60" in description


def test_loss_decides_only_between_heads_with_similar_error_counts():
    results = [ValidationMetrics(35, 360), ValidationMetrics(37, 130), ValidationMetrics(50, 100)]
    assert find_best_index(results, is_multi_label=False) == 1
    assert find_best_index(results, is_multi_label=True) == 2


def test_duplicate_feature_is_not_a_candidate():
    vectors, _ = make_blobs()
    feature_sets = list_feature_sets(cache_features(cls=vectors, patches=-vectors, pooled=vectors))
    assert feature_sets == [("cls",), ("patches",), ("cls", "patches")]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 30)), min_size=1, max_size=60), st.integers(0, 5))
def test_validation_split_shares_no_image_with_train_and_leaves_every_class(rows, seed):
    classes, image_ids = np.array(rows).T
    train_indices, validation_indices = split_validation(make_labels(classes, 5), image_ids * 5 + classes, seed)
    assert sorted([*train_indices, *validation_indices]) == list(range(len(rows)))
    assert not {rows[index] for index in train_indices} & {rows[index] for index in validation_indices}
    assert set(classes[train_indices]) == set(classes)


def test_smaller_shot_sample_is_a_subset_for_any_row_order():
    images = pl.DataFrame({"id": list(map(str, range(40))), "labels": [[index % 4] for index in range(40)]})
    two_shots = sample_shots(images, 2, seed=0)
    five_shots = sample_shots(images.reverse(), 5, seed=0)
    assert sorted(two_shots["labels"].explode()) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert set(two_shots["id"]) < set(five_shots["id"])
    assert set(two_shots["id"]) != set(sample_shots(images, 2, seed=1)["id"])


CLASS_LISTS = st.lists(st.sets(st.integers(0, 5), min_size=1, max_size=2).map(sorted), min_size=1, max_size=25)


@settings(max_examples=40)
@given(CLASS_LISTS, CLASS_LISTS, st.sampled_from([7, 60, 2**20]), st.booleans())
def test_rankings_equal_scikit_learn(monkeypatch, query_classes, gallery_classes, max_block_pairs, has_ties):
    monkeypatch.setattr(knn, "_MAX_BLOCK_PAIRS", max_block_pairs)
    rng = np.random.default_rng(len(query_classes))

    def sample_vectors(row_count):
        vectors = np.eye(4)[rng.integers(4, size=row_count)] if has_ties else rng.normal(size=(row_count, 4))
        return vectors.astype("f4")

    queries, gallery = sample_vectors(len(query_classes)), sample_vectors(len(gallery_classes))
    query_labels, gallery_labels = make_labels(query_classes, 6), make_labels(gallery_classes, 6)
    results = knn.rank_gallery(queries, query_labels, cache_features(x=gallery), gallery_labels, CPU)
    neighbor_lists = knn.find_neighbors(queries, cache_features(x=gallery), CPU)
    similarities = normalize(queries) @ normalize(gallery).T
    relevance = (query_labels @ gallery_labels.T).toarray() > 0
    for result, neighbors, scores, is_relevant in zip(results, neighbor_lists, similarities, relevance, strict=True):
        order = np.lexsort((is_relevant, -scores))
        assert result.first_relevant_rank == (is_relevant[order].argmax() + 1 if is_relevant.any() else None)
        expected_precision = average_precision_score(is_relevant, scores) if is_relevant.any() else 0
        assert result.average_precision == pytest.approx(expected_precision)
        assert [is_relevant[index] for index, _ in result.neighbors] == list(is_relevant[order[:5]])
        for actual in (result.neighbors, neighbors):
            assert [scores[index] for index, _ in actual] == pytest.approx(scores[order[:5]], abs=1e-6)
            assert [similarity for _, similarity in actual] == pytest.approx(scores[order[:5]], abs=1e-6)


def test_multi_label_metrics_equal_scikit_learn():
    rng = np.random.default_rng(0)
    class_names = np.array([*"abcd"])
    label_mask = rng.random((80, 4)) < [0.5, 0.3, 0.1, 0]
    label_mask[~label_mask.any(axis=1), 0] = True
    scores = (label_mask + rng.normal(size=label_mask.shape)).round(1)
    answers = [
        Answer(
            id=str(index),
            cluster=str(index),
            prompt="",
            kind="label",
            gold="a",
            status="correct",
            score=1.0,
            accepted=tuple(class_names[is_gold].tolist()),
            extra={"rank": 1, "scores": dict(zip("abcd", class_scores.tolist(), strict=True))},
        )
        for index, (is_gold, class_scores) in enumerate(zip(label_mask, scores, strict=True))
    ]
    report = probe.PROBE.analyze_answers(to_frame(answers, Answer))
    expected = {
        "map": average_precision_score(label_mask[:, :3], scores[:, :3]),
        "auroc": roc_auc_score(label_mask[:, :3], scores[:, :3]),
        "micro_auroc": roc_auc_score(label_mask, scores, average="micro"),
    }
    for name, value in expected.items():
        assert report.metrics[name] == pytest.approx(100 * value)
        assert 100 * value - 20 < report.intervals[name][0] < 100 * value - 2


def test_paper_classifiers_equal_an_autograd_training_loop():
    vectors, classes = make_blobs()
    vectors = scale(vectors).astype("f4")
    trainer = GridTrainer([("x",)], step_count=20, seed=0, on_progress=ignore_progress)
    actual = trainer.train_classifiers(TrainingSet(cache_features(x=vectors), make_labels(classes, 5), False, CPU))
    initial_stack = 0.01 * torch.randn(6, 5, 12, generator=torch.Generator().manual_seed(0))
    for initial_weights, rate in zip(initial_stack, (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025), strict=True):
        weights = initial_weights.clone().requires_grad_()
        bias = torch.zeros(5, requires_grad=True)
        optimizer = torch.optim.Adam([weights, bias])
        for step, batch in enumerate(islice(heads.iter_shuffled_batches(300, 128, np.random.default_rng(0)), 20)):
            optimizer.param_groups[0]["lr"] = rate * (1 + np.cos(np.pi * step / 20)) / 2
            optimizer.zero_grad()
            scores = torch.tensor(vectors[batch]) @ weights.T + bias
            torch.nn.functional.cross_entropy(scores, torch.tensor(classes[batch])).backward()
            optimizer.step()
        torch.testing.assert_close(actual[("x",), rate].weights, weights.detach(), atol=1e-4, rtol=0)


def test_triplet_gradient_equals_autograd():
    torch.manual_seed(0)
    stack = torch.randn(2, 7, 5, requires_grad=True)
    vectors = torch.randn(30, 5)
    sum(torch.nn.functional.triplet_margin_loss(*(vectors @ weights.T).chunk(3)) for weights in stack).backward()
    torch.testing.assert_close(compute_triplet_gradient(stack.detach(), vectors, None), stack.grad, atol=1e-4, rtol=0)


def test_triplet_positive_is_another_image_of_a_shared_class():
    labels = make_labels([[0], [0], [0, 1], [1], [2]], 3)
    anchors, positives, negatives = next(iter_triplets(labels, np.random.default_rng(0))).reshape(3, -1)
    assert set(zip(anchors, positives, strict=True)) == {(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1), (2, 3), (3, 2)}
    assert set(negatives) == set(range(5))


def test_paper_protocol_ranks_classes_among_ten_neighbors():
    gallery_labels = make_labels([[1], [1], [0], [2, 3], *[[1]] * 6, [4]], 6)
    head = LinearHead(("x",), torch.ones(1, 1), torch.zeros(1))
    ranker = ClassRanker(head, cache_features(x=np.arange(1, 12)[:, None]), gallery_labels, np.arange(11)[::-1].copy())
    query_labels = make_labels([[0], [1], [4], [0, 2, 5]], 6)
    results = list(ranker.rank_classes(np.zeros((4, 1), "f4"), query_labels))
    assert [result.first_relevant_rank for result in results] == [2, 1, None, 2]
    expected = [average_precision_score(is_gold, [-3, -1, -4, -4, -99, -99]) for is_gold in query_labels.toarray()]
    assert [result.average_precision for result in results] == pytest.approx(expected)
    assert expected[0] == 0.5
    assert [index for index, _ in results[0].neighbors] == [0, 1, 2, 3, 4]
