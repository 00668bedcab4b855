"""Requests, engines and an independent reference for the tests of the local engine."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers
from helpers import DEMO_IMAGES
from PIL import Image

from eyechart import load_image
from eyechart.cancellation import CancellationToken
from eyechart.config.model import ModelSettings
from eyechart.models.base import RequestQueue
from eyechart.models.local.checkpoint import Checkpoint
from eyechart.models.local.device import DeviceConfig
from eyechart.models.local.engine.engine import Engine
from eyechart.models.local.engine.options import EngineOptions
from eyechart.models.local.loading import load_model
from eyechart.types import ImageRef, Message, Request, SamplingParams

INSTRUCTION = "Look closely at the picture, then answer briefly.\n\n"
SINGLE_IMAGE_FAMILIES = ("blip2", "paligemma")
# The modes for no image, one image and several images, where they are not all "packed".
EXPECTED_MODES = {
    "llava_onevision": ["packed", "packed", "batched"],
    "paligemma": ["plain", "packed", "plain"],
    "mllama": ["batched", "batched", "batched"],
    "phi4_multimodal": ["batched", "batched", "batched"],
    "blip2": ["plain", "batched", "plain"],
}


class ModelComponents(NamedTuple):
    model: Any
    processor: Any
    config: DeviceConfig


def save_images(directory):
    images = []
    for source_path, size in zip(DEMO_IMAGES, [(64, 64), (120, 56), (60, 150), (90, 70)], strict=False):
        Image.open(source_path).resize(size).save(directory / f"{source_path.stem}.png")
        images.append(ImageRef(str(directory / f"{source_path.stem}.png"), source_path.stem))
    return images


def make_request(*parts, history=(), **sampling):
    return Request((*history, Message("user", parts)), SamplingParams(**{"max_tokens": 10, **sampling}))


def make_varied_requests(images, family=None, **sampling):
    square, wide, tall, medium = images
    history = (
        Message("system", ("Answer in one word.",)),
        Message("user", ("Ready?",)),
        Message("assistant", ("Yes",)),
    )
    questions = ["Is it red?", "Is it red or blue, or some other colour altogether?", "Which?"]
    requests = [
        *(
            make_request(image, INSTRUCTION + question, **sampling)
            for image in (square, wide, tall)
            for question in questions
        ),
        *(make_request(INSTRUCTION + questions[0] + "\n", image, **sampling) for image in (tall, square)),
        make_request(square, wide, questions[2], **sampling),
        make_request("Is ", medium, " like ", square, "?", **sampling),
        make_request(square, wide, square, questions[2], **sampling),
        *(make_request(questions[1], image, history=history, **sampling) for image in (wide, medium)),
        make_request(INSTRUCTION + questions[0], **sampling),
    ]
    return [request for request in requests if family not in SINGLE_IMAGE_FAMILIES or len(request.images) == 1]


def load_components(directory, **settings):
    settings = ModelSettings(**{"dtype": "float32", **settings})
    config = DeviceConfig.from_settings(settings)
    checkpoint = Checkpoint(str(directory), "", directory / "config.json")
    return ModelComponents(*load_model(checkpoint, None, settings, config), config)


def create_engine(components, mode="packed", *optimizations, **limits):
    """Return an engine in `mode`, without the self-check."""
    model, processor, config = components
    return Engine(model, processor, replace(config, **limits), EngineOptions.from_mode(mode, *optimizations))


def generate_replies(engine, requests):
    pairs = [pair for batch in engine.generate_replies(RequestQueue(requests), CancellationToken()) for pair in batch]
    assert sorted(index for index, _ in pairs) == list(range(len(requests)))
    return [reply for _, reply in sorted(pairs, key=lambda pair: pair[0])]


def record_forward_inputs(model):
    """Return a list that receives the keyword arguments of each later forward pass."""
    calls = []
    model.register_forward_pre_hook(lambda _, __, keywords: calls.append(keywords), with_kwargs=True)
    return calls


def is_text(part):
    return isinstance(part, str)


class TransformersReference:
    """Computes the expected results with transformers alone. It shares no code with the engine."""

    def __init__(self, directory):
        self.processor = transformers.AutoProcessor.from_pretrained(directory)
        self.model = transformers.AutoModelForMultimodalLM.from_pretrained(directory, use_kernels=False)

    def build_inputs(self, request):
        template = getattr(self.processor, "chat_template", None) or self.processor.tokenizer.chat_template
        if not template:
            message_texts = ["".join(filter(is_text, message.parts)) for message in request.turns]
            image = load_image(request.images[0])
            inputs = self.processor(images=[image], text=["\n".join(message_texts)], return_tensors="pt")
            return {name: value for name, value in inputs.items() if name != "labels"}

        def convert_part(part):
            if is_text(part):
                return {"type": "text", "text": part}
            return {"type": "image", "image": load_image(part)}

        messages = [
            {"role": message.role, "content": [convert_part(part) for part in message.parts]}
            for message in request.turns
        ]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return dict(self.processor.apply_chat_template(messages, chat_template=template, **options))

    @torch.inference_mode()
    def compute_log_probabilities(self, request, continuation=()):
        """Return log-probabilities after the prompt and after each token of `continuation`, without a KV cache."""
        inputs = self.build_inputs(request)
        new_ids = torch.tensor([continuation], dtype=torch.long)
        model_type = self.model.config.model_type
        if model_type == "blip-2":
            start_ids = torch.tensor([[self.model.config.text_config.decoder_start_token_id]])
            inputs["decoder_input_ids"] = torch.cat([start_ids, new_ids], 1)
        else:
            fill_values = {"attention_mask": 1, "token_type_ids": model_type == "paligemma", "mm_token_type_ids": 0}
            suffixes = {name: torch.full_like(new_ids, value) for name, value in fill_values.items()}
            suffixes["input_ids"] = new_ids
            if "cross_attention_mask" in inputs:
                suffixes["cross_attention_mask"] = inputs["cross_attention_mask"][:, [-1] * len(continuation)]
            for name in inputs.keys() & suffixes.keys():
                inputs[name] = torch.cat([inputs[name], suffixes[name]], 1)
        return self.model(**inputs, use_cache=False).logits[0, -1 - len(continuation) :].log_softmax(-1)

    def generate_text(self, request, **options):
        inputs = self.build_inputs(request)
        options = {"do_sample": False, "repetition_penalty": 1.0, **options}
        token_ids = self.model.generate(**inputs, max_new_tokens=request.decoding.max_tokens, **options)[0]
        start_index = 0 if self.model.config.model_type == "blip-2" else inputs["input_ids"].shape[1]
        return self.processor.decode(token_ids[start_index:], skip_special_tokens=True)
