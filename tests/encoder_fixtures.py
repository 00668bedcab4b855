"""Small data sets of real image files, a minimal encoder, and features from arrays."""

from pathlib import Path

import numpy as np
import polars as pl
import torch
from PIL import Image

import eyechart
from eyechart.encoders.features import FeatureMatrix
from eyechart.encoders.labels import build_label_matrix
from eyechart.storage.feature_cache import FeatureCache, compute_keys

DEMO_IMAGES = sorted((Path(eyechart.__file__).parent / "demo_data").glob("*.jpg"))
COLORS = {"red": (150, 110, 110), "green": (110, 150, 110), "blue": (110, 110, 150), "grey": (120, 120, 120)}
CPU = torch.device("cpu")


class MeanColorEncoder:
    """The mean color of the image and of its left edge, and the maximum of each channel."""

    version = "1"

    def __init__(self):
        self.image_count = 0

    def prepare(self, image):
        return torch.from_numpy(np.array(image.resize((8, 8)), dtype=np.float32) / 255 - 0.5)

    def encode(self, images):
        self.image_count += len(images)
        pixels = torch.stack(list(images))
        return {"cls": pixels.mean((1, 2)), "cls2": pixels[:, :, 0].mean(1), "patches": pixels.amax((1, 2))}

    def encode_text(self, texts):
        return [np.array(COLORS[text.split()[-1].strip(".")]) / 255 - 0.5 for text in texts]


def write_color_image(path, color, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).normal(color, 12, (12, 16, 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


def write_split_files(directory, class_names=("red", "green", "blue"), train_count=6, test_count=3, seed=0):
    """Write train.csv, test.csv, classes.txt and the images. The counts are per class."""
    for split, count in {"train": train_count, "test": test_count}.items():
        rows = []
        for label, name in enumerate(class_names):
            rows += [(f"{split}/{name}{index}.png", label) for index in range(count)]
        for index, (path, label) in enumerate(rows):
            write_color_image(directory / path, COLORS[class_names[label]], [seed, len(split), index])
        (directory / f"{split}.csv").write_text("".join(f"{path},{label}\n" for path, label in rows))
    (directory / "classes.txt").write_text("\n".join(class_names))
    return directory


def cache_features(**arrays):
    """Write the named arrays to a new feature cache, and return them as a `FeatureMatrix`."""
    arrays = {name: np.asarray(rows, np.float32) for name, rows in arrays.items()}
    cache = FeatureCache("arrays", {name: f"{hash(rows.tobytes())}{rows.shape}" for name, rows in arrays.items()})
    row_count = len(next(iter(arrays.values())))
    keys = compute_keys(map(str, range(row_count)))
    cache.append_features(keys, arrays)
    return FeatureMatrix(cache, cache.find_rows(keys), tuple(arrays))


def make_labels(rows, class_count):
    """Each row is a class index or a list of them."""
    class_lists = [np.atleast_1d(row).tolist() for row in rows]
    return build_label_matrix(pl.Series(class_lists, dtype=pl.List(pl.Int64)), class_count)
