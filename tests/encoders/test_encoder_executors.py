"""`RayExecutor` on a fake Ray, whose workers cannot read the driver's files and finish out of order."""

from contextlib import contextmanager
from pathlib import Path

import pytest
from encoder_fixtures import MeanColorEncoder, write_split_files
from fake_ray import FakeRay

import eyechart
from eyechart.distributed import pool
from eyechart.errors import ModelError


@contextmanager
def hide_dataset():
    Path("colors").rename("hidden")
    try:
        yield
    finally:
        Path("hidden").rename("colors")


@pytest.fixture(autouse=True)
def fake_cluster(monkeypatch):
    ray = FakeRay(hide_dataset)
    monkeypatch.setattr(pool, "connect_ray", lambda address, stack: ray)
    write_split_files(Path("colors"))
    yield
    assert not ray.actors


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        (eyechart.probe, {"features": "cls", "l2": 1, "views": 1, "pgd": 30}),
        (eyechart.probe, {"zero_shot": True}),
        (eyechart.retrieve, {"corrupt": "noise=100"}),
    ],
)
def test_distributed_answers_equal_local_answers(monkeypatch, command, settings):
    Path("colors/test/green1.png").write_text("invalid")
    model = MeanColorEncoder()
    distributed = command("colors", model=model, batch_size=2, workers=2, **settings)
    monkeypatch.setenv("EYECHART_CACHE", "another cache")
    local = command("colors", model=MeanColorEncoder(), batch_size=2, **settings)
    assert model.image_count == 0
    assert distributed.folder == local.folder
    assert distributed.answers.equals(local.answers)


class VersionChangingEncoder(MeanColorEncoder):
    instance_count = 0

    def __init__(self):
        super().__init__()
        VersionChangingEncoder.instance_count += 1
        self.version = str(VersionChangingEncoder.instance_count)


def test_workers_with_different_weights_stop_the_run():
    with pytest.raises(ModelError, match="different models"):
        eyechart.probe("colors", model=f"{__name__}:VersionChangingEncoder", batch_size=2, workers=2)
