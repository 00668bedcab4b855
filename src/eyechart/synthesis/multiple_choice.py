"""Selects the final chains, and turns their steps into checked multiple-choice questions."""

import random
from collections.abc import Sequence
from itertools import batched

from msgspec import Struct

from eyechart.scoring.extraction import extract_choice
from eyechart.synthesis.config import SearchConfig
from eyechart.synthesis.prompts import PROMPTS
from eyechart.synthesis.pruning import compute_similarity
from eyechart.synthesis.structured_requests import Rounds, SearchContext, clean_text, find_text_error, parse_entries
from eyechart.synthesis.tree import MultipleChoiceItem, Node, select_chains
from eyechart.text import fill_template
from eyechart.types import LETTERS, Message, Request

_LETTERS = LETTERS[:4]
_MAX_DISTRACTOR_ATTEMPTS = 2
_BLIND_ATTEMPTS = 3  # the options rotate between attempts, so guessing passes all with probability 1/64

_Items = Sequence[tuple[Node, MultipleChoiceItem]]


class Distractors(Struct):
    wrong_1: str
    wrong_2: str
    wrong_3: str


class OptionValidity(Struct):
    A: bool
    B: bool
    C: bool
    D: bool


def finalize_chains(context: SearchContext, *, with_options: bool) -> Rounds[None]:
    """Set `chain_end_ids`. Only the best chains get options; the next best replaces one that fails a check."""
    tree, config = context.tree, context.config
    while True:
        chains = select_chains(tree, config, lambda node: not (with_options and get_drop_reason(node, config)))
        steps = {node.id: node for chain in chains for node in chain} if with_options else {}
        items = [(node, node.item or MultipleChoiceItem()) for _, node in sorted(steps.items())]
        if pending := [(node, item) for node, item in items if not item.options]:
            yield from _generate_options(context, list(batched(pending, config.siblings, strict=False)))
        elif pending := [(node, item) for node, item in items if not item.is_checked]:
            yield from _check_options(context, list(batched(pending, config.siblings, strict=False)))
        elif pending := [(node, item) for node, item in items if config.drop_blind and all(item.blind_results)]:
            yield from _check_without_image(context, pending)
        else:
            tree.chain_end_ids = [chain[-1].id for chain in chains]
            return


def get_drop_reason(node: Node, config: SearchConfig) -> str | None:
    """Return why the step cannot be a multiple-choice question, or None."""
    if node.item and len(node.item.errors) >= _MAX_DISTRACTOR_ATTEMPTS:
        return f"no valid options were generated: {node.item.errors[-1]}"
    if node.item and config.drop_blind and sum(node.item.blind_results) >= _BLIND_ATTEMPTS:
        return "the question is answerable without the image"
    return None


def _format_question(node: Node, options: Sequence[str]) -> str:
    return node.question + "".join(f"\n{letter}. {option}" for letter, option in zip(_LETTERS, options, strict=True))


def _generate_options(context: SearchContext, batches: Sequence[_Items]) -> Rounds[None]:
    tree, config = context.tree, context.config
    requests = []
    for sample, batch in enumerate(batches, tree.item_call_count):
        questions = "\n\n".join(
            f"Question {number}. {node.question}\nRight answer: {node.answer}"
            + "".join(f"\nAn earlier try failed: {error}" for error in item.errors)
            for number, (node, item) in enumerate(batch, 1)
        )
        max_length = max(config.get_answer_limit(node.level) for node, _ in batch)
        fields = dict.fromkeys(Distractors.__struct_fields__, context.make_string_schema("generator", max_length))
        requests.append(context.make_request("generator", "distract", fields, len(batch), sample, questions=questions))
    replies = yield from context.send_requests("generator", requests)
    tree.item_call_count += len(requests)
    parsed = [parse_entries(reply, Distractors, len(batch)) for reply, batch in zip(replies, batches, strict=True)]
    for batch, entries in zip(batches, parsed, strict=True):
        for (node, item), entry in zip(batch, entries, strict=False):
            node.item = item
            distractors = [entry.wrong_1, entry.wrong_2, entry.wrong_3]
            if error := _find_distractor_error(distractors, node.answer, config.get_answer_limit(node.level)):
                item.errors.append(error)
                continue
            gold_index = random.Random(f"{config.seed} {tree.digest} {node.id}").randrange(len(_LETTERS))
            options = list(map(clean_text, distractors))
            item.options = (*options[:gold_index], node.answer, *options[gold_index:])
            item.gold = _LETTERS[gold_index]
    context.finish_round("generator", replies, parsed)


def _find_distractor_error(distractors: list[str], answer: str, length_limit: int) -> str | None:
    for index, text in enumerate(distractors):
        if error := find_text_error(text, length_limit):
            return f"a wrong answer {error}"
        if any(compute_similarity(text, option) == 1 for option in (answer, *distractors[:index])):
            return f"“{clean_text(text)}” repeats another option"
    return None


def _check_options(context: SearchContext, batches: Sequence[_Items]) -> Rounds[None]:
    """The judge must accept only the gold option, which the prompt does not identify."""
    requests = []
    fields = {letter: {"type": "boolean"} for letter in _LETTERS}
    for sample, batch in enumerate(batches, context.tree.item_call_count):
        questions = "\n\n".join(
            f"Question {number}. {_format_question(node, item.options)}" for number, (node, item) in enumerate(batch, 1)
        )
        requests.append(context.make_request("judge", "check", fields, len(batch), sample, questions=questions))
    replies = yield from context.send_requests("judge", requests)
    context.tree.item_call_count += len(requests)
    parsed = [parse_entries(reply, OptionValidity, len(batch)) for reply, batch in zip(replies, batches, strict=True)]
    for batch, entries in zip(batches, parsed, strict=True):
        for (_, item), validity in zip(batch, entries, strict=False):
            accepted = [letter for letter in _LETTERS if getattr(validity, letter)]
            item.is_checked = accepted == [item.gold]
            if not item.is_checked:
                distractors = [item.options[_LETTERS.index(letter)] for letter in accepted if letter != item.gold]
                outcome = f"accepts “{distractors[0]}”" if distractors else "does not accept the right answer"
                item.errors.append(f"the judge {outcome}")
                item.options, item.gold = (), ""
    context.finish_round("judge", replies, parsed)


def _check_without_image(context: SearchContext, items: _Items) -> Rounds[None]:
    """Send one question per call, since the questions of a chain reveal each other's answers."""
    tree, config = context.tree, context.config
    properties = {"answer": {"type": "string", "enum": list(_LETTERS)}}
    # With a seed per image, identical questions of two images share no call or token counts.
    seed = int(tree.digest[:15], 16)
    requests = []
    for sample, (node, item) in enumerate(items, tree.item_call_count):
        question = _format_question(node, _rotate_options(item))
        text = fill_template(config.prompts.get("blind", PROMPTS["blind"]), questions=question)
        text += '\n\nReply with a JSON object only, whose key "answer" holds the letter.'
        sampling = context.make_sampling("judge", properties, seed, sample)
        requests.append(Request((Message("user", (text,)),), sampling))
    replies = yield from context.send_requests("judge", requests)
    tree.item_call_count += len(requests)
    letters = []
    for (node, item), reply in zip(items, replies, strict=True):
        options = _rotate_options(item)
        if letter := extract_choice(reply.text, options, is_truncated=reply.finish_reason == "length"):
            letters.append(letter)
            item.blind_results.append(options[_LETTERS.index(letter)] == node.answer)
    context.finish_round("judge", replies, letters)


def _rotate_options(item: MultipleChoiceItem) -> tuple[str, ...]:
    offset = len(item.blind_results)
    return item.options[offset:] + item.options[:offset]
