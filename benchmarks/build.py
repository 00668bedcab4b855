"""Time and peak memory of `eyechart build`, and of the audit of its output, up to a million questions.

python benchmarks/build.py [QUESTIONS...] [--only SOURCE...] [--audit] [--python] [--keep DIR]

`classes` is 2,000 class directories with a taxonomy of two more levels: 11 questions per image.
`bare` is the same directories without the taxonomy: 5 questions per image.
`catalogue` is ChinaHeritaQA's layout with 1,000 sites: 14 questions per image.
The images are distinct 16×16 files, which are hashed and copied. Real images add their read and write time.
"""

import argparse
import io
import json
import math
import random
import shutil
import string
import tempfile
from pathlib import Path

from PIL import Image
from scale import measure_command

CLASS_COUNT = 2000
SITE_COUNT = 1000
FOREIGN_SITE_COUNT = 23
FOREIGN_IMAGE_COUNT = 133
rng = random.Random(0)


def make_latin_text(word_count):
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(word_count))


def make_bilingual_text(word_count):
    chinese = "".join(chr(rng.randrange(0x5000, 0x6000)) for _ in range(2 * word_count))
    return {"cn": chinese, "en": make_latin_text(word_count)}


def write_images(directories, image_count):
    for directory in directories:
        directory.mkdir(parents=True)
    for index in range(image_count):
        buffer = io.BytesIO()
        Image.frombytes("RGB", (16, 16), rng.randbytes(768)).save(buffer, "BMP")
        (directories[index % len(directories)] / f"{index}.bmp").write_bytes(buffer.getvalue())


def write_classes(directory, question_count, questions_per_image=5):
    names = [make_latin_text(2) for _ in range(CLASS_COUNT)]
    write_images([directory / name for name in names], math.ceil(question_count / questions_per_image))
    return names


def write_classes_with_taxonomy(directory, question_count):
    genera = [make_latin_text(1) for _ in range(CLASS_COUNT // 5)]
    families = [make_latin_text(1) for _ in range(CLASS_COUNT // 50)]
    names = write_classes(directory, question_count, questions_per_image=11)
    rows = [f"{name},{genera[index // 5]},{families[index // 50]}\n" for index, name in enumerate(names)]
    (directory / "taxonomy.csv").write_text("species,genus,family\n" + "".join(rows))


def write_catalogue(directory, question_count):
    provinces = [make_bilingual_text(1) for _ in range(30)]
    site_types = [make_bilingual_text(1) for _ in range(3)]
    dynasties = [make_bilingual_text(1) for _ in range(16)]

    def make_site():
        texts = {name: make_bilingual_text(8) for name in ("History_background", "Main_function", "BUilding_use")}
        categories = {"City": rng.choice(provinces), "Type": rng.choice(site_types), "Dynast": rng.choice(dynasties)}
        return {"Name": make_bilingual_text(3), "Brief_intro": make_bilingual_text(25), **texts, **categories}

    sites = {f"site{index}": make_site() for index in range(SITE_COUNT)}
    foreign_sites = {f"site{index}": make_site() for index in range(FOREIGN_SITE_COUNT)}
    write_images([directory / "Images/Image_data" / key for key in sites], math.ceil(question_count / 14))
    write_images([directory / "Images/worlds_data" / key for key in foreign_sites], FOREIGN_IMAGE_COUNT)
    european_eras = [make_bilingual_text(2) for _ in range(10)]
    tables = {
        "heritage_meta_weibo_V1": sites,
        "heritage_brief_intro": sites,
        "world_heritage_info_V1": foreign_sites,
        "dynast_list_V1": {"chinese_dynasties": dynasties, "Euro_dynasties": european_eras},
    }
    for name, content in tables.items():
        (directory / f"{name}.json").write_text(json.dumps(content))


SOURCE_WRITERS = {"classes": write_classes_with_taxonomy, "bare": write_classes, "catalogue": write_catalogue}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--only", nargs="+", choices=SOURCE_WRITERS, default=list(SOURCE_WRITERS))
    parser.add_argument("--audit", action="store_true", help="also audit each benchmark, with its images")
    parser.add_argument("--python", action="store_true", help="time the functions instead of the commands")
    parser.add_argument("--keep", type=Path, help="store the sources in this directory, and reuse them")
    arguments = parser.parse_args()
    for name in arguments.only:
        for size in arguments.sizes:
            with tempfile.TemporaryDirectory() as temporary_directory:
                directory = (arguments.keep or Path(temporary_directory)) / f"{name}-{size}"
                if not directory.exists():
                    SOURCE_WRITERS[name](directory / "source", size)
                for previous_output in ("built", "cache"):
                    shutil.rmtree(directory / previous_output, ignore_errors=True)
                timings = f"build {measure_command(directory, arguments.python, 'build', 'source', out='built')}"
                question_count = json.loads((directory / "built/build.json").read_text())["total"]
                if arguments.audit:
                    timings += f"; audit {measure_command(directory, arguments.python, 'audit', 'built')}"
                print(f"{name:10} {question_count:>9,} questions: {timings}", flush=True)


if __name__ == "__main__":
    main()
