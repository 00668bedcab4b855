import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "counting_benchmark.py"
# Reads the count from the red channel, and adds an error that depends on the green channel.
MODELS_SOURCE = """
import eyechart

class Counter:
    version = "1"
    max_error = 1

    def generate(self, requests):
        return list(map(self.count_objects, requests))

    def count_objects(self, request):
        if not request.images:
            return "3"
        count, noise, _ = eyechart.load_image(request.images[0]).getpixel((0, 0))
        return f"There are {count + noise % (self.max_error + 1)}."

class NoisyCounter(Counter):
    max_error = 6
"""


@pytest.fixture
def counting_directory(monkeypatch):
    """The working directory, with counts.csv of 400 images, counting_benchmark.py and counting_models.py."""
    shutil.copy(EXAMPLE_PATH, ".")
    Path("counting_models.py").write_text(MODELS_SOURCE)
    lines = ["image,object,count"]
    for index in range(400):
        count = 1 + index % 9
        Image.new("RGB", (4, 4), (count, index * 7 % 251, index // 251)).save(f"{index}.png")
        lines.append(f"{index}.png,birds,{count}")
    Path("counts.csv").write_text("\n".join(lines))
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    yield Path.cwd()
    for name in ("counting_benchmark", "counting_models"):
        sys.modules.pop(name, None)
