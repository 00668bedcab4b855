"""An OpenAI-compatible server on loopback whose responses come from a test's script.

    with ScriptedServer(lambda call: "B" if call.attempt else make_error_response(500)) as server:
        eyechart.run(benchmark, model="openai:m", base_url=server.url)

A script takes a Call and returns the reply's text, a Response, or one of the markers below. It runs in the
connection's thread, so it may sleep.
"""

import base64
import hashlib
import json
import socket
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from eyechart.cancellation import CancellationToken
from eyechart.config.model import ModelSettings
from eyechart.models.base import RequestQueue
from eyechart.models.openai_api import OpenAIBackend
from eyechart.models.openai_api.retry import PROBE_PROMPT
from eyechart.types import ImageRef, Message, Request, SamplingParams

HANG = object()  # never respond
DISCONNECT = object()  # close the connection without a response
TRUNCATE_BODY = object()  # close the connection after half of the body


@dataclass
class Response:
    body: object  # bytes are sent unchanged, other values as JSON
    status: int = 200
    headers: dict = field(default_factory=dict)


def make_completion(text, finish_reason="stop", model="scripted-1", top_logprobs=None, **message):
    """`top_logprobs` maps the most probable first tokens to their log-probabilities."""
    choice = {"index": 0, "message": {"role": "assistant", "content": text, **message}, "finish_reason": finish_reason}
    if top_logprobs is not None:
        tokens = [{"token": token, "logprob": logprob} for token, logprob in top_logprobs.items()]
        choice["logprobs"] = {"content": [{**tokens[0], "top_logprobs": tokens}]}
    usage = {"prompt_tokens": 100, "completion_tokens": 2, "total_tokens": 102}
    return Response({"object": "chat.completion", "model": model, "choices": [choice], "usage": usage})


def make_error_response(status, message="the request failed", headers=None, **details):
    return Response({"error": {"message": message, **details}}, status, headers or {})


@dataclass
class Call:
    path: str
    headers: dict  # names in lower case
    body: dict
    digest: str = ""  # of the messages
    attempt: int = 0  # the number of previous calls with these messages
    time: float = field(default_factory=time.monotonic)

    def _iter_parts(self, messages):
        for message in messages:
            content = message["content"]
            yield from [{"type": "text", "text": content}] if isinstance(content, str) else content

    @property
    def text(self):
        """The text of the last message."""
        return "".join(part.get("text", "") for part in self._iter_parts(self.body["messages"][-1:]))

    @property
    def images(self):
        """Each image's media type and bytes."""
        urls = [part["image_url"]["url"] for part in self._iter_parts(self.body["messages"]) if "image_url" in part]
        return [(url[len("data:") : url.index(";")], base64.b64decode(url.partition(",")[2])) for url in urls]


class ScriptedServer(ThreadingHTTPServer):
    """`models` is the model list's entries, a Response, or a script.

    `calls` holds the chat completion calls if `record` is set, and `other_calls` the model list and token calls.
    Probes are in `probe_calls`. `probe_script` answers them, by default with the version of the latest completion.
    """

    request_queue_size = 1024

    def __init__(self, script=lambda call: "A", models=(), record=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.models = models
        self.record = record
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/v1"
        self.calls = []
        self.other_calls = []
        self.probe_calls = []
        self.version = "scripted-1"
        self.probe_script = lambda _: make_completion("OK", model=self.version)
        self.in_flight_count = self.max_in_flight_count = 0
        self.attempt_counts = Counter()
        self.connections = set()
        self.lock = threading.Lock()
        self.stopped = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """Stop like a killed process, dropping the open connections."""
        self.stopped.set()
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(ConnectionError):
            super().handle()
        self.server.connections.discard(self.connection)

    def log_message(self, *_):
        pass

    def do_GET(self):
        call = self._create_call({})
        self.server.other_calls.append(call)
        models = self.server.models(call) if callable(self.server.models) else self.server.models
        self._send_outcome(Response({"object": "list", "data": models}) if isinstance(models, list | tuple) else models)

    def do_POST(self):
        server = self.server
        length = int(self.headers["Content-Length"])
        content = self.rfile.read(length)
        if len(content) < length:
            return self._send_outcome(DISCONNECT)
        if "/chat/completions" not in self.path:
            call = self._create_call({})
            server.other_calls.append(call)
            return self._send_outcome(server.script(call))
        call = self._create_call(json.loads(content))
        if call.body["messages"][-1]["content"] == PROBE_PROMPT:
            server.probe_calls.append(call)
            return self._send_outcome(server.probe_script(call))
        with server.lock:
            if server.record:
                call.digest = hashlib.sha256(json.dumps(call.body["messages"]).encode()).hexdigest()
                call.attempt = server.attempt_counts[call.digest]
                server.attempt_counts[call.digest] += 1
                server.calls.append(call)
            server.in_flight_count += 1
            server.max_in_flight_count = max(server.max_in_flight_count, server.in_flight_count)
        outcome = server.script(call)
        with server.lock:
            server.in_flight_count -= 1
        return self._send_outcome(outcome)

    def _create_call(self, body):
        return Call(self.path, {name.lower(): value for name, value in self.headers.items()}, body)

    def _send_outcome(self, outcome):
        if outcome is HANG:
            self.server.stopped.wait()
        if outcome is HANG or outcome is DISCONNECT:
            self.close_connection = True
            return
        response = "A" if outcome is TRUNCATE_BODY else outcome
        if not isinstance(response, Response):
            response = make_completion(response)
        if isinstance(response.body, dict):
            self.server.version = response.body.get("model", self.server.version)
        body = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        self.send_response(response.status)
        headers = {"Content-Type": "application/json", "Content-Length": len(body), **response.headers}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if outcome is TRUNCATE_BODY else body)
        self.close_connection = outcome is TRUNCATE_BODY


def make_requests(count, *image_paths, **params):
    """Return `count` requests with the texts "q0", "q1" and so on, each with all of `image_paths`."""
    image_refs = [ImageRef(str(path), str(path)) for path in image_paths]
    return [Request((Message("user", (*image_refs, f"q{index}")),), SamplingParams(**params)) for index in range(count)]


def send_requests(server, requests, name="openai:m", **settings):
    """Send `requests` to `server` through the API backend, and return the replies in request order."""
    with closing(OpenAIBackend(name, ModelSettings(**{"base_url": server.url, **settings}))) as backend:
        batches = backend.generate_replies(RequestQueue(requests), CancellationToken())
        replies = sorted(pair for batch in batches for pair in batch)
    assert [request_id for request_id, _ in replies] == list(range(len(requests)))
    return [reply for _, reply in replies]
