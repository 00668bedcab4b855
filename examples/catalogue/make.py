"""Write the example catalogue, with its images, to a new directory."""

import argparse
import json
import shutil
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from PIL import Image

import eyechart

IMAGE_DIRECTORIES = {"heritage_meta_weibo_V1.json": "Image_data", "world_heritage_info_V1.json": "worlds_data"}


def iter_quadrants() -> Iterator[Image.Image]:
    """Yield each quadrant of each demo image."""
    demo_paths = sorted(Path(eyechart.__file__).parent.glob("demo_data/*.jpg"))
    for column, row, path in product((0, 1), (0, 1), demo_paths):
        with Image.open(path) as image:
            width, height = image.width // 2, image.height // 2
            quadrant = image.crop((column * width, row * height, (column + 1) * width, (row + 1) * height))
        yield quadrant


def write_catalogue(output_directory: Path, trimmed: bool = False) -> Path:
    """Copy the tables and write an image for each of their URLs. `trimmed` drops the sites without images."""
    shutil.copytree(Path(__file__).with_name("DATA"), output_directory)
    quadrants = iter_quadrants()
    for file_name, image_directory in IMAGE_DIRECTORIES.items():
        table_path = output_directory / file_name
        sites = json.loads(table_path.read_text(encoding="utf-8"))
        for key, site in sites.items():
            for url in site["Image URLs"]:
                image_path = output_directory / "Images" / image_directory / key / url.rpartition("\\")[2]
                image_path.parent.mkdir(parents=True, exist_ok=True)
                next(quadrants).save(image_path)
        if trimmed:
            sites = {key: site for key, site in sites.items() if site["Image URLs"]}
            table_path.write_text(json.dumps(sites, ensure_ascii=False), encoding="utf-8")
    return output_directory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--trimmed", action="store_true", help="the later revision, without sites that lack images")
    arguments = parser.parse_args()
    if arguments.output_directory.exists():
        parser.error(f"{arguments.output_directory} exists; pass a new directory")
    write_catalogue(arguments.output_directory, arguments.trimmed)
