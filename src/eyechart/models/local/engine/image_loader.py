"""Decodes and preprocesses images on worker threads."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from eyechart.media.images import load_image
from eyechart.models.local.engine.encoder_runner import PreparedImage, select_tower_inputs
from eyechart.models.local.input_processor import InputProcessor
from eyechart.types import ImageRef


class ImageLoader:
    def __init__(self, model: Any, processor: InputProcessor, thread_count: int) -> None:
        self._model = model
        self._processor = processor
        self._device, self._dtype = model.device, model.dtype
        arguments = (self._device, torch.get_num_threads())
        self._pool = ThreadPoolExecutor(thread_count, "eyechart-loader", _initialize_thread, arguments)

    def submit_image(self, image: ImageRef) -> Future[PreparedImage]:
        return self._pool.submit(self._prepare_image, image)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    @torch.inference_mode()
    def _prepare_image(self, image: ImageRef) -> PreparedImage:
        inputs, layout = self._processor.preprocess_image(load_image(image))
        token_count = int((inputs["input_ids"].numpy() == self._model.config.image_token_id).sum())
        tower_inputs = {name: self._cast(value) for name, value in select_tower_inputs(self._model, inputs).items()}
        return PreparedImage(image.digest, layout, tower_inputs, token_count)

    def _cast(self, value: Any) -> Any:
        """Cast pixels to the model's dtype, in pinned memory if they go to a GPU."""
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        if self._device.type != "cuda":
            return value.to(self._dtype)
        return torch.empty(value.shape, dtype=self._dtype, pin_memory=True).copy_(value)


def _initialize_thread(device: torch.device, default_thread_count: int) -> None:
    """Give this thread one OpenMP thread, so that the loaders do not oversubscribe the processor."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.get_num_threads()  # the first call in a thread applies the default, and would undo the next line
    torch.set_num_threads(1)
    # That call also changed the default for new threads, which only another thread can restore.
    thread = threading.Thread(target=torch.set_num_threads, args=(default_thread_count,))
    thread.start()
    thread.join()
