"""Small benchmarks and in-process models for the tests of the pipeline."""

import json
import subprocess
import sys
from pathlib import Path

from PIL import Image

import eyechart

DEMO_IMAGES = sorted((Path(eyechart.__file__).parent / "demo_data").glob("*.jpg"))
CLI_COMMAND = [sys.executable, "-m", "eyechart"]


def run_cli(*arguments, **options):
    return subprocess.run([*CLI_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_color_benchmark(directory, image_count=6, questions_per_image=3):
    """Write yes/no questions about `image_count` solid-color images, whose index is red + 256 * green."""
    rows = []
    for image_index in range(image_count):
        green, red = divmod(image_index, 256)
        Image.new("RGB", (8, 8), (red, green, 0)).save(Path(directory, f"{image_index}.png"))
        rows += [
            {
                "id": f"{image_index}-{offset}",
                "images": [f"{image_index}.png"],
                "question": f"Is it {image_index + offset}?",
                "answer": "no" if offset else "yes",
            }
            for offset in range(questions_per_image)
        ]
    return write_rows(Path(directory, "colors.jsonl"), rows)


class OracleModel:
    """Answers the questions of `write_color_benchmark` from the image's pixels, and records every request."""

    def __init__(self, version="1"):
        self.version = version
        self.received_requests = []

    def generate(self, requests):
        for request in requests:
            red, green, _ = eyechart.load_image(request.images[0]).getpixel((0, 0))
            self.received_requests.append(request)
            yield "Yes" if f"Is it {red + 256 * green}?" in request.text else "No"


class StubModel:
    """Replies with `reply`, or with `reply(request)` if it is callable, and records every request."""

    def __init__(self, reply, version="1"):
        self.reply = reply
        self.version = version
        self.received_requests = []

    def get_identity(self):
        """Only `version` identifies it, so that a test can script an outage and a recovery of one model."""

    def generate(self, requests):
        self.received_requests += requests
        return [self.reply(request) if callable(self.reply) else self.reply for request in requests]
