"""Write the invented benchmarks and the tiny checkpoint that the scenarios read. `write_fixtures.py` calls this."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image

from compatibility.stubs import CLASS_COLORS, CLASS_NAMES

IMAGES_PER_CLASS = 8
FLOWERS = [(name, f"{name}/{index}.png") for index in range(IMAGES_PER_CLASS) for name in CLASS_NAMES]
GENERA = dict(zip(CLASS_NAMES, ["Rosa", "Pteris", "Rosa", "Pteris", "Nelumbo"], strict=True))
rng = np.random.default_rng(0)


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def write_json(path, content):
    write_text(path, json.dumps(content, ensure_ascii=False) + "\n")


def write_json_lines(path, rows):
    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def write_table(path, rows, delimiter=","):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def write_image(path, name):
    """Noise around the color of the class. The second row is the noisiest."""
    deviations = np.array([50, 90, 40, 40, 40, 40]).reshape(6, 1, 1)
    pixels = np.clip(rng.normal(CLASS_COLORS[name], deviations, (6, 6, 3)), 0, 255).astype(np.uint8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def sample_options(name, count):
    distractors = rng.permutation([other for other in CLASS_NAMES if other != name])[: count - 1]
    return rng.permutation([name, *distractors]).tolist()


def write_labeled_images():
    for name, path in FLOWERS:
        write_image(f"flowers/{path}", name)
    write_table("taxonomy.csv", [{"species": name, "genus": genus} for name, genus in GENERA.items()])
    colors = ["red", "green", "blue", "yellow", "pink"]
    write_table("attributes.csv", [{"species": n, "petal color": c} for n, c in zip(CLASS_NAMES, colors, strict=True)])
    write_text("splits/classes.txt", "\n".join(CLASS_NAMES) + "\n")
    lines = [
        f"{path},{index % 5}" + (f" {(index + 1) % 5}" if index % 3 == 0 else "") + "\n"
        for index, (_, path) in enumerate(FLOWERS)
    ]
    write_text("splits/train.csv", "".join(lines[:25]))
    write_text("splits/test.csv", "".join(lines[25:]))
    for name in ("rose", "fern"):
        Path("masks", name).mkdir(parents=True)
        Image.fromarray(np.pad(np.full((4, 4), 255, np.uint8), 1)).save(f"masks/{name}/0.png")


def write_hvcu():
    tasks = {
        "Implication-Understanding": (16, ["Metaphor", "Symbolism"]),
        "Aesthetic-Appreciation": (14, ["Color", "Font"]),
        "Affective-Reasoning": (12, ["Joy", "Fear"]),
    }
    for task, (item_count, aspects) in tasks.items():
        items = []
        for index in range(item_count):
            name, levels = CLASS_NAMES[index % 5], []
            write_image(f"hvcu/Image/{task}/{index}.png", name)
            for level in (1, 2, 3):
                options = dict(zip("ABCD", sample_options(name, 4), strict=True))
                levels.append(
                    {
                        "level": level,
                        "question": f"Level {level}?",
                        "options": [{"option_key": key, "option_text": text} for key, text in options.items()],
                        "correct_answer_key": next(key for key, text in options.items() if text == name),
                    }
                )
            items.append({"id": index, "category": aspects[index % 2], "qa_levels": levels})
        write_json(f"hvcu/{task}.json", items)


def write_heritage():
    """The last class is the foreign site, which is never the gold."""
    titles = {name: {"cn": f"{name}园", "en": f"{name} keeper&#39;s garden"} for name in CLASS_NAMES}
    paths = {
        (name, index): f"./{'worlds_data' if name == 'lotus' else 'Image_data'}\\{name}\\1000_{index}.png"
        for name in CLASS_NAMES
        for index in (1, 2)
    }
    for (name, _), path in paths.items():
        write_image("heritage/Images/" + path.replace("\\", "/"), name)
    questions = {
        "q1": {"cn": "这是哪里？", "en": "Where is this?"},
        "q2": {"cn": "哪张是{name}？", "en": "Which shows {name}?"},
        "q3": {"cn": "哪个描述正确？", "en": "Which description fits?"},
    }
    for task, question in questions.items():
        has_image_options, entries = task == "q2", []
        for name, index in list(paths)[:8]:
            options = [
                {
                    "text": titles[other],
                    "img_url": paths[other, index] if has_image_options else None,
                    "is_true": other == name,
                }
                for other in sample_options(name, 5)
            ]
            subject = {"Name": titles[name]} if has_image_options else {"img_url": paths[name, index]}
            entries.append({"index": len(entries), **subject, "options": options})
        info = {
            "question_type": {"cn": "单选", "en": "Single choice"},
            "question_content": question,
            **({"is_img_in_question": False} if has_image_options else {}),
            "options_INFO": entries,
        }
        instruction = {"cn": "只回答字母。\n", "en": "Reply with a letter.\n"}
        write_json(f"heritage/quesion_info/{task}.json", {"promote": instruction, "question_info": info})


def write_fgbmk():
    def create_row(path, text, gold, category="generic"):
        return {"image": path, "text": text, "class": gold, "category": category}

    def create_choice(path, name, question):
        options = ", ".join(f'"{option}"' for option in sample_options(name, 4))
        return create_row(path, f"{question} Choose one answer from the following list: {options}.", name)

    def create_yes_no(path, name, is_true, category="generic"):
        value = name if is_true else CLASS_NAMES[CLASS_NAMES.index(name) - 1]
        text = f"Is it of the species known as {value}? Answer with yes or no."
        return create_row(path, text, "yes" if is_true else "no", category)

    granularity = "hierarchical_granularity_recognition/flowers102"
    files = {
        f"{granularity}/species/species_question_choice": [
            create_choice(path, name, "Name the species.") for name, path in FLOWERS
        ],
        f"{granularity}/species/species_question_answer": [
            create_row(path, "Name the species.", name) for name, path in FLOWERS[:15]
        ],
        f"{granularity}/genus/genus_question_true_false": [
            create_yes_no(path, name, index % 2) for index, (name, path) in enumerate(FLOWERS[:15])
        ],
        "knowledge_bias_estimation/flowers102/questions_true_false_all_class": [
            create_yes_no(path, name, is_true, name) for name, path in FLOWERS[:10] for is_true in (True, False)
        ],
        "attribute_recognition/cub_attribute_questions": [
            create_choice(path, name, f"What is the {attribute}?")
            for name, path in FLOWERS[35:]
            for attribute in ("wing color", "eye color", "bill shape")
        ],
    }
    for stem, rows in files.items():
        if stem.startswith("attribute"):  # an image name must not belong to two data sets
            rows = [row | {"image": f"../birds/{row['image']}"} for row in rows]
        write_json_lines(f"fgbmk/{stem}.jsonl", [{"question_id": i, **row} for i, row in enumerate(rows, 1)])
    for name, path in FLOWERS[35:]:
        write_image(f"birds/{path}", name)


def write_user_tables():
    rows = []
    for index in range(120):
        name, path = FLOWERS[index % len(FLOWERS)]
        options, other = sample_options(name, 3 + index % 2), CLASS_NAMES[index // 3 % 5]
        row = {"id": f"t{index}", "image": path, **dict.fromkeys(["question", "A", "B", "C", "D", "answer"], "")}
        if index % 3 == 0:
            row |= {"question": "Which plant?", "answer": "ABCD"[options.index(name)]}
            row |= dict(zip("ABCD", options, strict=False))
        elif index % 3 == 1:
            value = name if index % 2 else other
            row |= {"question": f"Is it a {value}?", "answer": "yes" if value == name else "no"}
        else:
            row |= {"question": "Name the plant.", "answer": name}
        rows.append(row | {"category": GENERA[name], "cluster": f"plot{index // 2}"})
    rows.append(rows[0] | {"id": "repeated"})
    rows.append(rows[2] | {"id": "ungraded", "answer": ""})
    write_table("table.csv", rows)

    rotated_rows = []
    for index, (name, path) in enumerate(FLOWERS[:10]):
        options = sample_options(name, 3)
        for rotation in range(3):
            shown = options[rotation:] + options[:rotation]
            row = {
                "index": index + rotation * 10**6,
                "image": path,
                "hint": "Look closely.",
                "question": "Which plant?",
            }
            rotated_rows.append(row | dict(zip("ABC", shown, strict=True)) | {"answer": "ABC"[shown.index(name)]})
    write_table("rotated.tsv", rotated_rows, "\t")

    rose, fern = "flowers/rose/0.png", "flowers/fern/0.png"
    choice = {"images": [rose], "question": "Which plant?", "options": ["fern", "rose"], "answer": "B"}
    write_json_lines(
        "native.jsonl",
        [
            {"id": "first", "chain": "c", "images": [rose], "question": "Is it a rose?", "answer": "yes"},
            {"id": "second", "chain": "c", **choice},
            {"id": "chinese", "images": [fern], "question": "这是什么？", "answer": ["蕨", "fern"]},
            {"id": "pair", "images": [rose, fern], "question": "Is <image 1> the same as <image 2>?", "answer": "no"},
        ],
    )
    write_text("wording.toml", '[native]\nchoice = "Reply with one letter."\n')
    write_json_lines(
        "faulty.jsonl",
        [
            {"id": "original", **choice},
            {"id": "repeated", **choice},
            {"id": "contradictory", **choice, "answer": "A"},
            {"id": "duplicate", **choice, "options": ["rose", "rose", "keeper&#39;s fern"]},
            {"id": "missing", **choice, "images": ["flowers/missing.png"]},
        ],
    )


def write_catalogues():
    """A table with its own recipe, and metadata for the bundled `heritage` recipe."""
    rows = [
        {"id": name, "name_en": name, "name_fr": f"fleur {name}", "genus": genus, "photo": name}
        for name, genus in GENERA.items()
    ]
    write_text(
        "catalogue/recipe.toml",
        'languages = ["en", "fr"]\ncatalogue = { file = "plants.csv" }\nfields.genus = { shared = true }\n\n'
        '[[tasks]]\nfield = "name"\nask.en = ["What is this?", "Which plant?"]\nask.fr = "Quelle plante ?"\n'
        'distractors = [{ same = "genus" }, { count = 2 }]\n\n'
        '[[tasks]]\nfield = "genus"\nkind = "yesno"\nask.en = "Is it a {value}?"\nask.fr = "Est-ce un {value} ?"\n',
    )
    write_table("catalogue/plants.csv", rows)
    for name, path in FLOWERS[:10]:
        write_image(f"catalogue/photos/{path}", name)
    sites = {"Image_data": {}, "worlds_data": {}}
    words = ["amber", "basalt", "cedar", "dune", "ember", "fjord", "glacier", "heath"]
    for index, word in enumerate(words):
        collection = "Image_data" if index < 6 else "worlds_data"
        fields = ("Name", "History_background", "Main_function", "BUilding_use", "Brief_intro")
        sites[collection][word] = {
            **{
                field: {"cn": "甲乙丙丁戊己庚辛"[index] * (i + 2), "en": f"{word}{i}"} for i, field in enumerate(fields)
            },
            "City": {"cn": f"{'云沙'[index % 2]}岭省白市", "en": ("Baisha, Yunling", "Baisha, Shaling")[index % 2]},
            "Dynast": {"cn": f"{'岚汐霜岩露'[index % 5]}朝", "en": f"{words[index % 5].title()} Dynasty"},
            "Type": {"cn": "文化", "en": "culture"},
            "Image URLs": [f"{word}\\1.png"],
        }
        write_image(f"sites/Images/{collection}/{word}/1.png", CLASS_NAMES[index % 5])
    write_json("sites/heritage_meta_weibo_V1.json", sites["Image_data"])
    write_json("sites/world_heritage_info_V1.json", sites["worlds_data"])
    write_json("sites/heritage_brief_intro.json", sites["Image_data"] | sites["worlds_data"])
    dynasties = {site["Dynast"]["cn"]: site["Dynast"] for site in sites["Image_data"].values()}
    foreign_periods = {"石器时代": {"cn": "石器时代", "en": "Stone Age"}}
    write_json("sites/dynast_list_V1.json", {"chinese_dynasties": dynasties, "Euro_dynasties": foreign_periods})


def write_checkpoint():
    """A LLaVA model with random weights, of about 20 kB."""
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = ["<unk>", "</s>", "<pad>", *map(chr, range(33, 127)), "Ġ", "Ċ"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<image>"])
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend,
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens={"image_token": "<image>"},
        model_input_names=["input_ids", "attention_mask"],
    )
    layers = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    token_ids = {"bos_token_id": None, "eos_token_id": 1, "pad_token_id": 2}
    config = transformers.LlavaConfig(
        text_config={**layers, **token_ids, "vocab_size": len(tokenizer), "initializer_range": 0.5},
        vision_config={**layers, "image_size": 4, "patch_size": 2},
        image_seq_length=4,
        image_token_index=tokenizer.image_token_id,
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 4}, crop_size={"height": 4, "width": 4}),
        tokenizer,
        patch_size=2,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=(
            "{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
            "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %} {% endfor %}"
            "{% if add_generation_prompt %}assistant:{% endif %}"
        ),
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained("checkpoint")
    processor.save_pretrained("checkpoint")


def write_inputs():
    write_labeled_images()
    write_hvcu()
    write_heritage()
    write_fgbmk()
    write_user_tables()
    write_catalogues()
    write_checkpoint()
