"""`probe` and `retrieve` end to end, and the feature cache."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from encoder_fixtures import COLORS, DEMO_IMAGES, MeanColorEncoder, write_color_image, write_split_files
from PIL import Image
from typer.testing import CliRunner

import eyechart
from eyechart.cli import app
from eyechart.encoders.features import embed_images
from eyechart.errors import ImageError, InputError, ModelError
from eyechart.files import get_cache_directory


@pytest.fixture
def dataset(tmp_path):
    return write_split_files(tmp_path / "colors")


def read_answers(result):
    return [json.loads(line) for line in (result.folder / "answers.jsonl").read_text().splitlines()]


def add_image(directory, split, name, color, labels):
    write_color_image(directory / name, color, [*name.encode()])
    with (directory / f"{split}.csv").open("a") as file:
        file.write(f"{name},{labels}\n")


def test_probe_and_retrieval_share_features_and_rescore(dataset):
    model = MeanColorEncoder()
    probe_result = eyechart.probe(dataset, model=model)
    retrieval_result = eyechart.retrieve(dataset, model=model)
    assert model.image_count == 27
    assert (probe_result.summary.headline, probe_result.summary.metrics["top1"]) == ("top1", 100)
    assert (retrieval_result.summary.headline, retrieval_result.summary.metrics["map"]) == ("map", 100)
    for result in (probe_result, retrieval_result):
        assert eyechart.score(result.folder).summary == result.summary
        assert 50 < result.summary.intervals[result.summary.headline][0] < 100
        for row in read_answers(result):
            neighbors = row["extra"]["neighbours"]
            assert {neighbor["label"] for neighbor in neighbors} == {row["gold"]}
            assert {Path(neighbor["image"]).parent.name for neighbor in neighbors} == {"train"}


def test_runs_support_compare_report_and_export(dataset, tmp_path):
    run_directories = [
        eyechart.probe(dataset, model=MeanColorEncoder(), features=name).folder for name in ("cls", "patches")
    ]
    comparison = CliRunner().invoke(app, ["compare", *map(str, run_directories)])
    assert comparison.exit_code == 0
    assert "(patches)" in comparison.stdout
    eyechart.report(run_directories[0])
    assert "data:image/" in (run_directories[0] / "report.html").read_text()
    eyechart.export(run_directories[0], format="csv", out=tmp_path / "rows.csv")
    assert len((tmp_path / "rows.csv").read_text().splitlines()) == 10


def test_changed_test_labels_do_not_affect_head_selection(dataset):
    previous_rows = read_answers(eyechart.probe(dataset, model=MeanColorEncoder()))
    (dataset / "test.csv").write_text((dataset / "test.csv").read_text().replace(",0", ",1"))
    result = eyechart.probe(dataset, model=MeanColorEncoder())
    for previous_row, row in zip(previous_rows, read_answers(result), strict=True):
        assert row["reply"] == previous_row["reply"]
        assert row["extra"]["head"] == previous_row["extra"]["head"]
    confusion_table = next(table for table in result.summary.tables if table.title == "Confused classes")
    assert confusion_table.rows == [["green", "red", 3]]


def test_class_absent_from_train_counts_as_wrong(dataset):
    (dataset / "classes.txt").write_text("red\ngreen\nblue\ngrey\nunused")
    add_image(dataset, "test", "grey.png", COLORS["grey"], 3)
    probe = eyechart.probe(dataset, model=MeanColorEncoder()).summary
    retrieval = eyechart.retrieve(dataset, model=MeanColorEncoder()).summary
    assert [probe.metrics["top5"], retrieval.metrics["map"], retrieval.metrics["recall_at_100"]] == [90] * 3
    assert "1 test images are of classes that train lacks" in " ".join(probe.notes)


@pytest.mark.parametrize("command", [eyechart.probe, eyechart.retrieve])
@pytest.mark.parametrize("invalid_path", ["train/red0.png", "test/red0.png"])
def test_invalid_image_leaves_the_run_incomplete_until_replaced(dataset, command, invalid_path):
    content = (dataset / invalid_path).read_bytes()
    (dataset / invalid_path).write_bytes(content[:50])
    summary = eyechart.score(command(dataset, model=MeanColorEncoder(), out="run").folder).summary
    assert (summary.complete, summary.errors, summary.metrics[summary.headline]) == (False, 1, 100)
    assert invalid_path in " ".join(summary.notes)
    (dataset / invalid_path).write_bytes(content)
    model = MeanColorEncoder()
    assert command(dataset, model=model, out="run").summary.complete
    assert model.image_count == 1


def test_duplicates_of_train_images_are_reported(dataset, caplog):
    for source, target in {"train/red0.png": "test/red1.png", "test/blue0.png": "test/blue1.png"}.items():
        (dataset / source).copy(dataset / target)
    eyechart.retrieve(dataset, model=MeanColorEncoder())
    assert f"1 test images are copies of train images: {dataset / 'test/red1.png'}" in caplog.messages


def test_missing_images_stop_the_run_before_encoding(dataset):
    (dataset / "train/red0.png").unlink()
    with pytest.raises(InputError, match=r"(?s)Missing images: 1 of 27.*red0"):
        eyechart.probe(dataset, model=MeanColorEncoder())


def test_multi_label_metrics(dataset):
    for split, count in {"train": 6, "test": 3}.items():
        for index in range(count):
            add_image(dataset, split, f"{split}{index}.png", (150, 150, 110), "0 1")
    metrics = eyechart.probe(dataset, model=MeanColorEncoder()).summary.metrics
    assert [metrics[name] for name in ("top1", "map", "auroc")] == pytest.approx([100] * 3)
    assert eyechart.retrieve(dataset, model=MeanColorEncoder()).summary.metrics["recall_at_1"] == 100


def test_merged_datasets_share_one_head_and_have_separate_metrics(dataset, tmp_path):
    other_dataset = write_split_files(tmp_path / "others", ("grey", "red"), seed=1)
    metrics = eyechart.probe(dataset, other_dataset, model=MeanColorEncoder()).summary.metrics
    assert metrics["top1"] == pytest.approx((9 * metrics["top1/colors"] + 6 * metrics["top1/others"]) / 15)
    assert metrics["top1"] < 100 == metrics["top5"]


def test_shots_and_views_encode_only_the_sampled_images(dataset):
    model = MeanColorEncoder()
    notes = eyechart.probe(dataset, model=model, shots=1, views=2, limit=4).summary.notes
    assert model.image_count == 3 * 3 + 4
    assert "Fitted on 3 train images in 3 views. Features cls, l2 1, by default" in " ".join(notes)
    vectors = np.fromfile(next(get_cache_directory().glob("features/*/0.f32")), "f4").reshape(-1, 3)
    assert len(np.unique(vectors, axis=0)) == 13


def test_zero_shot_needs_class_names_but_no_train_image(dataset):
    model = MeanColorEncoder()
    assert eyechart.probe(dataset, model=model, zero_shot=True, prompt=["{name}", "in {name}"]).summary.accuracy == 100
    assert model.image_count == 9
    (dataset / "classes.txt").unlink()
    with pytest.raises(InputError, match=r"no classes\.txt"):
        eyechart.probe(dataset, model=model, zero_shot=True)


def test_robustness_variants_are_paired_with_the_originals(dataset):
    # Moving two channels by 20 levels turns one of these colors into another.
    result = eyechart.probe(dataset, model=MeanColorEncoder(), features="cls", pgd=[10, 30], corrupt="noise=100")
    variations = result.summary.metrics["variations"]
    assert result.summary.accuracy == 100
    assert variations["pgd=10"]["accuracy"] == 100
    assert variations["pgd=30"]["accuracy"] == 0
    assert variations["noise=100"]["questions"] == 9
    assert variations["noise=100"]["accuracy"] < 100


@pytest.mark.parametrize(("command", "name"), [(eyechart.probe, "top1"), (eyechart.retrieve, "map")])
def test_paper_protocol_metrics_are_prefixed(dataset, command, name):
    result = command(dataset, model=MeanColorEncoder(), protocol="paper", iterations=30, views=2)
    summary = eyechart.score(result.folder).summary
    assert summary == result.summary
    assert (summary.headline, summary.metrics[f"paper_{name}"]) == (f"paper_{name}", 100)
    assert name not in summary.metrics
    assert "best of 24 heads" in " ".join(summary.notes)
    assert "selected on the test set" in " ".join(summary.notes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": "cls+nothing"}, "has cls, cls2, patches"),
        ({"temperature": 1}, "unknown setting `temperature`"),
        ({"iterations": 5}, "only with --protocol paper"),
        ({"zero_shot": True, "shots": 2}, "--shots applies only"),
        ({"pgd": np.array([1, 0])}, "pgd"),
        ({"protocol": "Paper"}, "one of standard, paper"),
        ({"dtype": "float16"}, "does not apply"),
    ],
)
def test_invalid_settings_create_no_run_directory(dataset, settings, message):
    with pytest.raises(InputError, match=message):
        eyechart.probe(dataset, model=MeanColorEncoder(), out="run", **settings)
    assert not Path("run").exists()


def test_cli_runs_probe_and_retrieve(dataset):
    arguments = [str(dataset), "--model", "encoder_fixtures:MeanColorEncoder"]
    assert "pgd=0.5" in CliRunner().invoke(app, ["probe", *arguments, "--pgd", "0.5,2", "--l2", "1"]).stdout
    assert "blur=1" in CliRunner().invoke(app, ["retrieve", *arguments, "--corrupt", "blur=1"]).stdout


def test_cache_is_keyed_by_content_and_version(tmp_path):
    model = MeanColorEncoder()
    first, copy = tmp_path / "a.jpg", tmp_path / "b.jpg"
    for path in (first, copy):
        path.write_bytes(DEMO_IMAGES[0].read_bytes())
    before = embed_images(model, [str(first), str(copy)])
    first.write_bytes(DEMO_IMAGES[1].read_bytes())
    after = embed_images(model, [str(first), str(copy)])
    assert model.image_count == 2
    assert (before == after).all(axis=1).tolist() == [False, True]
    model.version = "2"
    embed_images(model, [str(copy)])
    assert model.image_count == 3


def test_invalid_features_are_not_cached():
    model = MeanColorEncoder()
    paths = [str(path) for path in DEMO_IMAGES[:2]]
    model.get_identity = lambda: None  # so that replacing `encode` leaves the cache key unchanged
    model.encode = lambda images: [[1.0], [np.nan]]
    with pytest.raises(ImageError, match=f"{DEMO_IMAGES[1].name}: its features are not finite"):
        embed_images(model, paths)
    with pytest.raises(ModelError, match="must have 1 rows"):
        embed_images(model, paths)
    model.encode = lambda images: [[1.0, 2.0]]
    with pytest.raises(ModelError, match="new `version`"):
        embed_images(model, paths)


EXITING_SCRIPT = """
import os, sys, time
from eyechart.encoders.features import embed_images
from eyechart.files import get_cache_directory

class CornerPixelEncoder:
    version = "1"
    image_count = 0

    def prepare(self, image):
        if image.getpixel((0, 0))[0] == int(sys.argv[1]):
            while not any(keys.stat().st_size for keys in get_cache_directory().glob("features/*/keys")):
                time.sleep(0.01)
            os._exit(9)
        return image

    def encode(self, images):
        self.image_count += len(images)
        return [image.getpixel((0, 0)) for image in images]

model = CornerPixelEncoder()
print(embed_images(model, sys.argv[2:])[:, 0].astype(int).tolist(), model.image_count)
"""


def test_extraction_resumes_after_a_kill_with_partial_writes(tmp_path):
    paths = [str(tmp_path / f"{shade}.png") for shade in range(30)]
    for shade, path in enumerate(paths):
        Image.new("RGB", (4, 4), (shade, 0, 0)).save(path)

    def run_script(exit_shade):
        command = [sys.executable, "-c", EXITING_SCRIPT, exit_shade, *paths]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert run_script("29").returncode == 9
    (directory,) = get_cache_directory().glob("features/*/")
    cached_count = (directory / "keys").stat().st_size // 16
    for name in ("keys", "0.f32"):
        with (directory / name).open("ab") as file:
            file.write(b"extra")
    assert cached_count >= 8
    assert run_script("99").stdout.strip() == f"{list(range(30))} {30 - cached_count}"
    os.truncate(directory / "0.f32", 100)
    assert "damaged; delete it" in run_script("99").stderr


def test_dinov2_classifies_flowers(test_data, tmp_path):
    flowers = test_data / "flowers102"
    for name in ("train.csv", "test.csv"):
        rows = (flowers / "benchmark/machine-oriented/flowers102" / name).read_text().splitlines()
        (tmp_path / name).write_text("\n".join(row for row in rows if row.endswith((",0", ",1", ",2"))))
    result = eyechart.probe(tmp_path, images=flowers, model="facebook/dinov2-small", shots=2)
    assert (result.summary.questions, result.summary.metrics["top1"]) == (9, 100)
