"""The CUDA-only paths of the engine, with flash attention and CUDA graphs emulated on a CPU."""

import pytest
import torch
from cuda_graph_emulation import emulate_cuda_graphs
from engine_helpers import INSTRUCTION, create_engine, generate_replies, make_request
from flash_emulation import FlashEmulation

from eyechart import InputError
from eyechart.models.local.engine import model_runner, tower
from eyechart.models.local.engine.compilation import build_compiled_patches
from eyechart.models.local.engine.options import EngineOptions, should_compile
from eyechart.models.local.validation import validator
from eyechart.models.local.validation.comparison import Reference
from eyechart.models.local.validation.traces import Tracer
from eyechart.models.local.validation.trials import build_trial_rounds


@pytest.fixture(autouse=True)
def emulated_cuda(monkeypatch):
    emulate_cuda_graphs(monkeypatch)
    for module in (model_runner, tower):
        monkeypatch.setattr(module, "supports_flash_attention", lambda *_: True)


def make_requests(images):
    return [make_request(images[index % 2], f"{INSTRUCTION}{index}", max_tokens=4 + 3 * index) for index in range(5)]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma4", "qwen3_5"])
def test_replayed_graphs_give_the_replies_of_plain_generate(family, model_loader, images):
    components = model_loader(family, device="cpu")
    requests = make_requests(images)
    components.model.generation_config.eos_token_id = -1
    engine = create_engine(components, "packed", "flash_attention", "cuda_graphs")
    with FlashEmulation(checks_shapes=False):
        actual = generate_replies(engine, requests)
    assert actual == generate_replies(create_engine(components, "plain"), requests)
    assert engine.options.disabled == {}
    assert engine.results.statistics.modes == {"packed": len(requests)}
    assert engine.packed.graphs.replay_count >= 10


def test_model_that_synchronizes_runs_without_graphs(model_loader, images):
    components = model_loader("llava", device="cpu")
    requests = make_requests(images)
    components.model.lm_head.register_forward_hook(lambda _, __, logits: logits * (1 + 0 * logits.sum().item()))
    engine = create_engine(components, "packed", "flash_attention", "cuda_graphs")
    with FlashEmulation(checks_shapes=False):
        actual = generate_replies(engine, requests)
    assert actual == generate_replies(create_engine(components, "plain"), requests)
    assert engine.options.optimizations == ["flash_attention"]
    assert "synchronizing" in engine.options.disabled["cuda_graphs"]


@pytest.mark.parametrize("has_stale_inputs", [False, True])
def test_self_check_decides_each_cuda_optimization(has_stale_inputs, model_loader, tmp_path, monkeypatch):
    model, processor, config = model_loader("llava", device="cpu", dtype="bfloat16")
    if has_stale_inputs:
        monkeypatch.setattr(torch, "_foreach_copy_", lambda *_: None)
    reference = Reference(Tracer(model, processor, config, build_trial_rounds(tmp_path, processor.tokenizer)))
    options = EngineOptions.from_mode("packed")
    with FlashEmulation(checks_shapes=False):
        validator._check_cuda_optimizations(options, reference)
    assert options.optimizations == (["flash_attention"] if has_stale_inputs else ["flash_attention", "cuda_graphs"])
    assert ("the logits differ" in options.disabled.get("cuda_graphs", "")) == has_stale_inputs


@pytest.mark.parametrize(
    ("seconds", "finished_count", "pending_count", "remaining_count", "expected"),
    [
        (12, 1200, 1000, 100_000, True),
        (12, 1200, 1000, 10_000, False),
        (2, 200, 100, 10**6, False),
        (60, 10, 1000, 10_000, False),
        (60, 0, 0, 10_000, False),
    ],
)
def test_compilation_requires_a_measured_rate_and_a_long_run(
    seconds, finished_count, pending_count, remaining_count, expected
):
    assert should_compile(seconds, finished_count, pending_count, remaining_count) == expected


@pytest.mark.parametrize("error", [0.0, 0.1])
def test_self_check_decides_compilation(error, model_loader, monkeypatch):
    def compile_graph(graph, _):
        return lambda *inputs: [output + error * output.flip(-1) for output in graph(*inputs)]

    torch.compiler.reset()
    monkeypatch.setattr(validator, "build_compiled_patches", lambda model: build_compiled_patches(model, compile_graph))
    options = EngineOptions.from_mode("packed")
    patches = validator.validate_compilation(*model_loader("qwen2_5_vl", device="cpu"), options)
    assert (patches is None) == bool(error)
    assert ("compilation" in options.disabled) == bool(error)
    assert options.optimizations == ([] if error else ["compilation"])


def test_invalid_compile_policy_is_rejected(backend_factory, monkeypatch):
    monkeypatch.setenv("EYECHART_COMPILE", "yes")
    with pytest.raises(InputError, match="auto, always or never"):
        backend_factory("llava")
