"""Feature extraction against a baseline transformers loop and against the forward pass alone.

    python benchmarks/encoders_extraction.py IMAGE_DIRECTORY [--model NAME] [--count N]

All models are loaded and warm. eyechart's time includes hashing, decoding, preprocessing and writing an empty cache.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from eyechart.config.model import ModelSettings
from eyechart.encoders.executors import open_executor
from eyechart.encoders.features import FeatureExtractor
from eyechart.models.local.onednn import pack_linears
from eyechart.storage.reply_store import ReplyStore
from eyechart.types import ImageRef


@torch.no_grad()
def main(directory: Path, model_name: str, image_count: int) -> None:
    *paths, warmup_path = map(str, sorted(directory.glob("*.jpg"))[: image_count + 1])
    processor = AutoImageProcessor.from_pretrained(model_name)
    model = AutoModel.from_pretrained(model_name).eval()

    def preprocess_images(batch) -> torch.Tensor:
        return processor(images=[Image.open(path).convert("RGB") for path in batch], return_tensors="pt").pixel_values

    def measure_rate(encode: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
        start_time = time.perf_counter()
        vectors = encode()
        return len(paths) / (time.perf_counter() - start_time), vectors

    def run_model(batches) -> np.ndarray:
        return torch.cat([model(batch).last_hidden_state[:, 0] for batch in batches]).numpy()

    def extract_features(batch: list[str]) -> np.ndarray:
        digests = store.get_file_digests(batch)
        rows, _ = extractor.extract_rows([ImageRef(path, digests[path]) for path in batch])
        return extractor.cache.read_rows(rows, ["cls"])

    pixels = preprocess_images(paths)
    run_model([pixels[:2]])
    lazy_batches = map(preprocess_images, batched(paths, 16, strict=False))
    baselines = {
        "transformers loop, batches of 16": measure_rate(lambda: run_model(lazy_batches)),
        "forward pass alone": measure_rate(lambda: run_model(pixels.split(16))),
    }
    if pack_linears(model):
        run_model([pixels[:8]])
        baselines["forward pass alone on oneDNN"] = measure_rate(lambda: run_model(pixels.split(8)))
    with tempfile.TemporaryDirectory() as os.environ["EYECHART_CACHE"], ReplyStore() as store:
        extractor = FeatureExtractor(open_executor(model_name, ModelSettings(device="cpu"), store))
        extract_features([warmup_path])
        rate, vectors = measure_rate(lambda: extract_features(paths))
        cached_rate, _ = measure_rate(lambda: extract_features(paths))
    print(f"eyechart: {rate:.1f} images/s; from the cache: {cached_rate:,.0f} images/s")
    for name, (baseline_rate, expected) in baselines.items():
        max_error = np.abs(vectors - expected).max()
        print(f"{name}: {baseline_rate:.1f} images/s; ratio {rate / baseline_rate:.2f}; max difference {max_error:.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--count", type=int, default=128)
    arguments = parser.parse_args()
    main(arguments.directory, arguments.model, arguments.count)
