"""Writers of question tables in each file type, and a model that answers with an image's color."""

import base64
import csv
import io
import json
import re

import polars as pl
from PIL import Image

from eyechart import load_image
from eyechart.benchmarks.dataset import read_dataset
from eyechart.dataframes import iter_records
from eyechart.datasets.options import ReadOptions
from eyechart.types import Question

COLOR_NAMES = {(255, 0, 0): "red", (0, 128, 0): "green", (0, 0, 255): "blue"}


def make_png(color):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), color).save(file, "PNG")
    return file.getvalue()


def make_base64_png(color):
    return base64.b64encode(make_png(color)).decode()


def make_image_struct(color):
    return {"bytes": make_png(color), "path": None}


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    elif path.suffix == ".parquet":
        pl.DataFrame(rows).write_parquet(path)
    elif path.suffix == ".xlsx":
        pl.DataFrame(rows).write_excel(path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            names = list(dict.fromkeys(name for row in rows for name in row))
            writer = csv.DictWriter(file, names, delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return path


def read_questions(*paths, **options):
    return list(iter_records(read_dataset(paths, ReadOptions(**options)).questions, Question))


def read_image_colors(question):
    return [COLOR_NAMES[Image.open(path).getpixel((0, 0))] for path in question.images]


class ColorOracleModel:
    """Answers with the first image's color, so it is correct only if the image, options and gold are consistent."""

    version = "1"

    def generate(self, requests):
        for request in requests:
            color = COLOR_NAMES[load_image(request.images[0]).getpixel((0, 0))] if request.images else "green"
            if yes_no_match := re.search(r"Is it (\w+)\?", request.text):
                yield "Yes" if yes_no_match[1] == color else "No"
            else:
                option_match = re.search(rf"\b([A-Z])[.:)] {color}", request.text)
                yield option_match[1] if option_match else color
