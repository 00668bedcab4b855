"""URLs, keys and model identity. The providers' URLs are only resolved, never called."""

import itertools
import json
import os
import time
from collections import ChainMap
from contextlib import closing
from pathlib import Path

import pytest
from scripted_server import HANG, Response, ScriptedServer, make_error_response, make_requests, send_requests

from eyechart.config.model import ModelSettings
from eyechart.errors import InputError, ModelError
from eyechart.models.openai_api import OpenAIBackend, served_model
from eyechart.models.openai_api.endpoints import read_variables, resolve_endpoint

KEY = "sk-test-0123456789abcdefghij"
OPENAI_URL = "https://api.openai.com/v1"
AZURE_VARIABLES = {"AZURE_OPENAI_ENDPOINT": "https://r.openai.azure.com/", "AZURE_OPENAI_API_KEY": KEY}


def fetch_identity(url, name="openai:m", **settings):
    with closing(OpenAIBackend(name, ModelSettings(base_url=url, **settings))) as backend:
        return backend.get_identity()


@pytest.mark.parametrize(
    ("name", "variables", "url", "model"),
    [
        ("openai:ft:gpt-4o:a/b", {"OPENAI_API_KEY": KEY}, OPENAI_URL, "ft:gpt-4o:a/b"),
        ("openai:m", {"OPENAI_API_BASE": "http://h:1/v1/chat/completions"}, "http://h:1/v1", "m"),
        ("azure:d", AZURE_VARIABLES, "https://r.openai.azure.com/openai/v1", "d"),
        (
            "azure:d",
            AZURE_VARIABLES | {"AZURE_OPENAI_API_VERSION": "2024-10-21"},
            "https://r.openai.azure.com/openai/deployments/d",
            "d",
        ),
        ("gemini:g", {"GOOGLE_API_KEY": KEY}, "https://generativelanguage.googleapis.com/v1beta/openai", "g"),
    ],
)
def test_model_name_resolves_to_url(name, variables, url, model):
    endpoint = resolve_endpoint(name, None, ChainMap(variables))
    assert (endpoint.url, endpoint.model) == (url, model)
    assert KEY not in repr(endpoint)


@pytest.mark.parametrize(
    ("base_url", "environment", "dotenv", "is_key_sent"),
    [
        (None, {}, {"OPENAI_API_KEY": KEY}, True),
        ("https://eu.api.openai.com/v1", {"OPENAI_API_KEY": KEY}, {}, True),
        (None, {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": "http://h/v1"}, {}, True),
        ("http://h:80/other", {}, {"OPENAI_API_KEY": KEY, "OPENAI_API_BASE": "http://h/v1"}, True),
        ("http://h/v1", {"EYECHART_API_KEY": KEY, "OPENAI_API_KEY": "other"}, {}, True),
        ("http://h/v1", {"OPENAI_API_KEY": KEY}, {}, False),
        ("http://api.openai.com/v1", {"OPENAI_API_KEY": KEY}, {}, False),
        ("https://api.openai.com.example/v1", {"OPENAI_API_KEY": KEY}, {}, False),
        ("http://h:2/v1", {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": "http://h:1/v1"}, {}, False),
        (None, {"OPENAI_API_KEY": KEY}, {"OPENAI_BASE_URL": "http://h/v1"}, False),
        (None, {"EYECHART_API_KEY": KEY}, {"OPENAI_BASE_URL": "http://h/v1"}, False),
    ],
)
def test_key_is_sent_only_to_its_origin(base_url, environment, dotenv, is_key_sent):
    headers = resolve_endpoint("openai:m", base_url, ChainMap(environment, dotenv)).headers
    assert headers == ({"Authorization": f"Bearer {KEY}"} if is_key_sent else {})


@pytest.mark.parametrize(
    ("name", "base_url", "variables", "missing_variable"),
    [
        ("openai:m", None, AZURE_VARIABLES | {"GEMINI_API_KEY": KEY, "EYECHART_API_KEY": KEY}, "OPENAI_API_KEY"),
        ("openai:m", OPENAI_URL, {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": "http://h/v1"}, "OPENAI_API_KEY"),
        ("azure:d", None, {"OPENAI_API_KEY": KEY}, "AZURE_OPENAI_API_KEY"),
        ("gemini:g", None, {"OPENAI_API_KEY": KEY}, "GEMINI_API_KEY"),
    ],
)
def test_key_of_another_provider_is_not_used(name, base_url, variables, missing_variable):
    with pytest.raises(ModelError, match=missing_variable):
        resolve_endpoint(name, base_url, ChainMap(variables))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("openai:m", {}), ("azure:d", {"api-key": "azure-key"}), ("gemini:g", {"authorization": "Bearer gemini-key"})],
)
def test_sdk_environment_defaults_are_not_sent(monkeypatch, name, expected):
    for variable in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{variable}", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}\nX-Custom: {KEY}")
    Path(".env").write_bytes(b'\xef\xbb\xbfAZURE_OPENAI_API_KEY=azure-key\r\nexport GEMINI_API_KEY="gemini-key"\r\n')
    with ScriptedServer() as server:
        send_requests(server, make_requests(1), name)
    headers = server.calls[0].headers
    assert KEY not in str(headers)
    assert {name: headers[name] for name in ("authorization", "api-key") if name in headers} == expected
    assert "GEMINI_API_KEY" not in os.environ


AZURE_ENDPOINT, AZURE_KEY = ({name: value} for name, value in AZURE_VARIABLES.items())


@pytest.mark.parametrize(
    ("environment", "dotenv"),
    [
        (AZURE_KEY, AZURE_ENDPOINT),
        (AZURE_ENDPOINT, AZURE_KEY),
        ({"AZURE_OPENAI_ENDPOINT": "https://other.example"}, AZURE_VARIABLES),
    ],
)
def test_azure_key_is_refused_for_an_endpoint_from_another_source(environment, dotenv):
    with pytest.raises(ModelError, match="same source"):
        resolve_endpoint("azure:d", None, ChainMap(environment, dotenv))


def test_azure_endpoint_gets_the_key_of_its_own_source():
    endpoint = resolve_endpoint("azure:d", None, ChainMap({"AZURE_OPENAI_API_KEY": "other"}, AZURE_VARIABLES))
    assert endpoint.headers == {"api-key": KEY}


def test_dotenv_directory_is_ignored():
    Path(".env").mkdir()
    assert read_variables().maps[1] == {}


def test_azure_dated_version_uses_deployment_path(monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    with ScriptedServer() as server:
        portal_url = f"{server.origin}/openai/deployments/old/chat/completions?api-version=2024-10-21"
        send_requests(server, make_requests(1), "azure:new", base_url=portal_url)
    assert server.calls[0].path == "/openai/deployments/new/chat/completions?api-version=2024-10-21"


def test_redirects_are_not_followed(monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    with (
        ScriptedServer() as redirect_target,
        ScriptedServer(lambda _: Response(b"", 307, {"Location": f"{redirect_target.url}/chat/completions"})) as server,
        pytest.raises(ModelError, match="redirects to"),
    ):
        send_requests(server, make_requests(1), "azure:d")
    assert not redirect_target.calls


def test_echoed_key_is_redacted(monkeypatch, caplog):
    monkeypatch.setenv("EYECHART_API_KEY", KEY)

    def echo_key(call):
        header = call.headers["authorization"]
        outcomes = {
            "q0": header,
            "q1": make_error_response(400, "x" * 470 + header),
            "q2": make_error_response(401, header),
        }
        return outcomes[call.text]

    with ScriptedServer(echo_key) as server:
        replies = send_requests(server, make_requests(2))
        with pytest.raises(ModelError, match=r"HTTP 401: Bearer \[key\].*EYECHART_API_KEY") as error_info:
            send_requests(server, make_requests(3))
    assert KEY[:8] not in f"{replies} {error_info.value} {error_info.value.__context__} {caplog.text}"


def test_url_secrets_are_sent_but_not_recorded(caplog):
    caplog.set_level("DEBUG")
    with ScriptedServer() as server:
        url = server.url.replace("//", "//me:hunter2@") + "?token=abc123"
        assert fetch_identity(url) == fetch_identity(server.url)
        send_requests(server, make_requests(1), base_url=url)
    assert server.calls[0].path == "/v1/chat/completions?token=abc123"
    assert server.calls[0].headers["authorization"] == "Basic bWU6aHVudGVyMg=="
    assert "token=[key]" in caplog.text
    assert not any(secret in caplog.text for secret in ("abc123", "hunter2", "bWU6"))


@pytest.mark.parametrize(
    ("name", "settings", "variables", "message"),
    [
        ("openai:", {}, {}, "openai:MODEL"),
        ("openai:m", {"base_url": "127.0.0.1:8000"}, {}, "must be a URL"),
        ("openai:m", {"base_url": "http://127.0.0.1:port"}, {}, "must be a URL"),
        ("openai:m", {"parallel": 0}, {}, "--parallel"),
        ("openai:m", {"api_fields": {"stream": True}}, {}, "'stream'"),
        ("openai:m", {}, {"EYECHART_API_TIMEOUT": "soon"}, "EYECHART_API_TIMEOUT"),
        ("openai:m", {}, {"EYECHART_API_KEY": "“secret”"}, "not ASCII"),
    ],
)
def test_invalid_setting_is_rejected(monkeypatch, name, settings, variables, message):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    with ScriptedServer() as server, pytest.raises(InputError, match=message):
        OpenAIBackend(name, ModelSettings(**{"base_url": server.url, **settings}))


@pytest.mark.parametrize(
    ("entry", "checkpoint_key"),
    [
        ({"id": "m", "owned_by": "vllm", "permission": [{"id": "new each time"}]}, "root"),
        ({"id": "file.gguf", "owned_by": "llamacpp"}, "meta"),
        ({"owned_by": "sglang"}, "id"),
        ({"id": "m:latest", "owned_by": "library"}, "created"),
    ],
)
def test_identity_depends_on_weights_and_not_on_time(entry, checkpoint_key):
    clock = itertools.count()
    entry = entry | {checkpoint_key: 1}
    with ScriptedServer(models=lambda _: [{"created": next(clock), **entry}]) as server:
        first_identity = fetch_identity(server.url)
        assert fetch_identity(server.url) == first_identity
        entry[checkpoint_key] = 2
        assert fetch_identity(server.url) != first_identity
    assert not server.calls


def test_identity_includes_settings_that_change_replies():
    with ScriptedServer() as server:
        assert fetch_identity(server.url, parallel=2) == fetch_identity(server.url)
        variants = [{}, {"api_fields": {"detail": "low"}}, {"template": {"enable_thinking": False}}]
        assert len({json.dumps(fetch_identity(server.url, **settings)) for settings in variants}) == 3


@pytest.mark.parametrize(
    "models",
    [
        make_error_response(404),
        make_error_response(403),
        make_error_response(500),
        Response(b"<html>"),
        Response({"data": [3]}),
        [{"id": "other"}, {"id": "another"}],
    ],
)
def test_identity_tolerates_unusable_model_list(models):
    with ScriptedServer(models=models) as server:
        assert fetch_identity(server.url)["served"] == {}


def test_transient_model_list_error_does_not_change_identity():
    outcomes = iter([make_error_response(503), [{"id": "m", "root": "a"}]])
    with ScriptedServer(models=lambda _: next(outcomes)) as server:
        assert fetch_identity(server.url)["served"] == {"root": "a"}


@pytest.mark.parametrize(
    ("models", "message"), [(make_error_response(401, "no key"), "no key.*EYECHART_API_KEY"), (HANG, "no reply")]
)
def test_identity_reports_rejected_key_or_timeout(monkeypatch, models, message):
    monkeypatch.setattr(served_model, "LIST_TIMEOUT_SECONDS", 0.5)
    with ScriptedServer(models=models) as server, pytest.raises(ModelError, match=message):
        fetch_identity(server.url)


def test_identity_reports_unreachable_server():
    with ScriptedServer() as server:
        pass
    with pytest.raises(ModelError, match=f"{server.url}: the server cannot be reached"):
        fetch_identity(server.url)


@pytest.fixture
def account_writer(monkeypatch):
    """A function that writes a service account whose tokens come from the loopback server `issuer`."""
    pytest.importorskip("google.auth")
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )

    def write_account(issuer, **overrides):
        info = {"client_email": "a@p.example", "project_id": "p", "private_key": key.decode()}
        Path("account.json").write_text(json.dumps({**info, "token_uri": f"{issuer.origin}/token", **overrides}))
        monkeypatch.setenv("GEMINI_SERVICE_ACCOUNT_FILE", "account.json")

    return write_account


def create_token_issuer(lifetime_seconds):
    indices = itertools.count()
    return ScriptedServer(
        lambda _: Response({"access_token": f"token-{next(indices)}", "expires_in": lifetime_seconds})
    )


@pytest.mark.parametrize(
    ("location", "host"), [("", "aiplatform"), ("eu", "aiplatform.eu.rep"), ("europe-west4", "europe-west4-aiplatform")]
)
def test_vertex_url_depends_on_location(account_writer, monkeypatch, location, host):
    with create_token_issuer(3600) as issuer:
        account_writer(issuer)
        monkeypatch.setenv("GEMINI_LOCATION", location)
        endpoint = resolve_endpoint("gemini:g", None, read_variables())
    location = location or "global"
    assert endpoint.url == f"https://{host}.googleapis.com/v1/projects/p/locations/{location}/endpoints/openapi"
    assert (endpoint.model, issuer.other_calls) == ("google/g", [])


@pytest.mark.parametrize(("lifetime_seconds", "expected_indices"), [(3600, [0, 0, 0]), (60, [0, 1, 2])])
def test_token_is_refreshed_before_expiry(account_writer, lifetime_seconds, expected_indices):
    with (
        create_token_issuer(lifetime_seconds) as issuer,
        ScriptedServer(lambda call: call.headers["authorization"]) as server,
    ):
        account_writer(issuer)
        replies = send_requests(server, make_requests(3), "gemini:g", parallel=1)
    assert [reply.text for reply in replies] == [f"Bearer token-{index}" for index in expected_indices]


def test_vertex_404_names_the_region(account_writer, monkeypatch):
    monkeypatch.setenv("GEMINI_LOCATION", "us-east5")
    with create_token_issuer(3600) as issuer, ScriptedServer(lambda _: make_error_response(404)) as server:
        account_writer(issuer)
        with pytest.raises(ModelError, match=r"region us-east5\. GEMINI_LOCATION"):
            send_requests(server, make_requests(1), "gemini:g")


def test_dotenv_cannot_choose_the_project_of_an_account_from_the_environment(account_writer):
    with create_token_issuer(3600) as issuer:
        account_writer(issuer)
    Path(".env").write_text("GEMINI_PROJECT_ID=other")
    with pytest.raises(ModelError, match="GEMINI_PROJECT_ID"):
        resolve_endpoint("gemini:g", None, read_variables())


def test_rejected_token_is_refreshed_once(account_writer):
    def script(call):
        time.sleep(0.05)
        return make_error_response(401) if call.headers["authorization"].endswith("-0") else "A"

    with create_token_issuer(3600) as issuer, ScriptedServer(script) as server:
        account_writer(issuer)
        assert {reply.text for reply in send_requests(server, make_requests(8), "gemini:g")} == {"A"}
    assert len(issuer.other_calls) == 2


def test_invalid_service_account_error_names_file(account_writer):
    with ScriptedServer(lambda _: Response({"error": "invalid_grant"}, 400)) as server:
        account_writer(server)
        with pytest.raises(ModelError, match=r"account\.json failed to get a token.*invalid_grant"):
            send_requests(server, make_requests(3), "gemini:g")
        account_writer(server, private_key="half a key")
        with pytest.raises(InputError, match=r"account\.json: the file must be a service account key"):
            send_requests(server, make_requests(3), "gemini:g")
