"""The prompts of the self-check."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from eyechart.types import ImageRef, Message, Request

# Most are narrow, so that a tiling model produces few tiles. The square one needs no padding, unlike the others.
_IMAGE_SIZES = {"wide": (448, 112), "other": (448, 112), "tall": (84, 364), "square": (64, 64)}
_OPENING = "Here is a picture that has several patches of color in it, some light and some dark, side by side."
_FILLER = " Look at the left. Now the right, 7 times!"


def build_trial_rounds(directory: Path, tokenizer: Any, sliding_window: int = 0) -> list[list[Request]]:
    """Return two rounds of requests, with their images written to `directory`.

    The second round runs on the cache that the first left. It has the first round's tokens with another image, and
    branches inside its prefixes. Two prompts exceed `sliding_window`, one of them within a shared prefix.
    """
    rng = np.random.default_rng(0)
    images = []
    for name, size in _IMAGE_SIZES.items():
        path = directory / f"{name}.png"
        Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize(size).save(path)
        images.append(ImageRef(str(path), name))
    wide, other, tall, square = images
    filler_length = len(tokenizer.encode(_FILLER, add_special_tokens=False))
    filler = _FILLER * (1 + 3 * sliding_window // (2 * filler_length))
    history = (Message("system", ("Be brief.",)), Message("user", (_OPENING,)), Message("assistant", ("I see.",)))
    first_round = [
        Request((Message("user", (wide, f"{_OPENING} What is it?")),)),
        Request((Message("user", (_OPENING, square, "Is it red?")),)),
        Request((Message("user", (f"{_OPENING} What could it be?{filler}",)),)),
        Request((Message("user", (f"{_OPENING} Is it art?",)),)),
    ]
    second_round = [
        Request((Message("user", (other, f"{_OPENING} What is it?")),)),
        Request((Message("user", (wide, f"Which color covers most of it?{filler}")),)),
        Request((*history, Message("user", (tall, wide, "Which is darker?")))),
        Request((Message("user", (f"{_OPENING} What could it be?{filler} Say it in one word.",)),)),
    ]
    return [first_round, second_round]
