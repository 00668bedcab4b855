"""Deterministic models, encoders and an API server. Their outputs are in the snapshots, so they must not change."""

import hashlib
import json
import math
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import eyechart

CLASS_COLORS = {
    "rose": (190, 70, 80),
    "fern": (70, 170, 80),
    "iris": (80, 70, 190),
    "daisy": (190, 180, 70),
    "lotus": (190, 90, 190),
}
CLASS_NAMES = list(CLASS_COLORS)


def compute_hash(*values):
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def set_identity(name):
    """Fix a class's `module:name`, which keys its stored replies or features, independently of this file."""

    def decorate(cls):
        cls.__module__, cls.__qualname__ = name.split(":")
        cls.get_identity = lambda self: None  # the changelog's step to keep the output that the release stored
        return cls

    return decorate


def classify_image(image):
    mean_color = np.asarray(eyechart.load_image(image)).mean(axis=(0, 1))
    return min(CLASS_COLORS, key=lambda name: math.dist(CLASS_COLORS[name], mean_color))


@set_identity("stubs:Classifier")
class Classifier:
    """Names the class of an image by its color. A hash of the request selects errors and unreadable replies."""

    def __init__(self, version="strong", error_rate=0.2, failure_rate=0.0):
        self.version, self.error_rate, self.failure_rate = version, error_rate, failure_rate
        self.requests = []

    def generate(self, requests):
        self.requests += requests
        return [self.generate_reply(request) for request in requests]

    def generate_reply(self, request):
        decoding = request.decoding
        digests = [image.digest for image in request.images]
        noise = bytes.fromhex(compute_hash(self.version, request.text, len(request.turns), digests, decoding.seed))
        if noise[0] / 256 < self.failure_rate:
            return eyechart.Reply(error="simulated failure")
        is_informed = bool(request.images) and noise[1] / 256 >= self.error_rate
        name = classify_image(request.images[0]) if is_informed else CLASS_NAMES[noise[2] % len(CLASS_NAMES)]
        text = self.select_answer(request, name, is_informed, noise[3])
        usage = {"input_tokens": len(request.text), "output_tokens": 1 + noise[4] % 5}
        if decoding.choices:
            weights = [
                1 + noise[8 + index] + 400 * (choice.lower() == text.lower())
                for index, choice in enumerate(decoding.choices)
            ]
            probabilities = tuple(weight / sum(weights) for weight in weights)
            return eyechart.Reply(decoding.choices[np.argmax(weights)], probabilities=probabilities, **usage)
        if noise[5] < 12:
            return eyechart.Reply("I cannot tell.", **usage)
        if noise[5] < 20:
            return eyechart.Reply("", finish_reason="length", reasoning="The petals are", **usage)
        template = ("{}", "{}.", "The answer is {}.", "<think>Not C.</think>{}")[noise[6] % 4]
        return eyechart.Reply(template.format(text), served_by="stub-1", **usage)

    def select_answer(self, request, name, is_informed, random_byte):
        if len(request.images) == len(CLASS_NAMES):
            matches = [index for index, image in enumerate(request.images) if classify_image(image) in request.text]
            return "ABCDE"[matches[0] if matches and is_informed else random_byte % 5]
        if options := re.findall(r"(?m)^\(?([A-E])[.):] ?(.*)", request.text):
            return next((letter for letter, text in options if name in text), options[random_byte % len(options)][0])
        if request.text.startswith("Is "):
            return "Yes" if name in request.text.partition("?")[0] else "No"
        return name


@set_identity("stubs:Encoder")
class Encoder:
    """The colors of two pixels, which separate the classes imperfectly. It supports gradients and text."""

    def __init__(self, version="strong", row=0):
        self.version, self.row, self.image_count = version, row, 0

    def prepare(self, image):
        import torch

        return torch.from_numpy(np.asarray(image, dtype=np.float32)[:2, :2] / 255).permute(2, 0, 1)

    def encode(self, images):
        import torch

        self.image_count += len(images)
        pixels = torch.stack(list(images))[:, :, self.row] - 0.5
        return {"first": pixels[:, :, 0], "second": pixels[:, :, 1]}

    def encode_text(self, texts):
        colors = [next(color for name, color in CLASS_COLORS.items() if name in text) for text in texts]
        return np.array(colors, dtype=np.float32) / 255 - 0.5


@set_identity("stubs:Author")
class Author:
    """A generator and judge for `synthesize`. After `max_calls` calls it raises ModelError."""

    version = "1"

    def __init__(self, max_calls=math.inf):
        self.max_calls, self.call_count = max_calls, 0

    def generate(self, requests):
        for request in requests:
            if self.call_count >= self.max_calls:
                raise eyechart.ModelError(f"max_calls={self.max_calls} reached")
            self.call_count += 1
            salt = compute_hash([image.digest for image in request.images], request.decoding.sample, request.text)
            content = self.generate_content(request.text, json.loads(request.decoding.schema)["properties"], salt)
            yield eyechart.Reply(json.dumps(content), input_tokens=1000, output_tokens=100)

    def generate_content(self, text, properties, salt):
        if "1" not in properties:
            return {"answer": "A"}
        fields = properties["1"]["properties"]
        hashes = [compute_hash(salt, key) for key in properties]
        if "question" in fields:
            entries = [{"question": f"{h[:16]}?", "answer": f"right {h[16:32]}", "reasoning": "seen"} for h in hashes]
        elif "grounding" in fields:
            criteria = ("grounding", "support", "difficulty")
            entries = [
                {"reason": "graded"} | {name: 5 + int(compute_hash(candidate, name), 16) % 6 for name in criteria}
                for candidate in re.findall(r"(?m)^Candidate \d+\. (Q: .*)", text)
            ]
        elif "wrong_1" in fields:
            entries = [{name: f"wrong {compute_hash(h, name)[:16]}" for name in fields} for h in hashes]
        else:
            verdicts = [not option.startswith("wrong") for option in re.findall(r"(?m)^[A-D]\. (.*)", text)]
            entries = [dict(zip("ABCD", verdicts[i : i + 4], strict=True)) for i in range(0, len(verdicts), 4)]
        return dict(enumerate(entries, 1))


class ApiHandler(BaseHTTPRequestHandler):
    """OpenAI's list of models and chat completions. `server.calls` holds the headers of each completion."""

    def do_GET(self):
        self.send_json({"data": [{"id": "stub", "root": "stub-checkpoint", "revision": "r1"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append(self.headers)
        texts = [
            part if isinstance(part, str) else part.get("text")
            for message in body["messages"]
            for part in ([message["content"]] if isinstance(message["content"], str) else message["content"])
        ]
        noise = bytes.fromhex(compute_hash(texts, body.get("seed")))
        tokens = ["A", "B", "Yes", "No"]
        choice = {
            "message": {"content": tokens[noise[0] % 4], "reasoning_content": "By color."},
            "finish_reason": "length" if noise[1] < 64 else "stop",
        }
        if body.get("logprobs"):
            top = [{"token": token, "logprob": -1 - noise[2 + index] / 64} for index, token in enumerate(tokens)]
            choice["logprobs"] = {"content": [{"top_logprobs": top}]}
        self.send_json({"model": "stub-1", "choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 2}})

    def send_json(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_api():
    """Serve ApiHandler on a free loopback port."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ApiHandler) as server:
        server.calls, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        server.socket.listen(64)
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
