"""Custom models for the tests on a Ray cluster."""

import os
import sys
import time
from pathlib import Path

from helpers import OracleModel

import eyechart


def _block_driver_images(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".png") and "driver-only" in str(arguments[0]):
        raise FileNotFoundError(f"{arguments[0]} is not on this machine")


class RemoteOracleModel(OracleModel):
    """Cannot open the driver's images. Logs its node, process and request to the path in the system prompt."""

    def __init__(self):
        super().__init__()
        sys.addaudithook(_block_driver_images)

    def generate(self, requests):
        node_id = sys.modules["ray"].get_runtime_context().get_node_id()
        for request, reply in zip(requests, super().generate(requests), strict=True):
            time.sleep(0.02)
            with Path(request.turns[0].parts[0]).open("a") as log:
                log.write(f"{node_id} {os.getpid()} {request.images[0].digest} {request.compute_key().hex()}\n")
            yield reply


class CrashingModel(OracleModel):
    def generate(self, requests):
        os._exit(1)


class FailingModel(OracleModel):
    def generate(self, requests):
        raise eyechart.ModelError("simulated model failure")


class ProcessIdModel:
    """Replies with its process id and the length of the conversation, at a cost of 1,000 input tokens."""

    version = "1"

    def generate(self, requests):
        for request in requests:
            eyechart.load_image(request.images[0])
            time.sleep(0.02)
            yield eyechart.Reply(f"{os.getpid()} {len(request.turns)}", input_tokens=1000)
