"""The content of one card of the gallery."""

import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from eyechart.dataframes import GRADED_STATUSES
from eyechart.reports.html.text import format_label, format_model_text, split_reply
from eyechart.types import LETTERS, Answer

_MAX_TEXT_LENGTH, _MAX_VARIED_TEXT_LENGTH, _MAX_OPTION_LENGTH = 3_000, 1_000, 400
_MAX_IMAGES, _MAX_NEIGHBORS, _MAX_VARIED_REPLIES = 8, 5, 120

Card = dict[str, Any]


def describe_question(answers: Sequence[Answer]) -> Card:
    """Return the part of a card that the runs' `answers` to one question share."""
    # Prefer absolute image paths, which another tool's result file may lack.
    question = max(answers, key=lambda answer: all(map(os.path.isabs, answer.images)))
    digests = question.image_digests or (None,) * len(question.images)
    letters = LETTERS[: len(question.options)] if question.option_style == "images" else ""
    captions = [*[""] * (len(question.images) - len(letters)), *letters]
    images = zip(question.images[:_MAX_IMAGES], digests, captions, strict=False)
    return {
        "id": format_label(question.id),
        "figures": [{"image": (path, digest), "caption": caption} for path, digest, caption in images],
        "prompt": format_model_text(_get_full_prompt(question), question.images, _MAX_TEXT_LENGTH),
        "gold": _format_choice(question.gold, question),
    }


def describe_answer(answer: Answer, varied_answers: Sequence[Answer]) -> dict[str, Any]:
    """Return one run's part of a card. `varied_answers` are sorted by variant and rotation."""
    variations = []
    remaining_count = _MAX_VARIED_REPLIES
    for name, (status, group) in group_variations(answer, varied_answers).items():
        correct_count = sum(item.status == "correct" for item in group)
        outcome = f"{correct_count} of {len(group)} correct" if len(group) > 1 else _format_outcome(group[0])
        items = group[1:] or group  # the first rotation is the reply of another entry
        replies = [_describe_varied_reply(item, answer) for item in items[:remaining_count]]
        remaining_count -= len(replies)
        variation = {"name": format_label(name), "status": status, "outcome": outcome, "replies": replies}
        variations.append(variation | {"omitted": len(items) - len(replies)})
    golds = {answer.gold, *answer.accepted}
    neighbors = [
        {
            "image": (str(neighbor["image"]), None),
            "similarity": f"{neighbor['similarity']:.2f}",
            "label": format_label(str(neighbor["label"])),
            "status": "wrong" if golds.isdisjoint(str(neighbor["label"]).split("; ")) else "correct",
        }
        for neighbor in answer.extra.get("neighbours", [])[:_MAX_NEIGHBORS]
    ]
    return _describe_reply(answer, _MAX_TEXT_LENGTH) | {"variations": variations, "neighbors": neighbors}


def group_variations(answer: Answer, varied_answers: Sequence[Answer]) -> dict[str, tuple[str, list[Answer]]]:
    """Return, by the variation's name in the summary, its status and the answers that determine it."""
    variations: dict[str, tuple[str, list[Answer]]] = {}
    for variant, items in groupby([answer, *varied_answers], attrgetter("variant")):
        rotations = list(items)
        if variant:
            variations[variant] = (rotations[0].status, rotations[:1])
        if len(rotations) > 1:
            statuses = {rotation.status for rotation in rotations}
            status = "correct" if statuses == {"correct"} else "wrong"
            if not statuses.issubset(GRADED_STATUSES):
                status = "error" if "error" in statuses else "ungraded"
            variations[f"{variant}+circular" if variant else "circular"] = (status, rotations)
    return variations


def list_figures(card: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [*card["figures"], *(neighbor for answer in card["answers"] for neighbor in answer["neighbors"])]


def _describe_reply(answer: Answer, max_length: int) -> dict[str, Any]:
    notes = ["Truncated by the token limit."] if answer.finish_reason == "length" else []
    if answer.score is not None and 0 < answer.score < 1:
        notes.append(f"Partial credit: {answer.score:.3g} of 1.")
    if answer.explanation:
        notes.append(format_model_text(answer.explanation, answer.images, max_length))
    if answer.reply is not None and answer.error:
        notes.append(format_label(answer.error))
    if isinstance(answer.extra.get("value"), int | float):
        notes.append(f"Average precision {answer.extra['value']:.1%}.")
    elif answer.probabilities:
        notes.append(f"Confidence {max(answer.probabilities):.0%}.")
    if answer.reply is None:
        segments = [("", format_label(answer.error or "no reply"))]
    else:
        segments = split_reply(answer.reply, answer.span, answer.images, max_length)
    prediction = _format_choice(answer.prediction, answer)
    is_verbatim = (prediction or "").casefold() == (answer.reply or "").strip().removesuffix(".").casefold()
    fields = {
        "status": answer.status,
        "outcome": _format_outcome(answer),
        "reply": segments,
        "prediction": None if is_verbatim else prediction,
        "rule": answer.rule and format_label(answer.rule),
        "reasoning": answer.reasoning and format_model_text(answer.reasoning, answer.images, max_length),
        "note": " ".join(notes),
    }
    return {name: value for name, value in fields.items() if value}


def _describe_varied_reply(answer: Answer, original: Answer) -> dict[str, Any]:
    fields = _describe_reply(answer, _MAX_VARIED_TEXT_LENGTH) | {"id": format_label(answer.id)}
    if answer.rotation:
        fields["title"] = f"Rotation {answer.rotation}"
        if answer.option_style != "named":
            fields["gold"] = _format_choice(answer.gold, answer)
    elif answer.prompt != original.prompt:
        fields["prompt"] = format_model_text(answer.prompt, answer.images, _MAX_VARIED_TEXT_LENGTH)
    return fields


def _format_outcome(answer: Answer) -> str:
    return "partly correct" if answer.status == "wrong" and answer.score else answer.status


def _get_full_prompt(answer: Answer) -> str:
    """Some result files store the options separately from the prompt."""
    if all(option in answer.prompt for option in answer.options):
        return answer.prompt
    return "\n".join([answer.prompt, *map("{}. {}".format, LETTERS, answer.options, strict=False)])


def _format_choice(choice: str | None, answer: Answer) -> str | None:
    """Return a gold answer or a prediction, with the text of each option that it names by letter."""
    if not choice:
        return choice
    options = dict(zip(LETTERS, answer.options, strict=False))
    letters = {"choice": [choice], "multiselect": list(choice)}.get(answer.kind, [])
    if letters and all(map(options.get, letters)):
        is_named = answer.option_style == "named"
        choice = "\n".join(options[letter] if is_named else f"{letter}. {options[letter]}" for letter in letters)
    return format_model_text(choice, answer.images, _MAX_OPTION_LENGTH)
