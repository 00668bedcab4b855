"""State that is not in an object's attributes is part of a custom model's identity, unless it varies by process."""

import io
import itertools
import re
from collections import defaultdict
from functools import cache
from pathlib import Path
from types import MappingProxyType

import pydantic
import pytest

from eyechart.models.object_identity import ObjectIdentity


class StatefulModel:
    version = "1"

    def __init__(self, value):
        self.value = value


@cache
def f():
    """A cached function is pickled as its name, which here has one character."""


def compute_state(value):
    return ObjectIdentity(StatefulModel(value)).fields["state"]


def make_settings(text):
    class Settings(pydantic.BaseModel):
        name: str = "settings"
        _prompt: str = ""

    settings = Settings()
    settings._prompt = text
    return settings


@pytest.mark.parametrize(
    "make_value",
    [
        re.compile,
        io.StringIO,
        itertools.cycle,
        make_settings,
        lambda text: text.format,
        lambda text: {"key": text}.get,
        lambda text: {text: 1}.keys(),
        lambda text: MappingProxyType({"key": text}),
        lambda text: defaultdict(lambda: text),
        lambda text: memoryview(text.encode()),
        lambda text: (character for character in text),
        lambda text: (f, text),
    ],
)
def test_state_depends_only_on_the_value(make_value):
    first, copy, other = make_value("a"), make_value("a"), make_value("b")
    assert compute_state(first) == compute_state(copy) != compute_state(other)


@pytest.mark.slow
def test_torch_dtype_counts_and_the_salted_hash_of_a_generation_config_does_not():
    import torch
    from transformers import GenerationConfig

    assert compute_state(torch.float16) != compute_state(torch.float32)
    first, second = GenerationConfig(), GenerationConfig()
    first._original_object_hash, second._original_object_hash = 1, 2
    assert compute_state(first) == compute_state(second)


def test_first_attribute_that_a_command_sets_keeps_the_identity():
    model = StatefulModel.__new__(StatefulModel)
    identity = ObjectIdentity(model)
    model.value = "loaded"
    identity.record_side_effects()
    assert ObjectIdentity(model).fields == identity.fields


def test_module_that_a_function_imports_when_called_counts(monkeypatch):
    def load_prompt():
        from lazy_package import prompts

        return prompts.PROMPT

    Path("lazy_package").mkdir()
    path = Path("lazy_package/prompts.py")
    path.write_text("PROMPT = 'a'")
    monkeypatch.syspath_prepend(Path.cwd())
    state = compute_state(load_prompt)
    assert compute_state(load_prompt) == state
    path.write_text("PROMPT = 'b'")
    assert compute_state(load_prompt) != state
