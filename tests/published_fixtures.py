"""Small synthetic benchmarks in the layouts of HVCU-Bench and ChinaHeritaQA, and a scripted model."""

import json
import re
import tomllib
import zlib
from pathlib import Path

import msgspec
from msgspec.structs import replace
from PIL import Image

HVCU_TASKS = {"Implication-Understanding": "Metaphor", "Aesthetic-Appreciation": "Color", "Affective-Reasoning": "Joy"}
SITES = {
    "Heron_Fort": {"cn": "鹭堡", "en": "Heron Fort"},
    "Écluse-Mill_": {"cn": "闸磨坊", "en": "Lock Mill"},
    "Salt_Gate": {"cn": "盐门", "en": "Salt Trader&#39;s Gate"},
    "Moon_Well": {"cn": "月井", "en": "Moon Well"},
    "Frost_Bay": {"cn": "霜湾", "en": "Frost Bay"},
}


class ScriptedModel:
    """Replies with `script(request)`, and records every request."""

    def __init__(self, script=lambda request: "A", version="scripted"):
        self.script = script
        self.version = version
        self.requests = []

    def generate(self, requests):
        for request in requests:
            self.requests.append(request)
            yield self.script(request)


def get_transcript(request):
    """Return the role and parts of each message, with an image as `<directory name/file name>`."""
    return [(message.role, [_format_part(part) for part in message.parts]) for message in request.turns]


def _format_part(part):
    return part if isinstance(part, str) else f"<{'/'.join(part.path.split('/')[-2:])}>"


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, ensure_ascii=False, indent=1), encoding="utf-8")
    return path


def write_image(path):
    """Write an image whose color is derived from its name, so that no two images are identical."""
    path.parent.mkdir(parents=True, exist_ok=True)
    color = zlib.crc32("/".join(path.parts[-2:]).encode()) % 2**24
    Image.new("RGB", (32, 24), f"#{color:06x}").save(path)


def get_hvcu_gold(item, level):
    return "ABCD"[(item + level) % 4]


def make_hvcu_item(item, **overrides):
    levels = [
        {
            "level": level,
            "question": f"Item {item}, level {level}?",
            "options": [
                {"option_key": key, "option_text": text}
                for key, text in zip("ABCD", ("A scarf", "A kite", "A bag", "A shoe"), strict=True)
            ],
            "correct_answer_key": get_hvcu_gold(item, level),
            "reasoning": "an unknown key",
        }
        for level in (1, 2, 3)
    ]
    return {"id": item, "qa_levels": levels, **overrides}


def get_hvcu_position(request):
    """Return the item and the level of a request's question."""
    return tuple(map(int, re.search(r"Item (\d+), level (\d+)", request.text).groups()))


def write_hvcu_data(directory, item_counts=(4, 3, 2), image_writer=write_image):
    """Write the `Data/` layout, with `item_counts` items in the tasks. The tasks use the same ids."""
    for (task, aspect), item_count in zip(HVCU_TASKS.items(), item_counts, strict=False):
        write_json(directory / f"{task}.json", [make_hvcu_item(item, category=aspect) for item in range(item_count)])
        for item in range(item_count):
            suffix = (".jpg", ".png", ".webp", ".jpeg")[item % 4]
            image_writer(directory / "Image" / task / f"{item}{suffix}")
    return directory


def get_heritage_image_name(site, image_number=1):
    return f"./{'worlds_data' if site == 'Frost_Bay' else 'Image_data'}\\{site}\\1000_{image_number}.jpg"


def make_heritage_file(task, images_per_site=1):
    """The gold of the n-th site is the n-th letter. The fifth site is foreign and never the gold."""
    has_image_options = task == "q2"
    entries = []
    for site in list(SITES)[:4]:
        for image_number in range(1, images_per_site + 1):
            options = [
                {
                    "text": name,
                    "img_url": get_heritage_image_name(key, image_number) if has_image_options else None,
                    "is_true": key == site,
                }
                for key, name in SITES.items()
            ]
            entry_fields = (
                {"Name": SITES[site]} if has_image_options else {"img_url": get_heritage_image_name(site, image_number)}
            )
            entries.append({"index": len(entries), **entry_fields, "options": options})
    stem = {"cn": "哪张是{name}？", "en": "Which shows {name}?"}
    question_info = {
        "question_type": {"cn": "单选", "en": "Single choice"},
        "question_content": stem
        if has_image_options
        else {"cn": f"这是哪里（{task}）？", "en": f"Where is this ({task})?"},
        **({"is_img_in_question": False} if has_image_options else {}),
        "options_INFO": entries,
    }
    return {"promote": {"cn": "只回答字母。\n", "en": "Reply with a letter.\n"}, "question_info": question_info}


def write_heritage_data(directory, tasks=("q1", "q2", "q3"), images_per_site=1, image_writer=write_image):
    """Write the `DATA/` layout, including its metadata files."""
    for task in tasks:
        write_json(directory / "quesion_info" / f"{task}.json", make_heritage_file(task, images_per_site))
    for site in SITES:
        for image_number in range(1, images_per_site + 1):
            image_writer(directory / "Images" / get_heritage_image_name(site, image_number).replace("\\", "/"))
    records = {key: {"Name": name, "Image URLs": [f"{key}\\1000_1.jpg"]} for key, name in SITES.items()}
    write_json(directory / "heritage_meta_weibo_V1.json", records)
    write_json(directory / "heritage_city.json", {"云岭省": list(SITES)})
    write_json(directory / "dynast_list_V1.json", {"chinese_dynasties": {"岚朝": {"cn": "岚朝", "en": "Lan"}}})
    return directory


def assert_same_numbers(scored, run):
    """Assert that two summaries are equal apart from their origin. `run` must have answers of every status."""
    assert min(run.correct, run.wrong, run.unreadable, run.errors) > 0
    origin = {name: getattr(run, name) for name in ("model", "new_replies", "reused_replies")}
    assert _round_floats(replace(scored, **origin)) == _round_floats(run)


def _round_floats(summary):
    """Floating-point sums in a different order differ in their last digits."""
    return json.loads(msgspec.json.encode(summary), parse_float=lambda text: round(float(text), 8))


def read_documented_templates(page):
    """Return the parsed TOML example of a docs page."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8")
    return tomllib.loads(re.search(r"```toml\n(.*?)```", text, re.DOTALL)[1])
