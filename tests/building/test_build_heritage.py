"""Builds from the example catalogue, which has ChinaHeritaQA's layout."""

import os
from collections import Counter

import pytest
from building.sources import (
    get_gold_text,
    read_built_rows,
    read_files,
    read_json,
    read_questions,
    write_example_catalogue,
    write_noise_image,
)
from helpers import StubModel, run_cli

import eyechart
from eyechart.types import LETTERS

SITES_FILE = "heritage_meta_weibo_V1.json"
FIELDS_BY_TASK = {
    "q1": "Name",
    "q2": "Name",
    "q3": "Brief_intro",
    "q5": "History_background",
    "q6": "Main_function",
    "q7": "BUilding_use",
}


@pytest.fixture(params=[False, True], ids=["with imageless sites", "trimmed"])
def source(request, tmp_path):
    return write_example_catalogue(tmp_path / "DATA", trimmed=request.param)


def get_province(site):
    return site["City"]["cn"][:2]


def test_each_distractor_satisfies_its_role(source):
    result = eyechart.build(source, out="built")
    sites = read_json(source / SITES_FILE)
    foreign_sites = read_json(source / "world_heritage_info_V1.json")
    for key, site in sites.items():
        site["Brief_intro"] = read_json(source / "heritage_brief_intro.json")[key]["Brief_intro"]
    all_sites = sites | foreign_sites
    for task, field in FIELDS_BY_TASK.items():
        rows = read_built_rows(result, task=task)
        assert len(rows) == 2 * (14 if task == "q7" else 20)
        for row in rows:
            gold_key = row["tags"]["site"]
            language = row["tags"]["lang"]
            keys_by_text = {site[field][language].replace("&#39;", "'"): key for key, site in all_sites.items()}
            image_keys = [result.record.photos[image].split("/")[2] for image in row["images"]]
            if task == "q2":
                option_keys = image_keys
                assert keys_by_text[next(name for name in keys_by_text if name in row["question"])] == gold_key
            else:
                option_keys = [keys_by_text[option] for option in row["options"]]
                assert image_keys[0] == gold_key
            gold_site = sites[gold_key]
            roles = dict(zip(option_keys, row["option_roles"], strict=True))
            # A site in several provinces shares its province with no other.
            first_role = "same_province" if get_province(gold_site) else "other"
            assert Counter(roles.values()) == Counter(["gold", first_role, "same_type", "other", "foreign"])
            assert option_keys[LETTERS.index(row["answer"])] == gold_key
            for key, role in roles.items():
                assert (key in foreign_sites) == (role == "foreign")
                assert role != "same_type" or sites[key]["Type"] == gold_site["Type"]
                assert role != "same_province" or get_province(sites[key]) == get_province(gold_site)
                assert role != "foreign" or task in ("q2", "q3") or foreign_sites[key]["Type"] == gold_site["Type"]
                assert key != "Star_Tower" or task in ("q1", "q3")
    assert result.record.tasks[0].fallbacks == {"same_province -> other": 2}


def test_dynasty_distractors_come_from_their_tables(source):
    sites = read_json(source / SITES_FILE)
    dynasties = read_json(source / "dynast_list_V1.json")
    rows = read_built_rows(eyechart.build(source, out="built"), task="q4")
    assert len(rows) == 2 * 14
    for row in rows:
        gold_site = sites[row["tags"]["site"]]
        language = row["tags"]["lang"]
        texts_by_role = {
            "gold": [gold_site["Dynast"]],
            "same_type": [site["Dynast"] for site in sites.values() if site["Type"] == gold_site["Type"]],
            "listed_dynasty": dynasties["chinese_dynasties"].values(),
            "european_era": dynasties["Euro_dynasties"].values(),
        }
        assert Counter(row["option_roles"]) == Counter([*texts_by_role, "listed_dynasty"])
        assert len(set(row["options"])) == 5
        for option, role in zip(row["options"], row["option_roles"], strict=True):
            assert option in [text[language].partition("(")[0].strip() for text in texts_by_role[role]]


def test_audit_passes_and_warns_that_effective_chance_is_25_percent(source):
    eyechart.build(source, out="built")
    audit = eyechart.audit("built")
    assert audit.passed
    assert audit.photos_checked == audit.photos == 23
    assert [warning.check for warning in audit.warnings] == ["never_right"] * 14
    for group in audit.guessing:
        assert group.chance == pytest.approx(20)
        assert group.scores["never_right"].value == pytest.approx(25, abs=1.5)


def test_new_image_needs_no_metadata_and_source_is_unchanged(source):
    write_noise_image(source / "Images/Image_data/Heron_Fort/new.png")
    previous_files = read_files(source)
    result = eyechart.build(source.parent, out=source.parent / "built", lang="zh")
    assert [get_gold_text(row) for row in read_built_rows(result, task="q1")].count("鹭堡") == 3
    assert read_files(source) == previous_files


def test_image_under_two_sites_is_excluded(source):
    for site in ("Heron_Fort", "Jade_Kilns"):
        write_noise_image(source / "Images/Image_data" / site / "shared.png", seed=1)
    result = eyechart.build(source, out="built", photos="keep")
    assert len(result.record.photos_left_out["under two labels"]) == 2
    assert not any("shared" in image for row in read_built_rows(result) for image in row["images"])


def test_heritage_format_matches_native_and_hides_sites_of_image_options(source):
    native_questions = read_questions(eyechart.build(source, out="native").folder)
    result = eyechart.build(source, out="heritage", format="heritage")
    assert sorted(read_files(result.folder / "quesion_info")) == [f"q{index}.json" for index in range(1, 8)]

    def get_content(question):
        names = [os.path.split(image)[1] for image in question.images]
        return question.id, names, question.options, question.gold, question.extra["option_roles"], question.tags

    questions = read_questions(result.folder)
    assert list(map(get_content, questions)) == list(map(get_content, native_questions))
    sites = read_json(source / SITES_FILE).values()
    site_names = [site["Name"][language] for site in sites for language in ("cn", "en")]
    texts = [question.text for question in questions if question.tags["task"] == "q2"]
    assert {sum(name in text for name in site_names) for text in texts} == {1}
    assert eyechart.audit(result.folder).passed


@pytest.mark.parametrize("format", ["native", "heritage"])
def test_run_reports_selection_rate_by_distractor_role(tmp_path, format):
    directory = eyechart.build(write_example_catalogue(tmp_path / "DATA"), out="built", format=format).folder

    def select_foreign_option(request):
        return next(line[0] for line in request.text.split("\n") if line[3:].startswith(("Frost", "Châ", "Amber")))

    model = StubModel(select_foreign_option)
    result = eyechart.run(directory, model=model, questions="q1", lang="en", circular=True, out="run")
    metrics_by_role = result.summary.metrics["distractors"]
    selection_rates = {role: metrics["picked"] for role, metrics in metrics_by_role.items()}
    assert selection_rates == {"foreign": 100, "same_type": 0, "same_province": 0, "other": 0}
    assert metrics_by_role["same_province"]["offered"] == 18
    assert "Distractors by role" in (result.folder / "report.html").read_text()


@pytest.mark.slow
def test_output_depends_on_seed_but_not_on_process_or_location(tmp_path):
    for hash_seed in "12":
        source = write_example_catalogue(tmp_path / hash_seed / "DATA")
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        process = run_cli("build", source, "--out", tmp_path / hash_seed / "built", "--seed", 7, env=environment)
        assert process.returncode == 0
        assert "same_province -> other: 2" in process.stdout
    expected = read_files(tmp_path / "1/built")
    assert read_files(tmp_path / "2/built") == expected
    assert read_files(eyechart.build(source, out="same", seed=7).folder) == expected
    assert read_files(eyechart.build(source, out="other", seed=8).folder) != expected
