"""Writes the selected chains as training data and as a benchmark in the chain layout."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import Any

import msgspec

from eyechart.benchmarks.table.prompts import PromptFormatter
from eyechart.files import compute_digest, write_atomically, write_json
from eyechart.storage.cleanup import remove_temporary_files
from eyechart.synthesis.config import SearchConfig
from eyechart.synthesis.input_images import InputImage
from eyechart.synthesis.multiple_choice import get_drop_reason
from eyechart.synthesis.output_directory import SynthesisDirectory, SynthesisManifest
from eyechart.synthesis.tree import Chain, Node, Tree
from eyechart.synthesis.upright_images import UPRIGHT_DIRECTORY_NAME, prepare_training_image
from eyechart.types import fill_options

_Row = dict[str, Any]
_SPLITS = ("train", "test")
_FILE_STEMS = ("sharegpt_train", "sharegpt_test", "messages_train", "messages_test", "benchmark")
_FORMATTER = PromptFormatter({})
_LLAMA_FACTORY_ENTRY = {
    "formatting": "sharegpt",
    "columns": {"messages": "conversations", "images": "images"},
    "tags": {"role_tag": "from", "content_tag": "value", "user_tag": "human", "assistant_tag": "gpt"},
}


def get_output_chains(tree: Tree, image: InputImage, config: SearchConfig) -> list[Chain]:
    """Return the selected chains that satisfy `config`. A tree interrupted after resuming has its previous ones."""

    def is_ready(node: Node) -> bool:
        if not config.requires_options(image.split):
            return True
        if not node.item or not node.item.is_checked or get_drop_reason(node, config):
            return False
        return not (config.drop_blind and all(node.item.blind_results))

    chains = [tree.get_chain(tree.nodes[node_id]) for node_id in tree.chain_end_ids]
    chains = [chain for chain in chains if all(node.status == "accepted" and is_ready(node) for node in chain)]
    return chains[: config.top_k]


def write_outputs(directory: SynthesisDirectory, images: Sequence[InputImage], manifest: SynthesisManifest) -> None:
    """Rewrite every data file, and set the counts of `manifest`."""
    manifest.images = dict.fromkeys(_SPLITS, 0)
    manifest.chains = dict.fromkeys(_SPLITS, 0)
    status_counts: Counter[str] = Counter()
    upright_directory = directory.path / UPRIGHT_DIRECTORY_NAME
    remove_temporary_files(upright_directory)
    with ExitStack() as stack:
        paths = {name: stack.enter_context(write_atomically(directory.path / f"{name}.jsonl")) for name in _FILE_STEMS}
        files = {name: stack.enter_context(path.open("wb")) for name, path in paths.items()}
        for image in images:
            tree = directory.read_tree(image)
            chains = get_output_chains(tree, image, manifest.recipe)
            training_path = prepare_training_image(image, upright_directory) if chains else image.path
            for number, chain in enumerate(chains, start=1):
                for name, row in _iter_rows(image, training_path, number, chain, manifest.recipe):
                    files[name].write(msgspec.json.encode(row) + b"\n")
            status_counts.update(node.status for node in tree.nodes[1:])
            manifest.images[image.split] += 1 if chains else 0
            manifest.chains[image.split] += len(chains)
            manifest.calls += tree.call_count
            manifest.item_calls += tree.item_call_count
            manifest.input_tokens += tree.input_tokens
            manifest.output_tokens += tree.output_tokens
    manifest.steps = dict(sorted(status_counts.items()))
    info = {f"eyechart_{split}": {"file_name": f"sharegpt_{split}.jsonl", **_LLAMA_FACTORY_ENTRY} for split in _SPLITS}
    write_json(directory.path / "dataset_info.json", info)


def _iter_rows(
    image: InputImage, training_path: str, number: int, chain: Chain, config: SearchConfig
) -> Iterator[tuple[str, _Row]]:
    """Yield (file stem, row) pairs. The training rows name `training_path`, and the benchmark the original file."""
    digest = compute_digest([image.digest, [(node.question, node.answer) for node in chain]])
    row_id = f"mcts_conv_{number:06d}_{digest[:8]}"
    turns = [_format_turn(node, config) for node in chain]
    yield f"sharegpt_{image.split}", _make_sharegpt_row(row_id, training_path, chain, turns, config)
    yield f"messages_{image.split}", _make_messages_row(row_id, training_path, turns)
    if image.split == "test":
        for node in chain:  # not `row_id`: eight hex digits would collide among a million chains
            yield "benchmark", _make_benchmark_row(f"{image.digest[:16]}-{number}", image, node, config)


def _format_turn(node: Node, config: SearchConfig) -> tuple[str, str]:
    """Return the prompt and the answer. A multiple-choice prompt is the one that `eyechart run` sends."""
    if config.answers == "choice" and node.item:
        template = _FORMATTER.format_prompt(node.question, "", "choice", len(node.item.options))
        return fill_options(template, node.item.options), node.item.gold
    return node.question, node.answer


def _make_sharegpt_row(
    row_id: str, image_path: str, chain: Chain, turns: list[tuple[str, str]], config: SearchConfig
) -> _Row:
    conversations = []
    for index, (question, answer) in enumerate(turns):
        conversations.append({"from": "human", "value": question if index else f"<image>\n{question}"})
        conversations.append({"from": "gpt", "value": answer})
    return {
        "id": row_id,
        "conversations": conversations,
        "source": "mcts_hierarchical_generator",
        "images": [image_path],
        "metadata": {
            "path_length": len(chain),
            "original_path_length": len(chain),
            "levels": [node.level for node in chain],
            "total_visits": sum(node.visit_count for node in chain),
            "avg_reward": round(fmean(node.mean_reward for node in chain), 6),
            "conversion_mode": "multiple_choice" if config.answers == "choice" else "qa",
        },
    }


def _make_messages_row(row_id: str, image_path: str, turns: list[tuple[str, str]]) -> _Row:
    messages: list[_Row] = [
        {"role": role, "content": [{"type": "text", "text": text}]}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    messages[0]["content"].insert(0, {"type": "image"})
    return {"id": row_id, "images": [image_path], "messages": messages}


def _make_benchmark_row(chain_id: str, image: InputImage, node: Node, config: SearchConfig) -> _Row:
    row = {"id": f"{chain_id}-{node.level}", "chain": chain_id, "step": node.level, "images": [image.path]}
    row |= {"question": node.question, "answer": node.answer}
    if config.answers != "free" and node.item:
        row |= {"options": node.item.options, "answer": node.item.gold}
    focus = {"focus": config.focus} if config.focus else {}
    return row | {"tags": {"level": str(node.level), "kind": config.levels[node.level - 1].name, **focus}}
