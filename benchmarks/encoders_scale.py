"""Time and peak memory of retrieval and of one probe fit, on synthetic features in a real cache on disk.

    python benchmarks/encoders_scale.py retrieve probe
    python benchmarks/encoders_scale.py rank fit --train 2686843 --test 1000 --classes 100 --epochs 1

The defaults are products10k's sizes. Each class is a random center with Gaussian noise, and classes differ in size.
`retrieve` and `probe` run end to end, from hashing a one-pixel file for each image to the report, with the features
already cached and the probe's penalty fixed. `rank` and `fit` are their numerical parts alone, and need no files.
Retrieval's first queries are checked against scikit-learn, after the peak memory is read.
"""

import argparse
import hashlib
import io
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import torch
from PIL import Image

import eyechart
from eyechart.config.model import ModelSettings
from eyechart.encoders.features import FeatureMatrix
from eyechart.encoders.head_selection import DEFAULT_PENALTY, evaluate_head
from eyechart.encoders.heads import TrainingSet, count_steps, fit_head
from eyechart.encoders.knn import rank_gallery
from eyechart.encoders.labels import build_label_matrix
from eyechart.encoders.spec import find_encoder
from eyechart.storage.feature_cache import FeatureCache, compute_keys

CPU = torch.device("cpu")
NOISE_STD = 2.0
CHECKED_QUERY_COUNT = 50
BLOCK_SIZE = 2**15
PIXEL_FILE = io.BytesIO()
Image.new("RGB", (1, 1)).save(PIXEL_FILE, "PNG")


class CacheOnlyEncoder:
    version = "1"

    def encode(self, images):
        raise AssertionError("every feature should be in the cache")


def make_image_bytes(image_index: int) -> bytes:
    return PIXEL_FILE.getvalue() + b"%d" % image_index


def write_files(directory: Path, train: TrainingSet, test: TrainingSet) -> None:
    for name, split, start in (("train", train, 0), ("test", test, train.image_count)):
        lines = []
        for index, label in enumerate(split.labels.indices, start):
            path = f"{index // 1000}/{index}.png"
            if index % 1000 == 0:
                (directory / path).parent.mkdir(parents=True)
            (directory / path).write_bytes(make_image_bytes(index))
            lines.append(f"{path},{label}\n")
        (directory / f"{name}.csv").write_text("".join(lines))


def generate_splits(train_count: int, test_count: int, class_count: int, dimension: int) -> list[TrainingSet]:
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((class_count, dimension), np.float32)
    priors = rng.gamma(3, size=class_count)
    priors /= priors.sum()
    classes = np.concatenate([np.sort(rng.choice(class_count, size, p=priors)) for size in (train_count, test_count)])
    spec = find_encoder(CacheOnlyEncoder(), ModelSettings(), None)
    cache = FeatureCache(spec.name, spec.identity)
    keys = compute_keys(hashlib.sha256(make_image_bytes(index)).hexdigest() for index in range(len(classes)))
    for start in range(0, len(classes), BLOCK_SIZE):
        means = centers[classes[start : start + BLOCK_SIZE]]
        vectors = means + NOISE_STD * rng.standard_normal(means.shape, np.float32)
        cache.append_features(keys[start : start + BLOCK_SIZE], {"cls": vectors})
    labels = build_label_matrix(pl.Series(classes[:, None]).arr.to_list(), class_count)
    dataset = TrainingSet(FeatureMatrix(cache, cache.find_rows(keys), ("cls",)), labels, False, CPU)
    return [dataset.select_images(indices) for indices in np.split(np.arange(len(classes)), [train_count])]


def read_clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def print_usage(label: str, start_times: np.ndarray) -> None:
    wall_seconds, cpu_seconds = read_clocks() - start_times
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"{label}: {wall_seconds:.0f} s ({cpu_seconds:.0f} s of CPU); peak memory {peak_gigabytes:.2f} GB", flush=True
    )


def check_precisions(train: TrainingSet, test: TrainingSet, precisions: list[float]) -> None:
    from sklearn.metrics import average_precision_score
    from sklearn.metrics.pairwise import cosine_similarity

    query_count = min(CHECKED_QUERY_COUNT, 10**7 // train.image_count)
    queries = test.features.read_rows(slice(query_count))
    similarities = np.hstack([cosine_similarity(queries, block) for _, block in train.features.iter_blocks(BLOCK_SIZE)])
    relevance = (test.labels[:query_count] @ train.labels.T).toarray()
    expected = [average_precision_score(*pair) for pair in zip(relevance, similarities, strict=True)]
    max_error = np.abs(np.subtract(expected, precisions[:query_count])).max()
    print(f"{query_count} average precisions differ from scikit-learn's by at most {max_error:.0e}")


def main(tasks: list[str], epochs: int, **sizes: int) -> None:
    train, test = generate_splits(sizes["train"], sizes["test"], sizes["classes"], sizes["width"])
    print(f"{sizes}: {4 * sizes['width'] * (train.image_count + test.image_count) / 1e9:.2f} GB of features")
    precisions = []
    directory = Path(os.environ["EYECHART_CACHE"], "synthetic")
    if {"retrieve", "probe"} & {*tasks}:
        write_files(directory, train, test)
    if "retrieve" in tasks:
        start_times = read_clocks()
        result = eyechart.retrieve(directory, model=CacheOnlyEncoder(), out=directory / "retrieval")
        print_usage(f"eyechart.retrieve, mAP {result.summary.metrics['map']:.2f}", start_times)
        precisions = [json.loads(extra)["value"] for extra in result.answers["extra"].head(CHECKED_QUERY_COUNT)]
    if "probe" in tasks:
        start_times = read_clocks()
        result = eyechart.probe(directory, model=CacheOnlyEncoder(), out=directory / "probe", l2=DEFAULT_PENALTY)
        print_usage(f"eyechart.probe, top-1 {result.summary.metrics['top1']:.2f}", start_times)
    if "rank" in tasks:
        start_times = read_clocks()
        for span, queries in test.features.iter_blocks(8192):
            results = rank_gallery(queries, test.labels[span], train.features, train.labels, CPU)
            precisions += [result.average_precision for result in results]
        print_usage(f"retrieval, mAP {100 * np.mean(precisions):.2f}", start_times)
    if "fit" in tasks:
        start_times = read_clocks()
        head = fit_head(train, DEFAULT_PENALTY, seed=0, step_count=count_steps(train, epochs))
        accuracy = 100 - 100 * evaluate_head(head, test).error_count / test.image_count
        print_usage(f"one fit of {epochs} epochs and its test, top-1 {accuracy:.2f}", start_times)
    if precisions:
        check_precisions(train, test, precisions)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=["retrieve", "probe", "rank", "fit"])
    for flag, default in {"train": 141_931, "test": 55_376, "classes": 9691, "width": 384, "epochs": 10}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    with tempfile.TemporaryDirectory() as os.environ["EYECHART_CACHE"]:
        main(**vars(parser.parse_args()))
