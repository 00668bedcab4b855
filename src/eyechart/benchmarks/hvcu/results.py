"""HVCU-Bench's result files: `<Task>/<Indep|Context>/<model>.json`."""

import logging
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import polars as pl
from msgspec import Struct, ValidationError, convert

from eyechart.benchmarks.hvcu.questions import TASKS, assign_letters, normalize_key
from eyechart.benchmarks.result_files import (
    METADATA_KEY,
    apply_export_metadata,
    get_export_metadata,
    partition_by_tags,
    resolve_output_paths,
    sanitize_file_name,
    shorten_model_name,
)
from eyechart.dataframes import iter_answers
from eyechart.errors import InputError, RowError
from eyechart.files import read_json, write_json
from eyechart.types import LETTERS, Answer

logger = logging.getLogger(__name__)

_EVALUATION_TYPES = {"Indep": "independent_level", "Context": "sequential_with_context"}
_PUBLISHED_LEVELS = (1, 2, 3)


class _Turn(Struct, rename={"metadata": METADATA_KEY}):
    level: int | str
    options: dict[str, str | int | float]
    correct_answer_key: str | int
    model_response_key: str | None
    question: str = ""
    metadata: dict[str, Any] | None = None


class _Prediction(Struct):
    id: int | str
    conversation_turns: list[_Turn]
    image_path: str | None = None


class _ResultFile(Struct):
    predictions: list[Any]


def can_read_answers(path: Path, head: str) -> bool:
    return path.suffix.lower() == ".json" and bool(re.search(r'"(conversation_turns|total_items_processed)"\s*:', head))


def read_answers(path: Path) -> Iterator[Answer]:
    """Yield an answer for each turn. A null prediction yields an error answer for each level."""
    predictions = list(_read_predictions(path))
    non_null = [prediction for prediction in predictions if prediction]
    task = _detect_task(path, non_null)
    levels = [turn.level for turn in non_null[0].conversation_turns] if non_null else _PUBLISHED_LEVELS
    row_by_id: dict[str, int] = {}
    for row, prediction in enumerate(predictions, start=1):
        if prediction is None:
            for step, level in enumerate(levels):
                answer = _make_blank_answer(task, f"null in row {row}", step, level)
                answer.error = f"{path}, row {row}: the prediction is null, so the item was never sent to the model"
                yield answer
            continue
        try:
            answers = list(_parse_prediction(prediction, task))
        except RowError as error:
            raise error.add_location(path, row) from error
        first_row = row_by_id.setdefault(answers[0].id, row)
        if first_row != row:
            message = f"the id {prediction.id!r} is also in row {first_row}"
            raise InputError.from_location(path, row, message, "duplicate_id")
        yield from answers
    turns = (turn for prediction in non_null for turn in prediction.conversation_turns)
    if null_count := sum(turn.model_response_key is None and not turn.metadata for turn in turns):
        logger.warning("%s: null answers count as unreadable (%d). Some may be failed requests.", path, null_count)


def _read_predictions(path: Path) -> Iterator[_Prediction | None]:
    for row, record in enumerate(read_json(path, _ResultFile).predictions, start=1):
        try:
            yield convert(record, _Prediction | None, strict=False)
        except ValidationError as error:
            raise InputError.from_location(path, row, str(error)) from error


def _detect_task(path: Path, predictions: list[_Prediction]) -> str:
    """The file does not name its task, but its path or its first image's path does."""
    directory = path.absolute().parent
    if directory.name in _EVALUATION_TYPES:
        return directory.parent.name
    paths = f"{predictions[0].image_path if predictions else ''} {path.absolute()}"
    return next((task for task in TASKS if task in paths), path.stem)


def _make_blank_answer(task: str, item_id: int | str, step: int, level: int | str) -> Answer:
    chain = f"{task}/{item_id}"
    return Answer(
        id=f"{chain}/{step + 1}",
        prompt="",
        kind="choice",
        gold=None,
        tags={"task": task, "level": str(level)},
        chain=chain,
        step=step,
        format="hvcu",
        extra={"item": item_id, "level": level, "question": ""},
    )


def _parse_prediction(prediction: _Prediction, task: str) -> Iterator[Answer]:
    if not prediction.conversation_turns:
        raise RowError("`conversation_turns` is empty")
    for step, turn in enumerate(prediction.conversation_turns):
        answer = _make_blank_answer(task, prediction.id, step, turn.level)
        answer.images = (prediction.image_path,) if prediction.image_path else ()
        answer.prompt = answer.extra["question"] = turn.question
        letters = assign_letters(list(turn.options), turn.correct_answer_key)
        texts = {letters[normalize_key(key)]: str(text) for key, text in turn.options.items()}
        answer.options = tuple(texts[letter] for letter in sorted(texts))
        answer.gold = letters[normalize_key(turn.correct_answer_key)]
        answer.reply = letters.get(normalize_key(turn.model_response_key or ""), "")
        yield apply_export_metadata(answer, turn.metadata)


def write_answers(answers: pl.DataFrame, model: str, destination: Path) -> list[Path]:
    answers_by_task = partition_by_tags(answers, "task")
    mode = "Context" if answers["history"].list.len().sum() else "Indep"
    file_name = shorten_model_name(model).replace("-", "_") + ".json"
    relative_paths = [Path(sanitize_file_name(task), mode, file_name) for (task,) in answers_by_task]
    paths = resolve_output_paths(destination, relative_paths)
    for path, rows in zip(paths, answers_by_task.values(), strict=True):
        sorted_rows = rows.with_row_index("row").sort(pl.col("row").min().over("chain"), "step")
        chains = groupby(iter_answers(sorted_rows), lambda answer: answer.chain)
        predictions = [_serialize_chain(list(steps)) for _, steps in chains]
        content = {
            "model_name": model,
            "evaluation_type": _EVALUATION_TYPES[mode],
            "total_items_processed": len(predictions),
            "predictions": predictions,
        }
        write_json(path, content)
    return paths


def _serialize_chain(steps: list[Answer]) -> dict[str, Any]:
    return {
        "id": steps[0].extra["item"],
        "image_path": next(iter(steps[0].images), None),
        "conversation_turns": [_serialize_answer(answer) for answer in steps],
    }


def _serialize_answer(answer: Answer) -> dict[str, Any]:
    options = dict(zip(LETTERS, answer.options, strict=False))
    return {
        "level": answer.extra["level"],
        "question": answer.extra["question"],
        "options": options,
        "correct_answer_key": answer.gold,
        "model_response_key": answer.prediction,
        "is_correct": answer.status == "correct",
        "ground_truth_text": options.get(answer.gold or "", "Unknown"),
        "predicted_text": options.get(answer.prediction or "", "Error"),
        METADATA_KEY: get_export_metadata(answer) | {"reply": answer.reply},
    }
