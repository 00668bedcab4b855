"""Local models through `eyechart.run`: identity, settings, adapters, and a real checkpoint."""

import json
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from helpers import DEMO_IMAGES, write_color_benchmark, write_rows

import eyechart
from eyechart.api.run import DEMO_MODEL as MODEL
from eyechart.models.local import loading


@pytest.fixture
def runner(tmp_path):
    """A function that runs a model on a benchmark of four questions."""
    benchmark_path = write_color_benchmark(tmp_path, 2, 2)
    return partial(eyechart.run, benchmark_path, max_tokens=6, dtype="float32")


@pytest.fixture
def model_directory(tiny_checkpoint_factory):
    """A modifiable copy of the tiny LLaVA checkpoint."""
    return Path(shutil.copytree(tiny_checkpoint_factory("llava"), "model"))


def load_weights(directory):
    return safetensors.torch.load_file(directory / "model.safetensors")


def save_weights(directory, weights):
    # The copies share no memory with each other or with the memory-mapped file that is overwritten.
    copies = {name: weight.clone() for name, weight in weights.items()}
    safetensors.torch.save_file(copies, directory / "model.safetensors")


def get_replies(result):
    return result.answers["reply"].to_list()


def test_stored_replies_skip_loading_until_the_weights_change(runner, model_directory, monkeypatch):
    first_result = runner(model=model_directory)
    with monkeypatch.context() as patch:
        patch.setattr(loading, "load_model", None)
        result = runner(model=model_directory)
    assert result.answers.equals(first_result.answers)
    assert result.summary.new_replies == 0
    save_weights(model_directory, {name: weight.flip(0) for name, weight in load_weights(model_directory).items()})
    assert get_replies(runner(model=model_directory)) != get_replies(first_result)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("smolvlm", {"processor": {"do_image_splitting": False}}),
        ("qwen2_5_vl", {"processor": {"min_pixels": 3 * 56 * 56, "max_pixels": 4 * 56 * 56}}),
        ("qwen3_vl", {"template": {"enable_thinking": False}}),
        ("llava", {"system": "Be brief."}),
    ],
)
def test_setting_changes_the_prompt_and_the_request_key(runner, tiny_checkpoint_factory, family, settings):
    modified_result = runner(model=tiny_checkpoint_factory(family), **settings)
    default_result = runner(model=tiny_checkpoint_factory(family))
    assert modified_result.summary.input_tokens != default_result.summary.input_tokens


def test_reply_truncated_inside_template_opened_reasoning_is_unreadable(runner, tiny_checkpoint_factory):
    result = runner(model=tiny_checkpoint_factory("qwen3_vl"))
    assert result.summary.unreadable == 4
    assert set(get_replies(result)) == {""}
    assert all(result.answers["reasoning"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"processor": {"do_image_spliting": False}}, "accepts .*do_image_splitting"),
        ({"template": {"enable_thinkng": False}}, "no such argument"),
        ({"device": "gpu"}, "--device must be cpu"),
        ({"base_url": "http://127.0.0.1:1"}, "openai:MODEL"),
    ],
)
def test_ineffective_setting_is_rejected(runner, tiny_checkpoint_factory, settings, message):
    with pytest.raises(eyechart.EyechartError, match=message):
        runner(model=tiny_checkpoint_factory("smolvlm"), out="run", **settings)
    assert not Path("run").exists()


def test_checkpoint_with_missing_weights_is_rejected(runner, model_directory):
    weights = load_weights(model_directory)
    save_weights(model_directory, {name: weight for name, weight in weights.items() if "projector" not in name})
    with pytest.raises(eyechart.ModelError, match="lacks weights"):
        runner(model=model_directory)


def test_remote_code_runs_only_with_trust_remote_code(
    runner, tiny_checkpoint_factory, model_directory, monkeypatch, tmp_path
):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (model_directory / "custom.py").write_text(
        "from transformers import LlavaConfig, LlavaForConditionalGeneration\n"
        "open('import_marker', 'w').close()\n"
        "class Config(LlavaConfig):\n    model_type = 'custom'\n"
        "class Model(LlavaForConditionalGeneration):\n    config_class = Config\n"
    )
    config_path = model_directory / "config.json"
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config = json.loads(config_path.read_text()) | {"model_type": "custom", "auto_map": auto_map}
    config_path.write_text(json.dumps(config))
    save_weights(
        model_directory,
        transformers.AutoModelForMultimodalLM.from_pretrained(tiny_checkpoint_factory("llava")).state_dict(),
    )
    with pytest.raises(eyechart.ModelError, match="--trust-remote-code"):
        runner(model=model_directory)
    assert not Path("import_marker").exists()
    actual = get_replies(runner(model=model_directory, trust_remote_code=True))
    assert actual == get_replies(runner(model=tiny_checkpoint_factory("llava")))


def test_adapter_replies_equal_those_of_the_merged_model(runner, tiny_checkpoint_factory):
    torch.manual_seed(0)
    base_directory = tiny_checkpoint_factory("qwen2_5_vl")
    base_model = transformers.AutoModelForMultimodalLM.from_pretrained(base_directory)
    lora_config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "qkv"], init_lora_weights=False)
    peft_model = peft.get_peft_model(base_model, lora_config)
    peft_model.save_pretrained("adapter")
    shutil.copytree(base_directory, "merged")
    peft_model.merge_and_unload().save_pretrained("merged")
    adapter_replies = get_replies(runner(model=base_directory, adapter="adapter"))
    assert adapter_replies == get_replies(runner(model="merged"))
    assert adapter_replies == get_replies(runner(model="adapter", fresh=True))
    assert adapter_replies != get_replies(runner(model=base_directory))
    with pytest.raises(eyechart.ModelError, match="does not match"):
        runner(model=tiny_checkpoint_factory("llava"), adapter="adapter")


def test_single_image_model_requires_a_collage_for_two_images(tiny_checkpoint_factory, tmp_path):
    row = {"images": [str(image_path) for image_path in DEMO_IMAGES[:2]], "question": "Alike?", "answer": "no"}
    path = write_rows(tmp_path / "pair.jsonl", [row])
    assert (
        "--collage" in eyechart.run(path, model=tiny_checkpoint_factory("blip2"), max_tokens=3).answers["error"].item()
    )
    assert eyechart.run(path, model=tiny_checkpoint_factory("blip2"), max_tokens=3, collage=True).summary.complete


def test_demo_runs_packed_on_real_weights():
    result = eyechart.demo()
    assert result.summary.model == MODEL
    assert result.summary.complete
    assert result.summary.unreadable == 0
    assert result.summary.accuracy > 70
    assert result.execution.modes == {"packed": 26}
    assert len(json.loads((result.folder / "run.json").read_text())["revision"]) == 40
