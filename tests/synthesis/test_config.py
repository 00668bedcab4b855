"""Config files of `synthesize`: TOML, and VCU-Bridge's JSON."""

import json
from pathlib import Path

import pytest
from fake_synthesis_model import FakeSynthesisModel
from helpers import DEMO_IMAGES
from scripted_server import ScriptedServer

import eyechart
from eyechart import InputError
from eyechart.synthesis.config_files import read_config

VCU_BRIDGE_CONFIG = Path(__file__).with_name("vcu_bridge_config.json")


def write_config(content, name="config.json"):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8-sig")
    return Path(name)


def test_vcu_bridge_config_requires_no_other_argument(caplog):
    config = json.loads(VCU_BRIDGE_CONFIG.read_text())
    api_key = "sk-0123456789abcdefghij"
    write_config([str(path) for path in DEMO_IMAGES[:2]], "list.json")
    with ScriptedServer(FakeSynthesisModel().serve) as server:
        config["client"] |= {"provider": "openai", "openai": {"model": "m", "api_key": api_key, "base_url": server.url}}
        result = eyechart.synthesize(config=write_config(config))
    assert result.folder == Path("out/chains")
    assert result.summary.complete
    assert result.summary.chains == {"train": 10, "test": 10}
    recipe = result.summary.recipe
    assert (recipe.seed, recipe.budget, recipe.max_nodes, recipe.multipliers) == (42, 30, 45, (1.3, 1, 0.7))
    assert [(level.max_nodes, level.max_children) for level in recipe.levels] == [(8, 2), (12, 1), (15, None)]
    assert {call.body["temperature"] for call in server.calls} == {0.9, 0.1}
    ignored_keys = set(caplog.text.partition("no effect here: ")[2].splitlines()[0].rstrip(".").split(", "))
    assert ignored_keys == {
        *("io.tree_output", "client.max_retries", "client.fallback_quality_score", "client.gemini.model"),
        *("client.gemini.location (set GEMINI_LOCATION)", "client.openai.api_key (set OPENAI_API_KEY)"),
        *(f"parallel.{key}" for key in ("images", "nodes", "batchs", "enable_caching")),
        *(f"tree.levels.{level}.target_nodes" for level in "123"),
        *("mcts.prune_interval", "tree.diversity.recent_check_count", "tree.diversity.full_scan"),
        *("tree.dynamic.enabled", "tree.pruning.min_visits", "logging.log_level"),
    }
    assert api_key not in caplog.text + "".join(path.read_text() for path in Path("out").rglob("*.*"))


def test_flags_override_config_and_overridden_keys_are_logged(caplog):
    keywords = read_config(VCU_BRIDGE_CONFIG, {"top_k": 2, "model": "local/model"})
    assert (keywords["top_k"], keywords["model"], keywords["seed"]) == (2, "local/model", 42)
    assert "run.top_k_paths" in caplog.text
    assert "client.provider" in caplog.text
    assert read_config(VCU_BRIDGE_CONFIG, {})["model"] == "gemini:gemini-2.5-pro"


def test_toml_config_accepts_search_settings():
    text = 'top_k = 2\nbudget = 8\n[[levels]]\nname = "sign"\ndescription = "Read a sign."\n'
    path = write_config(text + '[[levels]]\nname = "rule"\ndescription = "State its rule."\n', "custom.toml")
    summary = eyechart.synthesize(DEMO_IMAGES[0], model=FakeSynthesisModel(), out="out", config=path, budget=12).summary
    assert (summary.recipe.depth, summary.recipe.budget, summary.chains["train"]) == (2, 12, 2)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.json", '{"run": {"top_k_paths": 0}}', "`run.top_k_paths`"),
        ("c.json", '{"mcts": {"max_depth": "3"}}', "`mcts.max_depth` cannot be a str"),
        ("c.json", '{"mcts": {"max_depth": 0}}', "mcts.max_depth"),
        ("c.json", '{"mcts": {"max_iterations": -1}}', "mcts.max_iterations"),
        ("c.json", '{"tree": {"levels": {"2": {"max_nodes": 0}}}}', "tree.levels.2.max_nodes"),
        ("c.json", '{"tree": {"quality": {"acceptance_threshold": 65}}}', "acceptance_threshold"),
        ("c.json", '{"run": {},}', "malformed"),
        ("c.json", '{"run": {"qa_mode": "free"}}', "qa or multiple_choice, not 'free'"),
        ("c.json", "[]", "object"),
        ("c.toml", "topk = 3", "`topk` is not one of"),
        ("c.toml", "top_k = ", "not valid TOML"),
    ],
)
def test_invalid_config_error_names_file_and_key(name, text, message):
    with pytest.raises(InputError, match=f"^{name}: .*{message}"):
        read_config(write_config(text, name), {})
