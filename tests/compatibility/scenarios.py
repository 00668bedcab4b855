"""Uses of the public interface. Each runs in a new workspace and returns the data to compare with its snapshot."""

import hashlib
import json
from functools import partial
from pathlib import Path

import typer.testing

import eyechart
import eyechart.cli
from compatibility.observations import (
    ANY,
    digest_columns,
    digest_directory,
    digest_file,
    digest_request_keys,
    normalize_json,
    observe_comparison,
    observe_run,
)
from compatibility.stubs import Author, Classifier, Encoder
from compatibility.workspace import read_json

BENCHMARKS = {
    "hvcu": ("hvcu", {}),
    "heritage": ("heritage", {}),
    "fgbmk": ("fgbmk", {"images": "flowers"}),
    "table": ("table.csv", {"images": "flowers"}),
    "native": ("native.jsonl", {}),
    "rotated": ("rotated.tsv", {"images": "flowers"}),
}
VARIATIONS = {"circular": True, "blind": True, "hint": True, "corrupt": ["noise=50"]}
RUNS = {
    "hvcu": {},
    "hvcu-context": {"context_mode": True, **VARIATIONS, "limit": 12},
    "hvcu-margin": {"margin": 12, "seed": 1},
    "heritage": {},
    "heritage-variations": VARIATIONS,
    "heritage-likelihood": {"method": "likelihood", "lang": "en", "questions": ["q1", "q2"], "limit": 6},
    "heritage-collage": {"collage": True, "questions": "q2", "limit": 3},
    "fgbmk": {},
    "fgbmk-variations": {**VARIATIONS, "limit": 8, "seed": 2},
    "fgbmk-margin": {"margin": 5, "questions": "granularity"},
    "table": {"price_in": 2.0, "price_out": 8.0},
    "table-variations": {**VARIATIONS, "hint_text": "Maybe {answer}?", "limit": 15},
    "table-margin": {"margin": 7, "circular": True},
    "table-likelihood": {"method": "likelihood", "system": "Be brief."},
    "table-sampling": {"temperature": 0.7, "seed": 3, "max_tokens": 16, "limit": 20},
    "native-context": {"context_mode": True, "wording": "wording.toml"},
    "rotated": {},
}
# Every run is also compared with the same run by a weaker model, some of whose requests fail.
EXPORT_FORMATS = {"hvcu": ["hvcu"], "hvcu-context": ["hvcu"], "heritage": ["heritage"], "fgbmk": ["fgbmk"]}
EXPORT_FORMATS |= {"table": ["csv", "xlsx"], "native-context": ["csv"]}
CORRUPTIONS = ["blur=1", "noise=10", "jpeg=20", "background", "hue", "saturation", "blur=1+noise=5"]

# Together, these cover every kind of request key.
STORED_RUNS = {
    "variations": {"context_mode": True, **VARIATIONS, "max_tokens": 3},
    "sampling": {"temperature": 0.7, "seed": 5, "max_tokens": 3, "system": "Be brief.", "collage": True},
    "likelihood": {"method": "likelihood", "max_tokens": 3},
}
API_SETTINGS = {"model": "openai:stub", "api_fields": {"detail": "low"}, "template": {"enable_thinking": False}}
LOCAL_SETTINGS = {"model": "checkpoint", "device": "cpu", "processor": {"do_center_crop": True}}
ENCODER_RUNS = {
    "probe": ("probe", "flowers", {"corrupt": "noise=50", "pgd": 8, "views": 1}),
    "probe-shots": ("probe", "flowers", {"shots": 2, "limit": 8, "seed": 1, "features": "first+second", "l2": 1.0}),
    "probe-zero-shot": ("probe", "flowers", {"zero_shot": True}),
    "probe-multilabel": ("probe", "splits", {"images": "flowers"}),
    "probe-paper": ("probe", "flowers", {"protocol": "paper", "views": 2, "iterations": 5}),
    "retrieve": ("retrieve", "flowers", {"corrupt": "noise=50"}),
    "retrieve-multilabel": ("retrieve", "splits", {"images": "flowers"}),
    "retrieve-paper": ("retrieve", "flowers", {"protocol": "paper", "views": 2, "iterations": 5}),
}
CACHED_PROBE = {"views": 1, "corrupt": "noise=50", "shots": 2, "limit": 5, "l2": 1.0}
BUILDS = {
    "catalogue": ("catalogue", {"seed": 3, "per_entity": 1}),
    "labeled": ("flowers", {"seed": 3, "per_entity": 1, "taxonomy": "taxonomy.csv", "attributes": "attributes.csv"}),
    "catalogue-heritage": ("sites", {"format": "heritage"}),
    "labeled-fgbmk": ("flowers", {"format": "fgbmk", "per_entity": 2, "taxonomy": "taxonomy.csv"}),
}
SEARCH_IMAGES = ["flowers/rose/0.png", "flowers/fern/0.png", "flowers/iris/0.png"]
SEARCH_SETTINGS = {"budget": 8, "top_k": 2, "siblings": 2, "test_share": 0.5, "thumbnails": False}


def run_benchmark(name, model, out, **overrides):
    path, read_settings = BENCHMARKS[name.partition("-")[0]]
    return eyechart.run(path, model=model, out=out, thumbnails=False, **read_settings | RUNS[name] | overrides)


def run_stored(name, **settings):
    return eyechart.run("native.jsonl", thumbnails=False, **STORED_RUNS[name], **settings)


def run_search(model, out, **overrides):
    return eyechart.synthesize(SEARCH_IMAGES, model=model, out=out, **SEARCH_SETTINGS | overrides)


def invoke_json(*arguments):
    """Run a command with `--json`, and return its exit status and its parsed output."""
    result = typer.testing.CliRunner().invoke(eyechart.cli.app, [*arguments, "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def observe_scores(path):
    """The summary that `score --json` prints, without its tables and with its groups as digests."""
    exit_status, summary = invoke_json("score", path)
    summary = normalize_json(summary)
    groups = {
        tag: digest_columns([{"label": label, **scores[label]} for label in sorted(scores)])
        for tag, scores in summary["groups"].items()
    }
    return {"exit_status": exit_status, **summary, "groups": groups, "tables": ANY}


def observe_benchmark(name):
    run_benchmark(name, Classifier(), "strong")
    observation = observe_run("strong") | {"request_keys": digest_request_keys()}
    if RUNS[name].get("blind"):  # a repeated request is counted in any one of its rows; summary.json has the totals
        observation["answers.jsonl"]["columns"] |= {"input_tokens": ANY, "output_tokens": ANY}
    run_benchmark(name, Classifier("weak", error_rate=0.6, failure_rate=0.04), "weak")
    exit_status, comparison = invoke_json("compare", "strong", "weak", "--disagreements", "disagreements.csv")
    observation["compare"] = {"exit_status": exit_status, **observe_comparison(comparison)}
    if name in EXPORT_FORMATS:
        observation["disagreements.csv"] = digest_file(Path("disagreements.csv"))
        observation["score weak"] = observe_scores("weak")
    for export_format in EXPORT_FORMATS.get(name, []):
        directory = f"exported/{export_format}"
        eyechart.export("weak", format=export_format, out=directory)
        observation[f"export {export_format}"] = digest_directory(directory)
        if export_format not in ("csv", "xlsx"):
            observation[f"score {export_format}"] = observe_scores(directory)
    return observation


def observe_ranking():
    """Three models on three benchmarks, for the rank tests."""
    results = [
        run_benchmark(name, Classifier(str(error_rate), error_rate), f"{name}-{error_rate}", limit=6)
        for name in ("hvcu", "heritage", "table")
        for error_rate in (0.1, 0.5, 0.9)
    ]
    return observe_comparison(eyechart.compare(results).to_dict())


def observe_prompts():
    """The turns of each benchmark's requests on one cluster, in readable form."""
    prompts = {}
    for name in ("hvcu-context", "heritage", "fgbmk", "table", "native-context", "rotated"):
        model = Classifier(version=name)
        run_benchmark(name, model, name, limit=1, circular=False, blind=False, corrupt=[], hint=name != "hvcu-context")
        transcripts = {
            "\n".join(
                f"{turn.role}: " + "".join(part if isinstance(part, str) else "<image>" for part in turn.parts)
                for turn in request.turns
            )
            for request in model.requests
        }
        prompts[name] = sorted(transcripts)
    return prompts


def observe_corruptions():
    """The pixels that each corruption gives to the model."""
    model = Classifier()
    eyechart.run("native.jsonl", model=model, out="run", corrupt=CORRUPTIONS, masks="masks", limit=1, seed=1)
    images = {image.digest: eyechart.load_image(image) for request in model.requests for image in request.images}
    return {digest[:16]: hashlib.sha256(images[digest].tobytes()).hexdigest()[:16] for digest in sorted(images)}


def observe_encoder(name):
    command, path, settings = ENCODER_RUNS[name]
    for encoder in (Encoder(), Encoder("weak", row=1)):
        getattr(eyechart, command)(path, model=encoder, out=encoder.version, thumbnails=False, **settings)
    comparison = observe_comparison(eyechart.compare("strong", "weak").to_dict())
    return observe_run("strong", pin_floats=False) | {"compare": comparison}


def observe_audit(*arguments):
    exit_status, audit = invoke_json("audit", *arguments)
    return {"exit_status": exit_status, **normalize_json(audit)}


def observe_build(name):
    source, settings = BUILDS[name]
    eyechart.build(source, out="built", **settings)
    images = ["--images", "built"] if settings.get("format") == "fgbmk" else []
    return {
        "files": digest_directory("built") | {"build.json": normalize_json(read_json("built/build.json"))},
        "audit": observe_audit("built", *images),
    }


def observe_hard_build():
    eyechart.build("flowers", out="built", hard=Encoder(), per_entity=2, photos="keep")
    _, printed_record = invoke_json("build", "flowers", "--out", "printed", "--per-entity", "1")
    return {"questions.jsonl": digest_file(Path("built/questions.jsonl")), "--json": normalize_json(printed_record)}


def observe_built_runs():
    """Runs on the built benchmarks in the directories `built-catalogue` and `built-labeled`."""
    scores = {}
    for name in ("catalogue", "labeled"):
        eyechart.run(f"built-{name}", model=Classifier(), out=f"run-{name}", thumbnails=False)
        scores[name] = observe_run(f"run-{name}")
    return scores


def observe_audits():
    return {
        "faulty": observe_audit("faulty.jsonl"),
        "table": observe_audit("table.csv", "--images", "flowers"),
        "labeled": observe_audit("flowers"),
    }


def observe_search_directory(directory):
    return digest_directory(directory) | {"synthesis.json": normalize_json(read_json(f"{directory}/synthesis.json"))}


def observe_search():
    run_search(Author(), "search")
    observation = {"finished": observe_search_directory("search"), "request_keys": digest_request_keys()}
    run_search(Author(), "search", budget=14)
    observation["extended"] = observe_search_directory("search")
    run_search(Author(), "choice", answers="choice", drop_blind=True, focus="metaphor", depth=2, seed=1)
    observation["choice"] = observe_search_directory("choice") | {"request_keys": digest_request_keys()}
    return observation


SCENARIOS = {
    **{f"run-{name}": partial(observe_benchmark, name) for name in RUNS},
    **{name: partial(observe_encoder, name) for name in ENCODER_RUNS},
    **{f"build-{name}": partial(observe_build, name) for name in BUILDS},
    "build-hard": observe_hard_build,
    "audit": observe_audits,
    "ranking": observe_ranking,
    "prompts": observe_prompts,
    "corruptions": observe_corruptions,
    "synthesize": observe_search,
}
