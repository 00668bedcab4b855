"""Small files in FG-BMK's layout."""

import json

GRANULARITY = "hierarchical_granularity_recognition"
BIAS = "knowledge_bias_estimination/{}/questions_true_false_all_class.jsonl"
ATTRIBUTES = "attribute_recognition/cub_attribute_questions.jsonl"


def make_short_row(image, gold):
    return {"image": image, "text": "Name the species.", "class": gold, "category": "generic"}


def make_choice_row(image, gold, *options):
    option_list = ", ".join(f'"{option}"' for option in options)
    return make_short_row(image, gold) | {
        "text": f"Name the species. Choose one answer from the following list: {option_list}."
    }


def make_yes_no_row(image, name, gold, category="generic"):
    text = f"Is it of the species known as {name}? Answer with yes or no."
    return make_short_row(image, gold) | {"text": text, "category": category}


def add_reply(row, reply):
    return row | {"prompt": row["text"], "text": reply}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps({"question_id": question_id} | row) + "\n" for question_id, row in enumerate(rows, start=1)]
    path.write_text("".join(lines))
    return path
