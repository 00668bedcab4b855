"""Small catalogues and labeled images, and readers for the benchmarks built from them."""

import csv
import json
import runpy
import zlib
from pathlib import Path

import numpy as np
from helpers import read_rows
from PIL import Image

from eyechart.benchmarks.dataset import read_dataset
from eyechart.dataframes import iter_records
from eyechart.datasets.options import ReadOptions
from eyechart.types import LETTERS, Question

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/catalogue"
write_example_catalogue = runpy.run_path(str(EXAMPLE_DIRECTORY / "make.py"))["write_catalogue"]

# species -> (genus, family, bill shape)
BIRDS = {
    "herring gull": ("Larus", "Laridae", "hooked"),
    "mew gull": ("Larus", "Laridae", "dagger"),
    "kelp gull": ("Larus", "Laridae", "hooked"),
    "western gull": ("Larus", "Laridae", "cone"),
    "arctic tern": ("Sterna", "Laridae", "dagger"),
    "roseate tern": ("Sterna", "Laridae", "needle"),
    "rook": ("Corvus", "Corvidae", "cone"),
    "magpie": ("Pica", "Corvidae", "needle"),
}


def write_noise_image(path, seed=None):
    """Write a noise image. The default seed is derived from the names of the file and its directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(zlib.crc32(f"{path.parent.name}/{path.name}".encode()) if seed is None else seed)
    Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path)
    return path


def write_table(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows(rows)
    return path


def write_class_directories(directory, names=tuple(BIRDS), images_per_class=4):
    for name in names:
        for index in range(images_per_class):
            write_noise_image(directory / name / f"{index}.png")
    return directory


def write_birds(directory, images_per_class=4):
    """Write class directories with a taxonomy table and an attribute table."""
    write_class_directories(directory, images_per_class=images_per_class)
    taxonomy = [(species, genus, family) for species, (genus, family, _) in BIRDS.items()]
    attributes = [(species, bill_shape) for species, (_, _, bill_shape) in BIRDS.items()]
    write_table(directory / "taxonomy.csv", [("species", "genus", "family"), *taxonomy])
    write_table(directory / "attributes.csv", [("species", "bill shape"), *attributes])
    return directory


def read_built_rows(result, **tags):
    """Return the rows of a native build that have all of `tags`."""
    rows = read_rows(result.folder / "questions.jsonl")
    return [row for row in rows if tags.items() <= row["tags"].items()]


def get_gold_text(row):
    return row["options"][LETTERS.index(row["answer"])]


def read_questions(path, image_directory=None):
    """Read a benchmark with the reader that `run` uses."""
    options = ReadOptions(images={None: image_directory} if image_directory else {})
    return list(iter_records(read_dataset([path], options).questions, Question))


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))
