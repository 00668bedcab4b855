"""Tests that require a GPU. The other engine tests also run on the GPU if one is available."""

import pytest
import torch
from engine_helpers import (
    EXPECTED_MODES,
    INSTRUCTION,
    create_engine,
    generate_replies,
    make_request,
    make_varied_requests,
)
from tiny_models import FAMILIES

from eyechart.cancellation import CancellationToken
from eyechart.models.base import RequestQueue
from eyechart.models.local.device import release_cached_memory
from eyechart.models.local.engine import attention_kernels
from eyechart.models.local.engine.attention_plan import MaskRule
from eyechart.models.local.engine.model_runner import ModelRunner
from eyechart.models.local.engine.model_spec import AttentionSpec
from eyechart.models.local.validation.kernel_check import check_flash_kernel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("heads", [(28, 4, 128), (8, 8, 64), (8, 1, 256), (4, 2, 16)])
@pytest.mark.parametrize("sliding_window", [None, 48])
def test_flash_kernel_equals_the_portable_kernel(dtype, heads, sliding_window):
    layer = AttentionSpec(*heads, 1.0, None, MaskRule(sliding_window), dtype, torch.device("cuda:0"))
    assert check_flash_kernel(layer) is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bit_rounding_passes_the_self_check(family, dtype, backend_factory, images):
    engine = backend_factory(family, dtype).engine
    assert engine.model.device.type == "cuda"
    assert list(engine.options.modes.values()) == EXPECTED_MODES.get(family, ["packed"] * 3), engine.options
    # PaliGemma soft-caps its attention, and torch's grouped float16 matrix product synchronizes with the host.
    if engine.packed is not None and family != "paligemma" and (family, dtype) != ("qwen3_vl_moe", "float16"):
        assert engine.options.optimizations == ["flash_attention", "cuda_graphs"], engine.options
    assert [reply.error for reply in generate_replies(engine, make_varied_requests(images)[:9])] == [None] * 9


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "qwen3_5"])
def test_cuda_graphs_give_the_replies_of_eager_steps(family, model_loader, images):
    components = model_loader(family, dtype="float16")
    requests = [
        make_request(images[index % 4], f"{INSTRUCTION}{index}", max_tokens=20 + 9 * index) for index in range(16)
    ]
    expected = generate_replies(create_engine(components, "packed", "flash_attention"), requests)
    engine = create_engine(components, "packed", "flash_attention", "cuda_graphs")
    actual = generate_replies(engine, requests)
    assert engine.packed.graphs.replay_count > 20
    assert sum(left == right for left, right in zip(actual, expected, strict=True)) >= 14  # padding changes rounding


def test_incorrect_flash_kernel_is_disabled(backend_factory, monkeypatch):
    original = attention_kernels.call_flash_attention

    def drop_window(*arguments):
        return original(*arguments[:7], attention_kernels.Window(-1, arguments[7].right), arguments[8])

    monkeypatch.setattr(attention_kernels, "call_flash_attention", drop_window)
    options = backend_factory("gemma3", "bfloat16").engine.options
    assert set(options.modes.values()) == {"packed"}
    assert options.optimizations == []
    assert "differs" in options.disabled["flash_attention"]


def test_graph_that_replays_stale_inputs_is_disabled(backend_factory, monkeypatch):
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *_: None)
    options = backend_factory("llava", "bfloat16").engine.options
    assert options.optimizations == ["flash_attention"]
    assert "the logits differ" in options.disabled["cuda_graphs"]


def test_step_that_cannot_be_captured_leaves_the_gpu_usable(backend_factory, images, monkeypatch):
    original = ModelRunner.run_forward

    def run_forward_with_sync(*arguments):
        logits = original(*arguments)
        logits.sum().item()
        return logits

    monkeypatch.setattr(ModelRunner, "run_forward", run_forward_with_sync)
    engine = backend_factory("llava", "bfloat16").engine
    assert engine.options.optimizations == ["flash_attention"]
    assert [reply.error for reply in generate_replies(engine, make_varied_requests(images)[:9])] == [None] * 9
    assert torch.rand(2, device="cuda").isfinite().all()


def test_compilation_passes_its_check(backend_factory, images, monkeypatch):
    monkeypatch.setenv("EYECHART_COMPILE", "always")
    backend = backend_factory("qwen2_5_vl", "bfloat16")
    batches = backend.generate_replies(RequestQueue(make_varied_requests(images)), CancellationToken())
    assert {reply.error for batch in batches for _, reply in batch} == {None}
    assert "compilation" in backend.get_statistics().optimizations, backend.get_statistics()


def test_decode_step_synchronizes_once(model_loader, images):
    engine = create_engine(model_loader("qwen2_5_vl", dtype="bfloat16"), "packed", "flash_attention")
    sampling = {"max_tokens": 30, "temperature": 1.0, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.1}
    requests = [make_request(image, INSTRUCTION, **sampling) for image in images]
    steps = engine.generate_replies(RequestQueue(requests), CancellationToken())
    for _ in range(6):
        next(steps)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning) as warnings:
            for _ in range(5):
                next(steps)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing CUDA operation" in str(warning.message) for warning in warnings) == 5


def test_out_of_memory_reduces_the_batch_size(model_loader, images):
    components = model_loader("llava")
    requests = [make_request(images[0], f"{index} {INSTRUCTION * 8}") for index in range(256)]
    generate_replies(create_engine(components), requests[:1])
    release_cached_memory()
    torch.cuda.reset_peak_memory_stats()
    idle_bytes = torch.cuda.memory_reserved()
    expected = generate_replies(create_engine(components), requests)
    limit_bytes = idle_bytes + (torch.cuda.max_memory_reserved() - idle_bytes) / 3
    release_cached_memory()
    out_of_memory_count = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert generate_replies(create_engine(components), requests) == expected
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > out_of_memory_count
