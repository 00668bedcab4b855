"""Projected gradient descent through the encoder and the head. `epsilon` is in levels of an 8-bit pixel."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from eyechart.encoders.extraction import EncodedBatch, get_tower, to_vectors, translate_errors
from eyechart.encoders.heads import LinearHead, to_label_mask
from eyechart.encoders.labels import Labels
from eyechart.encoders.spec import EncoderSpec
from eyechart.errors import InputError
from eyechart.media.images import load_image
from eyechart.types import ImageRef

ATTACKED_FEATURE = "attacked"
_TOTAL_STEP_LENGTH = 2.5  # in epsilons, so that every corner of the bounds is reachable


class PixelBounds:
    """The encoder's inputs for one image, and the interval in which each pixel value may move.

    Preprocessing a black and a white image gives the range of each value, for any layout or normalization.
    """

    def __init__(self, tower: Any, image: Image.Image, epsilon: float) -> None:
        self.inputs = tower.prepare(image)
        pixels = self.inputs["pixel_values"]
        if not isinstance(pixels, Tensor) or not pixels.is_floating_point():
            raise InputError("--pgd needs an encoder whose `prepare` returns a float tensor")
        black = tower.prepare(Image.new("RGB", image.size, "black"))["pixel_values"]
        white = tower.prepare(Image.new("RGB", image.size, "white"))["pixel_values"]
        if not (white > black).any():
            raise InputError("--pgd needs preprocessing that scales all images equally, to measure pixel levels")
        self._radius = (white - black) * epsilon / 255
        self._lower = torch.maximum(pixels - self._radius, torch.minimum(black, pixels))
        self._upper = torch.minimum(pixels + self._radius, torch.maximum(white, pixels))

    def apply_step(self, pixels: Tensor, gradient: Tensor, step_count: int) -> Tensor:
        step = self._radius * (_TOTAL_STEP_LENGTH / step_count) * gradient.sign()
        return torch.clamp(pixels.detach() + step, self._lower, self._upper)


def attack_images(
    spec: EncoderSpec, head: LinearHead, images: Sequence[ImageRef], labels: Labels, epsilon: float, step_count: int
) -> EncodedBatch:
    with translate_errors(spec):
        tower = get_tower(spec)
        bounds = [PixelBounds(tower, load_image(image), epsilon) for image in images]
        vectors = _run_attack(tower, head, bounds, to_label_mask(labels, head.weights.device), step_count)
        return EncodedBatch({ATTACKED_FEATURE: to_vectors(vectors, len(images))}, {})


def _run_attack(tower: Any, head: LinearHead, bounds: list[PixelBounds], mask: Tensor, step_count: int) -> Tensor:
    """Return each image's features at the step with the largest margin for a wrong class. Step 0 is unperturbed."""
    batch = [bound.inputs["pixel_values"] for bound in bounds]
    step_vectors, step_margins = [], []
    for step in range(step_count + 1):
        with torch.set_grad_enabled(step < step_count):
            batch = [pixels.detach().requires_grad_() for pixels in batch]
            inputs = [bound.inputs | {"pixel_values": pixels} for bound, pixels in zip(bounds, batch, strict=True)]
            features = tower.encode(inputs)
            vectors = torch.cat([torch.as_tensor(features[name]).float() for name in head.feature_names], 1)
            scores = head.compute_scores(vectors)
            wrong_scores, gold_scores = scores.masked_fill(mask, -1e30), scores.masked_fill(~mask, -1e30)
            step_vectors.append(vectors.detach().cpu())
            step_margins.append((wrong_scores.amax(1) - gold_scores.amax(1)).detach().cpu())
            if step == step_count:
                break
            if not vectors.requires_grad:
                raise InputError("--pgd needs an encoder whose `encode` is differentiable")
            # The direction of the cross-entropy gradient, which itself underflows where the head is confident.
            gradients = torch.autograd.grad((wrong_scores.logsumexp(1) - gold_scores.logsumexp(1)).sum(), batch)
        for index, gradient in enumerate(gradients):
            if not gradient.isfinite().all():
                raise InputError("--pgd computed a gradient that is not finite; try --dtype float32")
            batch[index] = bounds[index].apply_step(batch[index], gradient, step_count)
    best_steps = torch.stack(step_margins).argmax(0)
    return torch.stack(step_vectors)[best_steps, range(len(bounds))]
