"""The self-check detects bugs that are injected into the engine, in float32 and in bfloat16."""

from dataclasses import replace

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from engine_helpers import generate_replies, load_components, make_request

from eyechart import ModelError
from eyechart.compat.transformers import create_model_from_config
from eyechart.models.local import backend as backend_module
from eyechart.models.local import onednn
from eyechart.models.local.engine import model_runner, prompt_tokenizer
from eyechart.models.local.validation import validator
from eyechart.models.local.validation.twin import narrow_config


def flatten_image_positions(monkeypatch):
    original = prompt_tokenizer.compute_positions

    def compute_positions(model, inputs):
        return original(model, {name: value for name, value in inputs.items() if name != "image_grid_thw"})

    monkeypatch.setattr(prompt_tokenizer, "compute_positions", compute_positions)


def shift_output_positions(monkeypatch):
    original = model_runner._pack_tokens

    def pack_tokens(chunks):
        token_ids, positions, slots = original(chunks)
        is_output = [chunk.start >= len(chunk.sequence.prompt) for chunk in chunks]
        return token_ids, positions + np.repeat(is_output, [chunk.end - chunk.start for chunk in chunks]), slots

    monkeypatch.setattr(model_runner, "_pack_tokens", pack_tokens)


def change_mask_rule(monkeypatch, **changes):
    original = model_runner.build_attention_plan
    monkeypatch.setattr(
        model_runner,
        "build_attention_plan",
        lambda chunks, rule, *limits: original(chunks, replace(rule, **changes), *limits),
    )


def make_images_causal(monkeypatch):
    change_mask_rule(monkeypatch, bidirectional_types=frozenset())


def drop_sliding_window(monkeypatch):
    change_mask_rule(monkeypatch, sliding_window=None)


def match_prefixes_by_token_ids(monkeypatch):
    monkeypatch.setattr(prompt_tokenizer, "compute_prefix_keys", lambda token_ids, *_: token_ids.copy())


@pytest.fixture(scope="module")
def checkpoint_builder(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeded")

    def build_checkpoint(family, seed):
        directory = root / f"{family}-{seed}"
        return directory if directory.exists() else tiny_models.build_checkpoint(family, directory, seed)

    return build_checkpoint


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("inject_bug", "families"),
    [
        (flatten_image_positions, ["qwen3_vl"]),
        (make_images_causal, ["gemma3", "paligemma"]),
        (drop_sliding_window, ["gemma3"]),
        (match_prefixes_by_token_ids, ["llava"]),
    ],
)
def test_injected_bug_is_detected_on_ten_seeds(inject_bug, families, dtype, checkpoint_builder, monkeypatch):
    inject_bug(monkeypatch)
    monkeypatch.setattr(validator, "_check_optimizations", lambda *_: None)  # it does not affect the modes
    for seed in range(10):
        components = load_components(checkpoint_builder(families[seed % len(families)], seed), dtype=dtype)
        options = validator.validate_engine(*components, seed)
        assert options.modes["one_image"] == "batched", seed
        assert "the logits differ" in options.mode_reasons["one_image"]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "paligemma", "qwen3_5", "qwen3_vl_moe"])
def test_correct_engine_passes_in_bfloat16(family, checkpoint_builder):
    for seed in range(2):
        components = load_components(checkpoint_builder(family, seed), dtype="bfloat16")
        assert validator.validate_engine(*components, seed).modes["one_image"] == "packed"


def test_missing_window_is_detected_if_the_window_exceeds_every_trial_prompt(model_loader, monkeypatch):
    model, processor, config = model_loader("gemma3", dtype="bfloat16")
    model.config.text_config.sliding_window = 4096
    drop_sliding_window(monkeypatch)
    assert validator.validate_engine(model, processor, config).modes["one_image"] == "batched"


def test_result_is_stored_for_the_engine_version(backend_factory, images, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        shift_output_positions(patch)
        backend = backend_factory("llava")
        (reply,) = generate_replies(backend.engine, [make_request(images[0], "?")])
    assert reply.error is None
    assert "runs prompts with one image through `generate`" in caplog.text
    assert "the logits differ" in backend.get_statistics().disabled["packed mode for prompts with one image"]
    assert set(backend_factory("llava").engine.options.modes.values()) == {"batched"}
    monkeypatch.setattr(backend_module, "ENGINE_VERSION", -1)
    assert set(backend_factory("llava").engine.options.modes.values()) == {"packed"}


@pytest.mark.parametrize(("dtype", "expected_mode"), [("float32", "packed"), ("bfloat16", "batched")])
def test_without_a_twin_only_a_float32_model_runs_packed(dtype, expected_mode, model_loader, monkeypatch):
    monkeypatch.setattr(validator, "build_twin", None)
    assert set(validator.validate_engine(*model_loader("llava", dtype=dtype)).modes.values()) == {expected_mode}


@pytest.mark.skipif(not onednn.HAS_ONEDNN, reason="torch has no oneDNN kernels for this processor")
def test_incorrect_cpu_kernel_is_disabled(model_loader, monkeypatch):
    original = onednn.apply_onednn_linear
    monkeypatch.setattr(onednn, "apply_onednn_linear", lambda *arguments: original(*arguments) * 1.01)
    model, processor, config = model_loader("llava", device="cpu")
    options = validator.validate_engine(model, processor, config)
    assert set(options.modes.values()) == {"packed"}
    assert "the logits differ" in options.disabled["onednn"]
    assert not any(weight.is_mkldnn for weight in model.parameters())


def test_model_whose_logits_overflow_is_rejected(model_loader):
    model, processor, config = model_loader("llava")
    with torch.no_grad():
        model.lm_head.weight.fill_(torch.inf)
    with pytest.raises(ModelError, match="another --dtype"):
        validator.validate_engine(model, processor, config)


LARGE_GEMMA_4_SETTINGS = {"num_key_value_heads": 16, "num_global_key_value_heads": 4, "attention_k_eq_v": True}


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen2_5_vl", {}),
        ("qwen3_5", {}),
        ("mistral3", {}),
        ("gemma4", {"text_config": {"num_attention_heads": 32, **LARGE_GEMMA_4_SETTINGS}, "vision_config": {}}),
    ],
)
def test_full_size_config_narrows_to_a_twin_that_runs(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
        twin = create_model_from_config(type(model), narrow_config(config))
        logits = twin(
            input_ids=torch.zeros(1, 5, dtype=torch.long), cache=transformers.DynamicCache(config=twin.config)
        ).logits
    assert twin.num_parameters() < 150e6 < 2e9 < model.num_parameters()
    assert logits.shape == (1, 5, config.text_config.vocab_size)
    assert twin.config.text_config.num_hidden_layers == config.text_config.num_hidden_layers
