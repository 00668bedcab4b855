"""What the engine computes and reuses, and how it recovers from failures."""

import json
import random
import shlex
import threading
from collections import deque

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from engine_helpers import (
    INSTRUCTION,
    create_engine,
    generate_replies,
    make_request,
    make_varied_requests,
    record_forward_inputs,
)
from PIL import Image

from eyechart import load_image
from eyechart.cancellation import CancellationToken
from eyechart.models.base import RequestQueue
from eyechart.models.local.engine import encoder_runner, image_loader, kv_cache, model_runner, results, sampler
from eyechart.models.local.engine.compilation import build_compiled_patches
from eyechart.models.local.engine.encoder_cache import EncoderCache
from eyechart.types import ImageRef, Message


def count_tokens(calls):
    return sum(call["input_ids"].numel() for call in calls)


def record_calls(monkeypatch, target, name):
    """Wrap the function `target.name`. Returns a list that receives the calling thread of each call."""
    threads = []
    original = getattr(target, name)

    def record_call(*arguments):
        threads.append(threading.current_thread())
        return original(*arguments)

    monkeypatch.setattr(target, name, record_call)
    return threads


def record_tower_calls(monkeypatch):
    return record_calls(monkeypatch, encoder_runner, "run_tower")


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_only_distinct_tokens_are_computed(family, model_loader, images, monkeypatch):
    engine = create_engine(model_loader(family))
    tower_calls = record_tower_calls(monkeypatch)
    loader_threads = record_calls(monkeypatch, image_loader, "load_image")
    calls = record_forward_inputs(engine.model)
    requests = [make_request(image, f"{INSTRUCTION}{index}{'?' * index}") for image in images for index in range(5)]
    replies = generate_replies(engine, requests)
    statistics = engine.results.statistics
    assert len(tower_calls) == 1
    assert len(loader_threads) == len(images)
    assert threading.current_thread() not in loader_threads
    assert statistics.prompt_tokens == sum(reply.input_tokens for reply in replies)
    assert statistics.reused_prompt_tokens > 0.6 * statistics.prompt_tokens
    fed_output_count = statistics.output_tokens - len(requests)
    assert count_tokens(calls) == statistics.prompt_tokens - statistics.reused_prompt_tokens + fed_output_count
    assert {len(call["input_ids"]) for call in calls} == {1}


def test_chain_step_joins_the_running_batch_and_reuses_its_prefix(model_loader, images, monkeypatch):
    engine = create_engine(model_loader("llava"))
    tower_calls = record_tower_calls(monkeypatch)
    first_request = make_request(images[0], INSTRUCTION * 2, max_tokens=2)
    second_request = make_request(
        "And now?", history=(*first_request.turns, Message("assistant", ("Yes",))), max_tokens=2
    )
    source = RequestQueue([make_request("Go on.", max_tokens=60, temperature=0.0), first_request])
    finished_ids = []
    for batch in engine.generate_replies(source, CancellationToken()):
        for request_id, reply in batch:
            finished_ids.append(request_id)
            if request_id == 1:
                source._requests = deque([(2, second_request)])
                first_length = reply.input_tokens
    assert finished_ids == [1, 2, 0]
    assert len(tower_calls) == 1
    assert engine.results.statistics.reused_prompt_tokens >= first_length - 2


def test_processor_runs_once_for_the_questions_on_an_image(model_loader, images, monkeypatch):
    engine = create_engine(model_loader("qwen2_5_vl"))
    calls = record_calls(monkeypatch, engine.processor, "process_text")
    generate_replies(engine, [make_request(image, f"Is it {index}?") for image in images for index in range(6)])
    assert len(calls) == len(images)


def test_each_step_reads_the_device_once(model_loader, images, monkeypatch):
    engine = create_engine(model_loader("qwen2_5_vl"))
    sampling = {"temperature": 1.0, "top_p": 0.9, "presence_penalty": 1.0, "max_tokens": 12}
    requests = [make_request(image, "?", **sampling) for image in images]
    requests.append(make_request(images[0], "?", choices=("a long first choice", "b")))
    steps = engine.generate_replies(RequestQueue(requests), CancellationToken())
    for _ in range(6):
        next(steps)
    method_names = ("tolist", "item", "cpu", "numpy", "__bool__", "__int__", "__float__")
    calls_by_method = [record_calls(monkeypatch, torch.Tensor, name) for name in method_names]
    for _ in range(4):
        next(steps)
    assert sum(map(len, calls_by_method)) == 4


def test_feature_cache_is_bounded(model_loader, images, monkeypatch):
    engine = create_engine(model_loader("llava"))
    tower_calls = record_tower_calls(monkeypatch)
    requests = [make_request(image, "?") for image in images]
    expected = generate_replies(engine, requests[:1])
    cache = engine.packed.inputs.cache = EncoderCache(2 * engine.packed.inputs.cache.recent.currsize)
    tower_calls.clear()
    for request in requests:
        generate_replies(engine, [request])
    assert cache.recent.currsize == cache.recent.maxsize
    generate_replies(engine, requests[2:])
    assert len(tower_calls) == 4
    assert generate_replies(engine, requests[:1]) == expected
    assert len(tower_calls) == 5


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_small_cache_preempts_without_changing_replies(family, model_loader, images, monkeypatch):
    components = model_loader(family)
    requests = make_varied_requests(images, max_tokens=150, temperature=1.0)[4:12]
    components.model.generation_config.eos_token_id = -1
    expected = generate_replies(create_engine(components), requests)
    engine = create_engine(components)
    cache = engine.packed.runner.cache
    monkeypatch.setattr(kv_cache, "measure_free_memory", lambda device: 0)
    cache._resize(600, 14)
    assert generate_replies(engine, requests) == expected
    assert engine.packed.scheduler.preemption_count > 0


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_limits_shrink_when_memory_runs_out_and_grow_again(family, model_loader, images):
    engine = create_engine(model_loader(family), max_num_seqs=16, max_step_tokens=256)
    requests = make_varied_requests(images)
    expected = generate_replies(create_engine(model_loader(family)), requests)
    rng = random.Random(0)
    limits = []

    def raise_out_of_memory(_, __, output):  # after the first layer, so that the cache is partially written
        limits.append((engine.packed.token_limit.value, engine.packed.sequence_limit.value))
        if output.shape[1] > 64 or (output.shape[1] > 3 and rng.random() < 0.2):
            raise torch.OutOfMemoryError("CUDA out of memory")

    with engine.model.get_decoder().layers[0].register_forward_hook(raise_out_of_memory):
        assert generate_replies(engine, requests) == expected
    assert min(token_limit for token_limit, _ in limits) <= 64
    assert min(sequence_limit for _, sequence_limit in limits) <= 4
    for _ in range(60):
        if (engine.packed.token_limit.value, engine.packed.sequence_limit.value) != (256, 16):
            assert generate_replies(engine, requests) == expected
    assert (engine.packed.token_limit.value, engine.packed.sequence_limit.value) == (256, 16)
    assert set(engine.results.statistics.modes) == {"packed"}


@pytest.mark.parametrize("mode", ["packed", "batched"])
@pytest.mark.parametrize("module_name", ["visual", "language_model"])
def test_request_that_never_fits_in_memory_fails_alone(mode, module_name, model_loader, images):
    engine = create_engine(model_loader("qwen2_5_vl"), mode)
    requests = [make_request(image, "?") for image in images]
    expected = generate_replies(create_engine(model_loader("qwen2_5_vl")), requests)
    requests[2] = make_request(images[2], "~")
    failing_grid = engine.processor.preprocess_image(load_image(images[2]))[0]["image_grid_thw"][0].tolist()
    failing_token_id = engine.processor.tokenizer.convert_tokens_to_ids("~")

    def raise_out_of_memory(_, __, keywords):
        if module_name == "visual" and failing_grid in keywords["grid_thw"].tolist():
            raise torch.OutOfMemoryError("CUDA out of memory")
        if module_name != "visual" and failing_token_id in keywords["input_ids"]:
            raise torch.OutOfMemoryError("CUDA out of memory")

    module = engine.model.model.visual if module_name == "visual" else engine.model
    module.register_forward_pre_hook(raise_out_of_memory, with_kwargs=True)
    replies = generate_replies(engine, requests)
    assert "out of memory" in replies.pop(2).error
    assert replies == expected[:2] + expected[3:]


@pytest.mark.parametrize("mode", ["packed", "batched"])
def test_invalid_request_does_not_affect_other_requests(mode, model_loader, images, tmp_path):
    (tmp_path / "corrupt.png").write_text("no")
    components = model_loader("smolvlm")
    components.model.config.text_config.max_position_embeddings = 300
    corrupt_image = ImageRef(str(tmp_path / "corrupt.png"), "x")
    requests = [make_request(images[0], "?"), make_request(corrupt_image, "?"), make_request(images[0], "long " * 300)]
    valid_reply, corrupt_image_reply, long_prompt_reply = generate_replies(create_engine(components, mode), requests)
    assert valid_reply.error is None
    assert "corrupt.png" in corrupt_image_reply.error
    assert "context length is 300; --processor do_image_splitting=false" in long_prompt_reply.error


def test_failed_step_falls_back_to_generate(model_loader, images):
    engine = create_engine(model_loader("llava"))
    requests = make_varied_requests(images)
    expected = generate_replies(create_engine(model_loader("llava")), requests)
    calls = []

    def fail_once(_, __, keywords):
        calls.append(1)
        if len(calls) == 5:
            raise RuntimeError("unexpected shape")

    engine.model.register_forward_pre_hook(fail_once, with_kwargs=True)
    assert generate_replies(engine, requests) == expected
    assert engine.results.statistics.modes["plain"] > 0
    assert engine.results.statistics.disabled == {"packed mode for some prompts": "RuntimeError: unexpected shape"}


def test_compiled_blocks_give_the_same_replies_and_are_disabled_after_a_failure(model_loader, images):
    components = model_loader("qwen3_5")
    requests = make_varied_requests(images)
    expected = generate_replies(create_engine(components), requests)
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    engine = create_engine(components, "packed", "compilation")
    engine.packed.set_compiled_patches(build_compiled_patches(engine.model, record_graph))
    assert generate_replies(engine, requests) == expected
    assert len(graphs) == 3  # the tower's block, the recurrent block and the attention block
    torch.compiler.reset()
    engine.packed.set_compiled_patches(build_compiled_patches(engine.model, lambda *_: 1 / 0))
    engine.packed.inputs.cache.clear()
    assert generate_replies(engine, requests) == expected
    assert engine.options.optimizations == []
    assert "ZeroDivisionError" in engine.options.disabled["compilation"]
    assert set(engine.results.statistics.modes) == {"packed"}


@pytest.mark.parametrize("mode", ["packed", "batched"])
def test_aborted_call_yields_only_complete_replies_and_leaves_the_engine_usable(
    mode, model_loader, images, monkeypatch
):
    components = model_loader("qwen3_5")
    components.model.generation_config.eos_token_id = -1
    engine = create_engine(components, mode)
    cancellation = CancellationToken()
    requests = [make_request(image, "?", max_tokens=2 + 20 * index) for index, image in enumerate(images)]
    expected = generate_replies(create_engine(components), requests)
    original = sampler.PendingSamples.update_sequences

    def update_and_abort(samples):
        original(samples)
        if any(len(sequence.output_token_ids) == 5 for sequence in samples.sequences):
            cancellation.reason = "interrupted"
            cancellation.abort_in_flight = True

    monkeypatch.setattr(sampler.PendingSamples, "update_sequences", update_and_abort)
    batches = engine.generate_replies(RequestQueue(requests), cancellation)
    assert [pair for batch in batches for pair in batch] == [(0, expected[0])]
    assert generate_replies(engine, requests) == expected


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_model_with_device_hooks_runs_packed(family, model_loader, images, monkeypatch):
    """A model that is sharded across several GPUs has these hooks on its modules."""
    model, processor, config = model_loader(family)
    requests = make_varied_requests(images)
    expected = generate_replies(create_engine(model_loader(family)), requests)
    for module in model.modules():
        add_hook_to_module(module, AlignDevicesHook(model.device, io_same_device=module is model))
    for module in (model_runner, encoder_runner):
        monkeypatch.setattr(module, "is_on_one_device", lambda _: False)
    engine = create_engine((model, processor, config))
    assert generate_replies(engine, requests) == expected
    assert engine.results.statistics.modes == {"packed": len(requests)}


def test_model_is_unchanged_between_steps(model_loader, images):
    engine = create_engine(model_loader("qwen3_5"))

    def describe_model():
        return [(name, type(module), "forward" in vars(module)) for name, module in engine.model.named_modules()]

    expected = describe_model()
    thread_count = torch.get_num_threads()
    for _ in engine.generate_replies(RequestQueue(make_varied_requests(images)[:4]), CancellationToken()):
        assert describe_model() == expected
        assert engine.model.config.text_config._attn_implementation == "sdpa"
        assert not torch.is_inference_mode_enabled()
    assert torch.get_num_threads() == thread_count


@pytest.mark.parametrize("family", ["qwen2_5_vl", "mistral3", "internvl", "smolvlm"])
def test_large_image_warning_names_a_setting_that_reduces_its_tokens(
    family, model_loader, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(results, "_LARGE_IMAGE_TOKENS", 10)
    Image.new("RGB", (900, 900), "red").save(tmp_path / "large.png")
    request = make_request(ImageRef(str(tmp_path / "large.png"), "large"), "?", max_tokens=1)
    engine = create_engine(model_loader(family))
    default_reply, _ = generate_replies(engine, [request, request])
    flag = engine.processor.token_limit_flag
    assert caplog.text.count(flag) == 1
    option, assignment = shlex.split(flag)
    assert option == "--processor"
    name, value = assignment.split("=")
    setting = {name: json.loads(value)}
    (limited_reply,) = generate_replies(create_engine(model_loader(family, processor=setting)), [request])
    assert 0 < limited_reply.input_tokens < default_reply.input_tokens
