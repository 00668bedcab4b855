import sys
from pathlib import Path

import pytest
from helpers import write_color_benchmark

import eyechart

BACKEND_SOURCE = """
import eyechart

class EchoBackend:
    window = 8

    def __init__(self, model="echo:yes", settings=None, metadata_store=None):
        self.text = model.partition(":")[2]

    def get_identity(self):
        return {"echo": self.text}

    def generate_replies(self, source, cancellation):
        for request_id, _ in iter(source.take_request, None):
            yield [(request_id, eyechart.Reply(self.text))]

    def get_statistics(self):
        return None

    def close(self):
        pass
"""


@pytest.mark.parametrize(
    ("model", "correct_count"), [("echo:no", 12), ("echo:yes", 6), ("echo_backend:EchoBackend", 6)]
)
def test_backend_is_found_by_entry_point_or_reference(tmp_path, monkeypatch, model, correct_count):
    Path("echo_backend.py").write_text(BACKEND_SOURCE)
    Path("plugin-1.dist-info").mkdir()
    Path("plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    Path("plugin-1.dist-info/entry_points.txt").write_text("[eyechart.backends]\necho = echo_backend:EchoBackend\n")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "echo_backend", raising=False)
    assert eyechart.run(write_color_benchmark(tmp_path), model=model).summary.correct == correct_count
