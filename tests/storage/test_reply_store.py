"""Request keys, and the SQLite store of replies and file digests."""

import os
import sqlite3
import time
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eyechart.errors import InputError
from eyechart.storage import reply_store
from eyechart.storage.reply_store import ReplyStore
from eyechart.types import ImageRef, Message, Reply, Request, SamplingParams

message_parts = st.text("ab", max_size=2) | st.builds(ImageRef, st.just("path"), st.sampled_from("ab"))
messages = st.builds(Message, st.sampled_from(["user", "system"]), st.lists(message_parts, max_size=2).map(tuple))
sampling_params = st.builds(
    SamplingParams, st.sampled_from([None, 1]), st.sampled_from([0.0, 1.0]), st.integers(0, 1), st.integers(0, 1)
)
requests = st.builds(Request, st.lists(messages, max_size=2).map(tuple), sampling_params)


@given(st.sets(requests, max_size=30))
def test_distinct_requests_have_distinct_keys(distinct_requests):
    assert len({request.compute_key() for request in distinct_requests}) == len(distinct_requests)


def test_key_depends_on_image_digest_not_path():
    first, second = (Request((Message("user", (ImageRef(path, "same"), "?")),)) for path in ("a.jpg", "b.jpg"))
    assert first.compute_key() == second.compute_key()


@given(st.text(), st.text())
def test_reply_round_trips_and_is_scoped_to_its_model(text, model_name):
    with ReplyStore() as store:
        model_id = store.get_model_id({"name": model_name})
        store.put_replies(model_id, [(b"key", Reply(text))])
        assert store.get_replies(model_id, [b"key", b"other"]) == {b"key": Reply(text)}
        assert store.get_replies(store.get_model_id({"other": model_name}), [b"key"]) == {}


def test_file_is_rehashed_only_when_modified(tmp_path, monkeypatch):
    monkeypatch.setattr(reply_store, "_MIN_STABLE_AGE_NS", 0)
    digest_spy = mock.Mock(wraps=reply_store.compute_file_digest)
    monkeypatch.setattr(reply_store, "compute_file_digest", digest_spy)
    path = tmp_path / "a"
    path.write_text("one")
    with ReplyStore() as store:
        original_digests = store.get_file_digests([str(path), str(tmp_path / "missing")])
        assert store.get_file_digests([str(path)]) == original_digests
        assert digest_spy.call_count == 1
        original_stat = path.stat()
        time.sleep(0.02)
        path.write_text("two")
        os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))  # like `cp -p`
        assert store.get_file_digests([str(path)]) != original_digests


def test_store_with_newer_format_version_is_rejected_and_unmodified():
    with ReplyStore() as store:
        path = store.path
    with sqlite3.connect(path) as connection:
        connection.execute("PRAGMA user_version = 99")
    connection.close()
    original_content = path.read_bytes()
    with pytest.raises(InputError, match="newer eyechart"):
        ReplyStore()
    assert path.read_bytes() == original_content


@pytest.mark.parametrize("offset", [0, 4096])
def test_corrupt_store_error_names_file(offset):
    with ReplyStore() as store:
        store.put_replies(store.get_model_id({}), [(b"key", Reply("text"))])
    content = store.path.read_bytes()
    store.path.write_bytes(content[:offset] + b"\xff" * (len(content) - offset))
    with pytest.raises(InputError, match=r"replies\.sqlite: the reply store is damaged"), ReplyStore() as store:
        store.get_replies(store.get_model_id({}), [b"key"])


def test_unusable_cache_directory_error_names_environment_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EYECHART_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(InputError, match="EYECHART_CACHE"):
        ReplyStore()
