"""Compares the engine with unmodified transformers, on tiny random models of every family."""

import json
import random
from dataclasses import replace

import pytest
import torch
from engine_helpers import (
    EXPECTED_MODES,
    TransformersReference,
    create_engine,
    generate_replies,
    make_request,
    make_varied_requests,
)
from tiny_models import FAMILIES

from eyechart.models.local.validation.traces import Tracer


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_replies_equal_those_of_transformers(family, tiny_checkpoint_factory, backend_factory, images):
    engine = backend_factory(family).engine
    reference = TransformersReference(tiny_checkpoint_factory(family))
    requests = make_varied_requests(images, family)
    assert list(engine.options.modes.values()) == EXPECTED_MODES.get(family, ["packed"] * 3), engine.options
    if family == "phi4_multimodal":
        requests = requests[::2]
    traces = Tracer(engine.model, engine.processor, engine.config, [requests]).record_traces(engine.options)
    for request in requests:
        (sequence,) = traces[request].sequences
        expected = reference.compute_log_probabilities(request, sequence.output_token_ids)
        actual = torch.tensor(sequence.log_probabilities)
        torch.testing.assert_close(actual, expected[:, sequence.scored_token_ids], atol=1e-4, rtol=0)
    replies = generate_replies(engine, requests)
    for reply, expected in zip(replies, map(reference.generate_text, requests), strict=True):
        if reply.reasoning is None:
            assert reply.text == expected
        else:
            assert (reply.reasoning, reply.text) == expected.partition("</think>")[::2]
    assert len(set(replies)) > 1
    assert set(engine.results.statistics.modes) <= set(EXPECTED_MODES.get(family, ["packed"]))


@pytest.mark.parametrize("family", ["gemma3", "glm46v", "qwen3_5"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}, {"temperature": 0.8, "top_p": 0.9, "top_k": 50}])
def test_replies_do_not_depend_on_batch_size_order_or_mode(family, sampling, model_loader, images):
    components = model_loader(family)
    requests = make_varied_requests(images, **sampling)
    expected = dict(zip(requests, generate_replies(create_engine(components, "plain"), requests), strict=True))
    for mode, max_num_seqs, max_step_tokens in (("packed", 1, 2048), ("packed", 5, 23), ("batched", 64, 2048)):
        random.Random(max_num_seqs).shuffle(requests)
        engine = create_engine(components, mode, max_num_seqs=max_num_seqs, max_step_tokens=max_step_tokens)
        assert generate_replies(engine, requests) == [expected[request] for request in requests]
        assert engine.results.statistics.modes == {mode: len(requests)}


def test_samples_differ_by_seed_and_sample_index(model_loader, images):
    pairs = [(seed, sample) for seed in (0, 1) for sample in (0, 1)]
    requests = [make_request(images[0], "?", temperature=1.0, seed=seed, sample=sample) for seed, sample in pairs]
    assert len({reply.text for reply in generate_replies(create_engine(model_loader("llava")), requests)}) == 4


@pytest.mark.parametrize("mode", ["packed", "batched"])
def test_repetition_penalty_equals_that_of_transformers(mode, tiny_checkpoint_factory, model_loader, images):
    reference = TransformersReference(tiny_checkpoint_factory("llava"))
    requests = make_varied_requests(images, max_tokens=20, repetition_penalty=1.5)[:6]
    expected = [reference.generate_text(request, repetition_penalty=1.5) for request in requests]
    assert [reply.text for reply in generate_replies(create_engine(model_loader("llava"), mode), requests)] == expected
    assert expected != [reference.generate_text(request) for request in requests]


@pytest.mark.parametrize("mode", ["packed", "plain"])
def test_reply_ends_before_the_first_stop_string(mode, model_loader, images):
    engine = create_engine(model_loader("llava"), mode)
    (full_reply,) = generate_replies(engine, [make_request(images[0], "?", max_tokens=40, temperature=0.0)])
    stop = ("never in the reply", full_reply.text[12:15], full_reply.text[20:23])
    (stopped_reply,) = generate_replies(engine, [make_request(images[0], "?", max_tokens=40, stop=stop)])
    assert stopped_reply.text == full_reply.text[: min(map(full_reply.text.index, stop[1:]))]
    assert stopped_reply.finish_reason == "stop"
    assert full_reply.finish_reason == "length"
    assert stopped_reply.output_tokens <= 15


@pytest.mark.parametrize(("family", "token"), [("qwen2_5_vl", "<|image_pad|>"), ("smolvlm", "<image>")])
def test_control_token_in_a_question_is_text(family, token, model_loader, images):
    requests = [make_request(images[0], "What is it?"), make_request(images[0], f"What is {token}?")]
    engine = create_engine(model_loader(family))
    traces = Tracer(*model_loader(family), [requests]).record_traces(engine.options)
    counts = [traces[request].prompt_token_ids.count(engine.model.config.image_token_id) for request in requests]
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("family", ["llava", "gemma4"])
def test_generated_image_token_is_text_in_a_batch_with_images(family, model_loader, images, monkeypatch):
    components = model_loader(family)
    image_token_id = components.model.config.image_token_id
    requests = make_varied_requests(images)

    def favor_image_token(_, __, logits):
        logits[..., image_token_id] = logits.amax(-1) + logits[..., 70].sign()

    components.model.lm_head.register_forward_hook(favor_image_token)
    monkeypatch.setattr(components.processor.tokenizer, "decode", lambda token_ids, **_: str(list(token_ids)))
    expected = generate_replies(create_engine(components, "plain"), requests)
    engine = create_engine(components, max_num_seqs=4, max_step_tokens=40)
    assert generate_replies(engine, requests) == expected
    assert any(image_token_id in json.loads(reply.text)[:-1] for reply in expected)
    assert engine.results.statistics.modes == {"packed": len(requests)}


@pytest.mark.parametrize(("family", "mode"), [("smolvlm", "packed"), ("qwen3_5", "packed"), ("blip2", "batched")])
def test_likelihood_is_the_probability_of_each_choice(family, mode, tiny_checkpoint_factory, model_loader, images):
    reference = TransformersReference(tiny_checkpoint_factory(family))
    reference.processor.chat_template = (reference.processor.chat_template or "").replace("<think>", "") or None
    model, processor, config = model_loader(family)
    processor._template = processor._template.replace("<think>", "")
    requests = [make_request(image, "Which?", choices=("B-2", "B-29", "yes")) for image in images[:2]]

    def compute_probability(request, *forms):
        total = 0
        for form in (space + form for form in forms for space in ("", " ")):
            token_ids = reference.processor.tokenizer.encode(form, add_special_tokens=False)
            log_probabilities = reference.compute_log_probabilities(request, token_ids[:-1])
            total += log_probabilities[range(len(token_ids)), token_ids].sum().double().exp()
        return total

    replies = generate_replies(create_engine((model, processor, config), mode), requests)
    for request, reply in zip(requests, replies, strict=True):
        prefix_mass = compute_probability(request, "B-2")
        extension_mass = compute_probability(request, "B-29")
        weights = torch.stack(
            [prefix_mass - extension_mass, extension_mass, compute_probability(request, "yes", "Yes")]
        )
        assert reply.probabilities == pytest.approx((weights / weights.sum()).tolist(), rel=1e-3)
        assert reply.text == request.decoding.choices[weights.argmax()]
        assert reply.choice_mass == pytest.approx(weights.sum().item(), rel=1e-3)


def test_schema_constrains_only_its_request_in_a_mixed_batch(model_loader, images):
    fields = {"name": {"type": "string", "maxLength": 8}, "score": {"enum": [1, 2, 3]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    constrained_requests = [
        make_request(image, "?", schema=json.dumps(schema), max_tokens=99, temperature=temperature)
        for image in images
        for temperature in (0, 1)
    ]
    text_request = make_request(images[0], "?")
    invalid_request = make_request(images[0], "?", schema='{"type": "nothing"}')
    engine = create_engine(model_loader("qwen2_5_vl"))
    *replies, text_reply, invalid_reply = generate_replies(
        engine, [*constrained_requests, text_request, invalid_request]
    )
    for reply in replies:
        assert json.loads(reply.text)["score"] in (1, 2, 3)
        assert reply.finish_reason == "stop"
    assert [text_reply] == generate_replies(engine, [text_request])
    assert "schema cannot be enforced" in invalid_reply.error


def test_long_rope_sequence_runs_alone(model_loader, images):
    """Past its original length, LongRoPE switches the frequencies of a whole batch."""
    model, processor, config = model_loader("llava")
    decoder = model.get_decoder()
    factors = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "factor": 2.0}
    decoder.config.rope_parameters |= {"rope_type": "longrope", "original_max_position_embeddings": 60, **factors}
    decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config).to(model.device)
    requests = [make_request(images[0], text) for text in ("?", "Which?", "x" * 22, "x" * 90)]
    expected = generate_replies(create_engine((model, processor, config), "plain"), requests)
    for mode in ("packed", "batched"):
        engine = create_engine((model, processor, replace(config, max_generate_batch_size=4)), mode)
        assert generate_replies(engine, requests) == expected
