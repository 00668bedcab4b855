"""Custom models and encoders share stored output exactly when their code and state are equal."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from encoder_fixtures import write_split_files
from helpers import write_color_benchmark

import eyechart
from eyechart.models.object_identity import ObjectIdentity

PREFIX = "Yes"


@pytest.fixture
def benchmark(tmp_path):
    return write_color_benchmark(tmp_path)


class ConfigurableModel:
    version = "1"

    def __init__(self, reply="yes", **attributes):
        self.reply = reply
        self.call_count = 0
        self.lock = threading.Lock()
        vars(self).update(attributes)

    def generate(self, requests):
        self.call_count += len(requests)
        self.lazy_state = [1, 2, 3]
        return [self.reply() if callable(self.reply) else self.reply for _ in requests]


class SlottedConfig:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def get_state(value):
    return ObjectIdentity(ConfigurableModel(value=value)).fields["state"]


def make_closure(value):
    return lambda: value


def test_two_objects_of_one_class_and_version_get_their_own_replies(benchmark):
    summaries = [eyechart.run(benchmark, model=ConfigurableModel(reply)).summary for reply in ("yes", "no", "yes")]
    assert [summary.correct for summary in summaries] == [6, 12, 6]
    assert [(summary.new_replies, summary.reused_replies) for summary in summaries] == [(18, 0), (18, 0), (0, 18)]


def test_own_side_effects_keep_the_replies_and_a_changed_attribute_does_not(benchmark):
    model = ConfigurableModel()
    for _ in range(3):
        eyechart.run(benchmark, model=model, out="run")
    assert model.call_count == 18
    model.reply = "no"
    with pytest.raises(eyechart.InputError, match="differs in the model's code or attributes"):
        eyechart.run(benchmark, model=model, out="run")
    assert eyechart.run(benchmark, model=model).summary.correct == 12
    model.lazy_state.append(4)
    assert eyechart.run(benchmark, model=model).summary.new_replies == 18


def test_changed_method_or_global_is_a_new_model(benchmark, monkeypatch):
    model = ConfigurableModel(lambda: PREFIX)
    assert eyechart.run(benchmark, model=model).summary.correct == 6
    monkeypatch.setitem(globals(), "PREFIX", "No")
    assert eyechart.run(benchmark, model=model).summary.correct == 12
    monkeypatch.setattr(ConfigurableModel, "generate", lambda self, requests: ["maybe"] * len(requests))
    assert eyechart.run(benchmark, model=model).summary.unreadable == 18


def test_repaired_model_completes_its_incomplete_run(benchmark):
    assert not eyechart.run(
        benchmark, model=ConfigurableModel(eyechart.Reply(error="down")), out="run"
    ).summary.complete
    assert eyechart.run(benchmark, model=ConfigurableModel(), out="run").summary.complete


@pytest.mark.parametrize(
    "make_value",
    [
        str,
        float,
        make_closure,
        SlottedConfig,
        np.random.default_rng,
        lambda value: Path(str(value)),
        lambda value: {"nested": [{value}]},
        lambda value: np.full(5000, 0.5) + np.eye(1, 5000, 2500)[0] * value,
        lambda value: ConfigurableModel(inner=(value,)).generate,
        lambda value: (str.lower, str.upper)[value - 1],
        lambda value: (np.sum, np.mean)[value - 1],
    ],
)
def test_state_depends_on_the_value_and_not_on_the_object(make_value):
    assert get_state(make_value(1)) == get_state(make_value(1))
    assert get_state(make_value(1)) != get_state(make_value(2))


def test_cyclic_state_is_hashed_and_excessive_nesting_is_refused():
    cycle, nested = [], []
    cycle.append(cycle)
    assert get_state(cycle)
    for _ in range(100_000):
        nested = [nested]
    with pytest.raises(eyechart.InputError, match="give it a `get_identity"):
        get_state(nested)


def test_get_identity_replaces_the_digest_and_none_gives_the_released_identity():
    model = ConfigurableModel(get_identity=lambda: {"prompt": "a"})
    assert ObjectIdentity(model).fields["state"] == {"prompt": "a"}
    assert list(ObjectIdentity(ConfigurableModel(get_identity=lambda: None)).fields) == ["class", "revision"]


@pytest.mark.slow
def test_state_is_equal_in_other_processes():
    Path("client_model.py").write_text(
        "import concurrent.futures, logging, re, openai\n"
        "class Model:\n"
        "    version = '1'\n"
        "    def __init__(self):\n"
        "        self.client = openai.OpenAI(api_key='key', base_url='http://127.0.0.1:1')\n"
        "        self.parts = [{'a', 'b', 'c'}, re.compile('a'), logging.getLogger(), object()]\n"
        "        self.pool = concurrent.futures.ThreadPoolExecutor()\n"
        "    def generate(self, requests):\n"
        "        return [text for text in requests if text in {'x', 'y', 'z'}]\n"
    )
    code = "import client_model as m, eyechart.models.object_identity as i; print(i.ObjectIdentity(m.Model()).fields)"
    outputs = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(outputs) == 1


@pytest.mark.slow
def test_changed_torch_weights_get_new_features(tmp_path):
    import torch

    class LinearEncoder(torch.nn.Module):
        version = "1"

        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.eye(3, dtype=torch.bfloat16))
            self.image_count = 0

        def encode(self, images):
            self.image_count += len(images)
            colors = torch.tensor(np.array([np.asarray(image).mean((0, 1)) for image in images]))
            return (colors.float() @ self.weight.float()).detach().numpy() + 1

    write_split_files(tmp_path)
    encoder = LinearEncoder()
    assert eyechart.retrieve(tmp_path, model=encoder).summary.accuracy == 100
    image_count = encoder.image_count
    eyechart.retrieve(tmp_path, model=encoder)
    assert encoder.image_count == image_count
    encoder.weight.data.zero_()  # through `data`, which leaves the tensor's version counter unchanged
    assert eyechart.retrieve(tmp_path, model=encoder).summary.accuracy < 50
