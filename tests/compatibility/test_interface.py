"""The release's commands, flags, keywords, attributes, environment variables and exit statuses remain."""

import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

import eyechart
from compatibility import interface
from compatibility.observations import assert_superset
from compatibility.scenarios import run_benchmark
from compatibility.stubs import Author, Classifier, Encoder
from compatibility.workspace import read_snapshot

MISSING_PATH = "missing-input"
FUNCTION_KEYWORDS = read_snapshot("functions")
# A valid value for each keyword that the release takes as `**settings`.
KEYWORD_VALUES = {
    **dict.fromkeys(["circular", "blind", "hint", "context_mode", "collage", "fresh", "zero_shot"], True),
    **dict.fromkeys(["trust_remote_code", "thumbnails", "drop_blind", "dry_run", "overwrite", "skip_photos"], False),
    **dict.fromkeys(["limit", "seed", "max_tokens", "parallel", "batch_size", "shots", "views", "iterations"], 3),
    **dict.fromkeys(["pgd", "pgd_steps", "per_entity", "depth", "top_k", "siblings", "judge_together"], 3),
    **dict.fromkeys(["nodes_at_once", "max_children", "max_nodes", "patience"], 3),
    **dict.fromkeys(["margin", "temperature", "price_in", "price_out", "max_cost", "l2", "exploration"], 0.7),
    **dict.fromkeys(["review_share", "judge_temperature", "acceptance", "floor", "high", "medium"], 0.7),
    **dict.fromkeys(["max_similarity", "question_similarity", "answer_similarity", "prune_below", "test_share"], 0.7),
    **dict.fromkeys(["system", "revision", "adapter", "features", "questions"], "text"),
    **dict.fromkeys(["template", "api_fields", "processor"], {"key": 1}),  # noqa: RUF024
    **dict.fromkeys(["recipe", "taxonomy", "attributes", "hard", "translate"], "text"),
    "judge": Author(),
    "judge_settings": {"max_tokens": 9},
    "exclude": MISSING_PATH,
    "exclude_images": "flowers",
    "images": "flowers",
    "lang": "en",
    "column": {"question": "text"},
    "columns": "columns.toml",
    "corrupt": "background",
    "masks": "masks",
    "hint_text": "{answer}",
    "prompt": "{name}",
    "wording": "wording.toml",
    "device": "cpu",
    "workers": 1,
    "ray": "",
    "gpus_per_worker": 0,
    "levels": [
        {"name": "a", "description": "b", "words": 9, "chains": 1, "max_nodes": 9, "max_children": 9},
    ],
    "focus": "metaphor",
    "prompts": {},
    "budget": 8,
    "multipliers": [1, 1, 0.5],
}
KEYWORD_CHOICES = {
    "answer_as": ["letter", "index", "index1", "text"],
    "method": ["generate", "likelihood"],
    "dtype": ["float32", "bfloat16", "float16"],
    "protocol": ["standard", "paper"],
    "answers": ["mixed", "free", "choice"],
    "format": ["native", "heritage", "fgbmk"],
    "photos": ["copy", "link", "keep"],
}
REQUIRED_KEYWORDS = {
    "masks": {"corrupt": "background"},
    "price_in": {"price_out": 1},
    "price_out": {"price_in": 1},
    "max_cost": {"price_in": 1, "price_out": 1},
    "gpus_per_worker": {"workers": 1},
    "iterations": {"protocol": "paper"},
    "views": {"protocol": "paper"},
    "prompt": {"zero_shot": True},
    "pgd_steps": {"pgd": 1},
}
FUNCTIONS_WITH_SETTINGS = ("run", "report", "probe", "retrieve", "audit", "build", "synthesize")
ENVIRONMENT_VARIABLES = [
    *("EYECHART_CACHE", "EYECHART_API_KEY", "EYECHART_API_TIMEOUT", "DATA_DIR", "IMAGE_DIR", "RESULTS_DIR", "LMUData"),
    *("OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"),
    *("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_API_VERSION"),
    *("GEMINI_API_KEY", "GOOGLE_API_KEY", "GEMINI_SERVICE_ACCOUNT_FILE", "GEMINI_PROJECT_ID", "GEMINI_LOCATION"),
    *("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_USAGE_STATS_ENABLED"),
]


def is_accepted(function_name, **keywords):
    """Whether the call passes validation of its keywords and fails on the missing input, before any model is used."""
    path, arguments = {
        "run": (MISSING_PATH, {"model": Classifier()}),
        "probe": (MISSING_PATH, {"model": Encoder()}),
        "retrieve": (MISSING_PATH, {"model": Encoder()}),
        "audit": (MISSING_PATH, {}),
        "report": (MISSING_PATH, {}),
        "build": (MISSING_PATH, {"out": "out"}),
        "synthesize": ("flowers", {"model": Author(), "out": "out", "exclude": MISSING_PATH}),
    }[function_name]
    with pytest.raises((eyechart.InputError, TypeError)) as raised:
        getattr(eyechart, function_name)(path, **arguments | keywords)
    return MISSING_PATH in str(raised.value)


def run_command(*arguments):
    return subprocess.run([sys.executable, "-m", "eyechart", *arguments], capture_output=True, text=True, check=False)


def test_commands_keep_their_arguments_and_flags():
    snapshot = read_snapshot("commands")
    del snapshot["build"]["--images"]["repeatable"]  # it may be repeated, as its keyword could always be
    assert_superset(interface.describe_commands(), snapshot)


@pytest.mark.parametrize("function_name", FUNCTION_KEYWORDS)
def test_function_accepts_released_keywords(function_name, server):
    Path("columns.toml").write_text('question = "text"')
    choices = {name: [value] for name, value in KEYWORD_VALUES.items()} | KEYWORD_CHOICES | {"base_url": [server.url]}
    parameters = inspect.signature(getattr(eyechart, function_name)).parameters
    for keyword in FUNCTION_KEYWORDS[function_name]:
        if function_name in FUNCTIONS_WITH_SETTINGS and keyword in choices:
            for value in choices[keyword]:
                assert is_accepted(function_name, **{keyword: value}, **REQUIRED_KEYWORDS.get(keyword, {})), keyword
        else:
            assert keyword in parameters


@pytest.mark.parametrize("function_name", FUNCTIONS_WITH_SETTINGS)
def test_function_rejects_unknown_keyword(function_name):
    assert not is_accepted(function_name, unknown_keyword=1)


def test_package_keeps_its_exports():
    assert [name for name in read_snapshot("objects")["exports"] if not hasattr(eyechart, name)] == []
    assert issubclass(eyechart.InputError, eyechart.EyechartError)
    assert issubclass(eyechart.ModelError, eyechart.EyechartError)
    importlib.import_module("eyechart.scoring.extraction")  # named in docs/answers.md


def test_objects_keep_their_attributes_and_columns():
    snapshot, objects = read_snapshot("objects"), interface.create_public_objects()
    missing_attributes = [
        f"{expression}.{name}"
        for expression, names in snapshot["attributes"].items()
        for name in names
        if not hasattr(objects[expression], name)
    ]
    assert missing_attributes == []
    columns = interface.get_frame_columns(objects)
    for expression, names in snapshot["columns"].items():
        assert set(names) <= set(columns[expression]), expression
    assert Path(os.fspath(objects["report()"])).is_file()
    assert "<table" in objects["run()"]._repr_html_()
    assert "<table" in objects["compare()"]._repr_html_()


def test_exit_statuses():
    Path("user_models.py").write_text(
        "class Partial:\n"
        "    version = '1'\n"
        "    def generate(self, requests):\n"
        "        return [['Yes'][len(request.images) - 1] for request in requests]\n"  # fails on two images
    )
    arguments = ("run", "native.jsonl", "--model", "user_models:Partial")
    assert run_command(*arguments, "--dry-run").returncode == 0
    assert run_command(*arguments).returncode == 1
    assert run_command("score", MISSING_PATH).returncode == 2


def test_source_names_every_documented_environment_variable():
    source = "".join(path.read_text(encoding="utf-8") for path in Path(eyechart.__file__).parent.rglob("*.py"))
    assert [name for name in ENVIRONMENT_VARIABLES if name not in source] == []


def test_directory_variables(monkeypatch):
    Path("hvcu/Image").rename("moved-images")
    for name, value in {"DATA_DIR": "hvcu", "IMAGE_DIR": "moved-images", "RESULTS_DIR": "results"}.items():
        monkeypatch.setenv(name, str(Path(value).absolute()))
    result = eyechart.run("Affective-Reasoning.json", model=Classifier(), limit=1)
    assert result.folder.parent.name == "runs"
    eyechart.export(result, format="hvcu")
    assert list(Path("results/Affective-Reasoning/Indep").glob("*.json"))


@pytest.mark.parametrize("variable", ["OPENAI_BASE_URL", "OPENAI_API_BASE"])
def test_address_variables(variable, server, monkeypatch):
    monkeypatch.setenv(variable, server.url)  # with no key, the default address is never contacted
    assert run_benchmark("table", "openai:stub", "run", limit=1).summary.complete


def test_key_variable_in_dotenv(server):
    Path(".env").write_text("EYECHART_API_KEY=test-key\n")
    run_benchmark("table", "openai:stub", "run", limit=1, base_url=server.url)
    assert {headers["Authorization"] for headers in server.calls} == {"Bearer test-key"}
