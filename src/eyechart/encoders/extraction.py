"""Images to features. `encode_images` needs only its arguments and writes nothing, so any process can run it."""

import math
import random
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from eyechart.encoders.spec import EncoderSpec
from eyechart.errors import EyechartError, ImageError, ModelError, SettingError, format_exception
from eyechart.files import compute_digest
from eyechart.media.images import load_image
from eyechart.storage.feature_cache import Vectors
from eyechart.types import ImageRef

_MAX_ASPECT_RATIO = 200  # beyond this, upscaling the short side would take gigabytes
_TEXT_BATCH_SIZE = 128
_towers: dict[tuple[str, str | None], Any] = {}
_lock = threading.Lock()


class EncodedBatch(NamedTuple):
    features: dict[str, Vectors]  # by name, with a row for each image that has no error
    errors: dict[int, str]  # by the image's index in the batch


def encode_images(spec: EncoderSpec, images: Sequence[ImageRef], view: str = "") -> EncodedBatch:
    """Encode one batch; thread-safe. A non-empty `view` seeds a random crop and flip of each image."""
    tower = get_tower(spec)
    inputs = {}
    errors = {}
    for index, image in enumerate(images):
        try:
            inputs[index] = tower.prepare(_load_view(image, view))
        except Exception as error:
            errors[index] = str(error) if isinstance(error, ImageError) else f"{image.path}: {format_exception(error)}"
    if not inputs:
        return EncodedBatch({}, errors)
    with translate_errors(spec), _disable_gradients():
        features = {name: to_vectors(rows, len(inputs)) for name, rows in tower.encode([*inputs.values()]).items()}
    is_finite = np.all([np.isfinite(rows).all(axis=1) for rows in features.values()], axis=0)
    for index in np.array([*inputs])[~is_finite].tolist():
        errors[index] = f"{images[index].path}: its features are not finite numbers; --dtype float32 may help"
    return EncodedBatch({name: rows[is_finite] for name, rows in features.items()}, errors)


def get_batch_size(spec: EncoderSpec) -> int:
    return int(get_tower(spec).batch_size)


def encode_texts(spec: EncoderSpec, texts: Sequence[str]) -> Vectors:
    tower = get_tower(spec)
    if not tower.has_text_tower:
        raise SettingError(f"--zero-shot needs a text tower, as in CLIP and SigLIP; {spec.name} has none")
    batches = [texts[start : start + _TEXT_BATCH_SIZE] for start in range(0, len(texts), _TEXT_BATCH_SIZE)]
    with translate_errors(spec), _disable_gradients():
        return np.vstack([to_vectors(tower.encode_text(batch), len(batch)) for batch in batches])


def get_tower(spec: EncoderSpec) -> Any:
    """Return the loaded encoder. A process caches the most recent one until `unload_tower`."""
    if spec.custom_encoder is not None:
        return _CustomTower(spec.custom_encoder)
    key = compute_digest(spec.identity), spec.settings.device
    with _lock, translate_errors(spec):
        if key not in _towers:
            from eyechart.encoders.towers import load_tower

            unload_tower()
            _towers[key] = load_tower(spec)
        return _towers[key]


def unload_tower() -> None:
    if _towers:
        from eyechart.models.local.device import release_cached_memory

        _towers.clear()
        release_cached_memory()


@contextmanager
def translate_errors(spec: EncoderSpec) -> Iterator[None]:
    try:
        yield
    except EyechartError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error) and not spec.settings.trust_remote_code:
            raise ModelError(f"{spec.name} needs custom code; if you trust it, add --trust-remote-code") from error
        message = format_exception(error)
        hint = "; lower --batch-size" if "memory" in message.lower() else ""
        raise ModelError(f"{spec.name} does not work as an image encoder: {message}{hint}") from error


def _disable_gradients() -> Any:
    return sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext()


def to_vectors(rows: Any, row_count: int) -> Vectors:
    vectors = np.asarray(rows.detach().float().cpu() if hasattr(rows, "detach") else rows, dtype=np.float32)
    if vectors.ndim != 2 or len(vectors) != row_count or not vectors.size:
        raise ValueError(f"the output must have {row_count} rows of features, not shape {vectors.shape}")
    return vectors


class _CustomTower:
    batch_size = 16
    can_run_concurrently = False

    def __init__(self, encoder: Any) -> None:
        self._encoder = encoder
        self.has_text_tower = hasattr(encoder, "encode_text")

    def prepare(self, image: Image.Image) -> dict[str, Any]:
        return {"pixel_values": self._encoder.prepare(image) if hasattr(self._encoder, "prepare") else image}

    def encode(self, batch: Sequence[dict[str, Any]]) -> Mapping[str, Any]:
        with _lock:
            features = self._encoder.encode([inputs["pixel_values"] for inputs in batch])
        return features if isinstance(features, Mapping) else {"pooled": features}

    def encode_text(self, texts: Sequence[str]) -> Any:
        return self._encoder.encode_text(texts)


def _load_view(image_ref: ImageRef, view: str) -> Image.Image:
    image = load_image(image_ref)
    if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        raise ImageError(f"{image_ref.path}: the aspect ratio exceeds {_MAX_ASPECT_RATIO}")
    return _augment_image(image, random.Random(f"{view} {image_ref.digest}")) if view else image


def _augment_image(image: Image.Image, rng: random.Random) -> Image.Image:
    """Crop 8 to 100% of the area at a ratio of 3:4 to 4:3, resize to a square, and flip with probability 0.5."""
    box = 0.0, 0.0, float(image.width), float(image.height)
    for _ in range(10):
        area = image.width * image.height * rng.uniform(0.08, 1)
        ratio = math.exp(rng.uniform(-1, 1) * math.log(4 / 3))
        width, height = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if width <= image.width and height <= image.height:
            left, top = rng.uniform(0, image.width - width), rng.uniform(0, image.height - height)
            box = left, top, min(left + width, image.width), min(top + height, image.height)
            break
    side = math.ceil(min(box[2] - box[0], box[3] - box[1]))
    crop = image.resize((side, side), Image.Resampling.BICUBIC, box)
    return ImageOps.mirror(crop) if rng.random() < 0.5 else crop
