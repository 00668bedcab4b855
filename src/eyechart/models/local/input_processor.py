"""Converts messages to model inputs with the model's processor, from pixels or from preprocessed images."""

import copy
import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from eyechart.compat.transformers import get_image_setting_names, get_template_variables, replace_image_step
from eyechart.config.model import ModelSettings
from eyechart.errors import InputError, SettingError, format_list
from eyechart.types import ImageRef, Message

ModelInputs = dict[str, Any]
Conversation = tuple[Sequence[Message], Sequence[Image.Image]]  # the messages, and their images in order

_SINGLE_IMAGE_MESSAGES = (Message("user", (ImageRef("", ""), "?")),)
_DUMMY_IMAGE = Image.new("RGB", (1, 1))
# Image processor settings that limit an image's token count, most direct first, each with an example value.
_TOKEN_LIMIT_SETTINGS = {
    "max_soft_tokens": "280",
    "max_patches": "2",
    "dynamic_hd": "4",
    "max_image_tiles": "2",
    "do_image_splitting": "false",
    "do_pan_and_scan": "false",
    "image_grid_pinpoints": "[[HEIGHT,WIDTH]]",
}


@dataclass(frozen=True)
class ImageTokenLayout:
    """The properties of one image that determine the prompt's tokens."""

    placeholder: str  # the text that replaces the image
    metadata: ModelInputs  # the image processor's output, with the pixel tensors emptied


class InputProcessor:
    """Wraps a transformers processor. Raises SettingError for an unknown --processor or --template setting."""

    def __init__(self, processor: Any, settings: ModelSettings) -> None:
        if not hasattr(processor, "image_processor"):
            raise InputError("this model has no image processor")
        self._processor = processor
        self._settings = settings
        self._prototype = copy.deepcopy(processor)  # never called, so any thread can copy it
        self._thread_state = threading.local()
        self.tokenizer = processor.tokenizer
        self.image_token: str | None = getattr(processor, "image_token", None)  # the template's image marker
        template = getattr(processor, "chat_template", None) or self.tokenizer.chat_template or ""
        self._template: str = template["default"] if isinstance(template, dict) else template
        special_tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._control_tokens = {*special_tokens, *processor.all_special_multimodal_tokens}
        # transformers silently ignores unknown settings.
        self._setting_names = get_image_setting_names(processor.image_processor) - {"return_tensors", "device"}
        if unknown_names := sorted(settings.processor.keys() - self._setting_names):
            valid_names = format_list(sorted(self._setting_names), 40)
            raise SettingError(f"--processor {unknown_names[0]}: this model's processor accepts {valid_names}")
        template_variables = get_template_variables(self._template)
        if unknown_names := [name for name in settings.template if name not in template_variables]:
            raise SettingError(f"--template {unknown_names[0]}: this model's chat template has no such argument")

    @property
    def token_limit_flag(self) -> str:
        """An example of the flag that limits the token count of an image for this processor."""
        for name, value in _TOKEN_LIMIT_SETTINGS.items():
            if name in self._setting_names:
                return f"--processor {name}={value}"
        size = dict(self._processor.image_processor.size)
        largest_name = max(size, key=size.__getitem__)
        size[largest_name] = min(size[largest_name] // 2, 1_000_000)  # a side or, for some processors, an area
        return f"--processor size='{json.dumps(size)}'"

    def process_batch(self, conversations: Sequence[Conversation], padding_side: str = "left") -> ModelInputs:
        """Return the inputs of `generate`, pixels included, padded if there are several conversations."""
        padding = {"padding": True, "padding_side": padding_side} if len(conversations) > 1 else {}
        return self._call_processor(self._processor, conversations, **padding)

    def preprocess_image(self, image: Image.Image) -> tuple[ModelInputs, ImageTokenLayout]:
        """Return the inputs of a prompt with only this image, and the image's layout. This is thread-safe."""
        if not hasattr(self._thread_state, "processor"):
            self._thread_state.processor = copy.deepcopy(self._prototype)
        layouts = []

        def record_layout(process_images: Any, images: Any, **options: Any) -> Any:
            outputs, placeholders = process_images(images, **options)
            metadata = {name: value[:0].clone() if "pixel" in name else value for name, value in outputs.items()}
            layouts.append(ImageTokenLayout("".join(placeholders), metadata))
            return outputs, placeholders

        processor = replace_image_step(self._thread_state.processor, record_layout)
        inputs = self._call_processor(processor, [(_SINGLE_IMAGE_MESSAGES, [image])])
        return inputs, layouts[0]

    def process_text(self, messages: Sequence[Message], layouts: Sequence[ImageTokenLayout]) -> ModelInputs:
        """Return what `process_batch` returns for one conversation, without the pixel tensors."""

        def replay_layouts(*_: Any, **__: Any) -> Any:
            names = layouts[0].metadata
            metadata = {name: concatenate_values([layout.metadata[name] for layout in layouts]) for name in names}
            return metadata, [layout.placeholder for layout in layouts]

        processor = replace_image_step(self._processor, replay_layouts)
        inputs = self._call_processor(processor, [(messages, [_DUMMY_IMAGE] * len(layouts))])
        return {name: value for name, value in inputs.items() if "pixel" not in name}

    def render_text(self, messages: Sequence[Message]) -> str | None:
        """Return the chat template's text, or None if tokenizing that text would not give the prompt's tokens."""
        if not self._template or self._has_control_tokens(messages):
            return None
        return str(self._apply_template(self._processor, [(self._merge_system_message(messages), ())])[0])

    def _call_processor(self, processor: Any, conversations: Sequence[Conversation], **options: Any) -> ModelInputs:
        options["images_kwargs"] = copy.deepcopy(self._settings.processor)
        if self._template:
            inputs = self._apply_template(
                processor,
                [(self._merge_system_message(messages), images) for messages, images in conversations],
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
                processor_kwargs=options,
                sanitize_control_tokens=any(self._has_control_tokens(messages) for messages, _ in conversations),
            )
        else:
            if any(len(images) > 1 for _, images in conversations):
                raise InputError("this model accepts only one image per prompt; --collage joins several into one")
            texts = [_join_texts(messages) for messages, _ in conversations]
            all_images = [image for _, images in conversations for image in images]
            inputs = processor(images=all_images or None, text=texts, return_tensors="pt", **options)
        return {name: value for name, value in inputs.items() if name != "labels"}

    def _apply_template(self, processor: Any, conversations: Sequence[Conversation], **options: Any) -> Any:
        return processor.apply_chat_template(
            [_convert_messages(*conversation) for conversation in conversations],
            chat_template=self._template,
            add_generation_prompt=True,
            **options,
            **self._settings.template,
        )

    def _has_control_tokens(self, messages: Sequence[Message]) -> bool:
        """Whether a text contains a token such as "<image>", which must then be tokenized as ordinary text."""
        texts = [text for text in _get_texts(messages) if "<" in text or "[" in text]
        return any(token in text for text in texts for token in self._control_tokens)

    def _merge_system_message(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Move the system text into the first user message if the template rejects or drops system messages."""
        if messages[0].role != "system" or self._supports_system_message:
            return messages
        return [Message("user", (f"{messages[0].parts[0]}\n\n", *messages[1].parts)), *messages[2:]]

    @cached_property
    def _supports_system_message(self) -> bool:
        messages = [Message("system", ("a rule",)), Message("user", ("?",))]
        try:
            return "a rule" in self._apply_template(self._processor, [(messages, ())])[0]
        except Exception:
            return False


def _get_texts(messages: Sequence[Message]) -> list[str]:
    return [part for message in messages for part in message.parts if isinstance(part, str)]


def _join_texts(messages: Sequence[Message]) -> str:
    return "\n".join("".join(_get_texts([message])) for message in messages)


def _convert_messages(messages: Sequence[Message], images: Sequence[Image.Image]) -> list[dict[str, Any]]:
    remaining_images = iter(images)

    def convert_part(part: str | ImageRef) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image", "image": next(remaining_images, None)}

    return [{"role": message.role, "content": list(map(convert_part, message.parts))} for message in messages]


def concatenate_values(values: list[Any]) -> Any:
    """Join the tensors or the lists that an image processor returned for separate images."""
    if not isinstance(values[0], torch.Tensor):
        return [item for value in values for item in value]
    return torch.cat(values) if values[0].numel() else values[0]
