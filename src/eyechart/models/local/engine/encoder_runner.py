"""Image features: many images in each call of the vision tower, and their rows as a step's input."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eyechart.models.local.device import is_on_one_device, move_inputs
from eyechart.models.local.engine.patches import Patch, apply_patches
from eyechart.models.local.engine.tower import build_tower_patches
from eyechart.models.local.input_processor import ImageTokenLayout, ModelInputs, concatenate_values


@dataclass(frozen=True)
class PreparedImage:
    digest: str
    layout: ImageTokenLayout
    tower_inputs: ModelInputs
    token_count: int


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    digest: str
    layout: ImageTokenLayout
    values: Tensor  # [levels, tokens, width]: the input embeddings, then those that deeper layers add
    output_class: Any  # the type that `get_image_features` returns
    is_list: bool

    @property
    def token_count(self) -> int:
        return self.values.shape[1]


def select_tower_inputs(model: Any, inputs: ModelInputs) -> ModelInputs:
    parameter_names = inspect.signature(model.base_model.get_image_features).parameters
    return {name: inputs[name] for name in parameter_names if name in inputs}


def run_tower(model: Any, tower_inputs: ModelInputs) -> Any:
    return model.base_model.get_image_features(**move_inputs(tower_inputs, model), return_dict=True)


def flatten_features(features: Tensor | Iterable[Tensor]) -> Tensor:
    """Return [tokens, width] from a tower's output, which is a tensor or a list with one for each image."""
    if isinstance(features, Tensor):
        return features.flatten(0, -2)
    return torch.cat([part if part.ndim == 2 else part.flatten(0, -2) for part in features])


class EncoderRunner:
    def __init__(self, model: Any, *, uses_flash: bool) -> None:
        self.compiled_patches: list[Patch] = []
        self._model = model
        self._device = model.device
        self._patches = build_tower_patches(model, uses_flash=uses_flash)
        # On its own stream, the tower's many synchronizations do not wait for the language model's step.
        is_one_gpu = self._device.type == "cuda" and is_on_one_device(model)
        self._stream = torch.cuda.Stream(self._device) if is_one_gpu else None  # type: ignore[no-untyped-call]

    def encode_images(self, images: Sequence[PreparedImage]) -> list[ImageFeatures]:
        """Return the features of `images`, in any order. Images whose inputs can be concatenated share a call."""
        groups: dict[tuple[Any, ...], list[PreparedImage]] = {}
        for image in images:
            shapes = tuple(value.shape[1:] for value in image.tower_inputs.values() if isinstance(value, Tensor))
            groups.setdefault(shapes, []).append(image)
        with apply_patches(self._patches + self.compiled_patches), self._use_stream():
            features = [features for group in groups.values() for features in self._encode_group(group)]
        if self._stream:
            for image_features in features:
                image_features.values.record_stream(torch.cuda.current_stream(self._device))
        return features

    @contextmanager
    def _use_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def _encode_group(self, images: Sequence[PreparedImage]) -> Iterator[ImageFeatures]:
        def move_value(value: Any) -> Any:
            return value.to(self._device, non_blocking=self._stream is not None) if isinstance(value, Tensor) else value

        inputs = {
            name: concatenate_values([move_value(image.tower_inputs[name]) for image in images])
            for name in images[0].tower_inputs
        }
        output = run_tower(self._model, inputs)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        values = torch.stack([flatten_features(level).to(self._device) for level in levels])
        is_list = not isinstance(output.pooler_output, Tensor)
        for image, image_values in zip(images, values.split([image.token_count for image in images], 1), strict=True):
            # A view would keep the entire batch's features in memory.
            yield ImageFeatures(image.digest, image.layout, image_values.clone(), type(output), is_list)


def slice_features(images: Iterable[ImageFeatures], rows: range) -> Iterator[Tensor]:
    """Yield the feature rows `rows`, counted through `images`."""
    offset = 0
    for image in images:
        start, end = max(rows.start - offset, 0), min(rows.stop - offset, image.token_count)
        if start < end:
            yield image.values if end - start == image.token_count else image.values[:, start:end]
        offset += image.token_count


def build_encoder_outputs(parts: Sequence[Tensor], example: ImageFeatures) -> dict[str, Any]:
    """Return the model's `mm_encoder_outputs` argument for these feature rows, in the order of their tokens."""
    embeddings, *deeper_levels = torch.cat(list(parts), 1)
    fields: dict[str, Any] = {"pooler_output": [embeddings] if example.is_list else embeddings[None]}
    if deeper_levels:
        fields["deepstack_features"] = [[level] for level in deeper_levels]
    return {"image": example.output_class(**fields)}
