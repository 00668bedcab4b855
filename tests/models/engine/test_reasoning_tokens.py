"""Reasoning between markers that are special tokens."""

import shutil
from pathlib import Path

import pytest
import transformers
from engine_helpers import create_engine, generate_replies, make_request

from eyechart.config.model import ModelSettings
from eyechart.errors import ModelError
from eyechart.models.local.backend import TransformersBackend
from eyechart.models.local.engine.sequences import GeneratedSequence
from eyechart.models.local.input_processor import InputProcessor
from eyechart.storage.reply_store import ReplyStore

# The tiny model has no spare embeddings, so the markers replace tokens that these prompts lack.
MARKER_NAMES = {"<|audio>": "<|channel>", "<audio|>": "<channel|>", "<|video|>": "[THINK]", "<|audio|>": "[/THINK]"}


@pytest.fixture(scope="module")
def reasoning_directory(tiny_checkpoint_factory, tmp_path_factory):
    directory = Path(shutil.copytree(tiny_checkpoint_factory("gemma4"), tmp_path_factory.mktemp("reasoning") / "model"))
    for path in directory.glob("tokenizer*.json"):
        text = path.read_text()
        for name, marker in MARKER_NAMES.items():
            text = text.replace(name, marker)
        path.write_text(text)
    return directory


@pytest.fixture
def components(reasoning_directory, model_loader):
    processor = InputProcessor(transformers.AutoProcessor.from_pretrained(reasoning_directory), ModelSettings())
    return model_loader("gemma4")._replace(processor=processor)


def force_outputs(monkeypatch, tokenizer, outputs):
    """Return requests whose sequences get the tokens of `outputs` in place of the sampled ones."""
    token_ids = [tokenizer.encode(output, add_special_tokens=False) for output in outputs]
    append_result = GeneratedSequence.append_result

    def append_forced_token(sequence, _, log_probabilities):
        append_result(sequence, token_ids[sequence.params.sample][len(sequence.output_token_ids)], log_probabilities)

    monkeypatch.setattr(GeneratedSequence, "append_result", append_forced_token)
    return [make_request("?", sample=index, max_tokens=len(ids)) for index, ids in enumerate(token_ids)]


@pytest.mark.parametrize("mode", ["packed", "batched", "plain"])
def test_reasoning_is_separated_from_the_answer(mode, components, monkeypatch):
    expected = {
        "<|channel>thought\nA?<channel|>B": ("B", "A?"),
        "<|channel>thought\n<channel|>B": ("B", None),
        "[THINK]A?[/THINK]B": ("B", "A?"),
        "[THINK]A": ("", "A"),
        "A?[/THINK]B": ("B", "A?"),
        "B": ("B", None),
    }
    requests = force_outputs(monkeypatch, components.processor.tokenizer, expected)
    replies = generate_replies(create_engine(components, mode), requests)
    assert [(reply.text, reply.reasoning) for reply in replies] == list(expected.values())


def test_prompt_may_open_or_close_the_reasoning(components, monkeypatch):
    requests = force_outputs(monkeypatch, components.processor.tokenizer, ["A"])
    components.processor._template += "<|channel>thought\n"
    (reply,) = generate_replies(create_engine(components, "plain"), requests)
    assert (reply.text, reply.reasoning) == ("", "A")
    with pytest.raises(ModelError, match="reasons before it answers"):
        generate_replies(create_engine(components, "plain"), [make_request("?", choices=("A", "B"))])
    components.processor._template += "<channel|>"
    assert generate_replies(create_engine(components, "plain"), requests)[0].text == "A"


def test_only_a_model_with_special_markers_has_a_new_identity(reasoning_directory, tiny_checkpoint_factory):
    with ReplyStore() as store:
        directories = (reasoning_directory, tiny_checkpoint_factory("gemma4"), tiny_checkpoint_factory("qwen3_5"))
        identities = [TransformersBackend(str(path), ModelSettings(), store).get_identity() for path in directories]
    assert [identity.get("reasoning_markers") for identity in identities] == [["<channel|>", "[/THINK]"], None, None]
