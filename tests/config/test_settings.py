"""One declaration yields a setting's keyword, flag, help text, role and static type."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from eyechart import InputError, RunSettings
from eyechart.cli.options import add_setting_flags
from eyechart.config.fields import Count, Role, declare_setting

ROOT = Path(__file__).parents[2]


class ExtendedSettings(RunSettings):
    frame_count: Count = declare_setting(8, "N", "Frames to sample.")
    decoder_threads: list[int] = declare_setting([], "N", "Threads.", role=Role.EXECUTION, is_comma_separated=True)


def test_new_setting_gets_a_flag_help_and_fingerprint_role():
    received = []
    app = typer.Typer()

    @app.command()
    @add_setting_flags(ExtendedSettings)
    def command(**settings):
        received.append(settings)

    assert "Frames to sample. [default: 8]" in CliRunner().invoke(app, ["--help"], env={"COLUMNS": "200"}).stdout
    CliRunner().invoke(app, ["--frame-count", "4", "--decoder-threads", "1,2", "--processor", "size=3"])
    assert received == [{"frame_count": 4, "decoder_threads": [1, 2], "processor": {"size": 3}}]
    settings = ExtendedSettings.from_keywords(received[0])
    assert settings.get_fingerprint_fields() == {"frame_count": 4, "processor": {"size": 3}}
    assert settings.to_manifest_dict()["decoder_threads"] == [1, 2]
    assert ExtendedSettings().get_fingerprint_fields() == {}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"limt": 1}, "unknown setting `limt`; did you mean `limit`"),
        ({"limit": 0}, "--limit must be an integer at least 1 and at most 2,147,483,648, not 0"),
        ({"method": "guess"}, "--method must be one of generate, likelihood, not 'guess'"),
        ({"blind": "yes"}, "invalid value for --blind: Expected `bool`, got `str`"),
        ({"images": [object()]}, "invalid value for --images"),
    ],
)
def test_invalid_keyword_is_named(keywords, message):
    with pytest.raises(InputError, match=message) as raised:
        RunSettings.from_keywords(keywords)
    assert raised.value.code == "invalid_setting"


def test_address_is_in_no_manifest_or_message():
    address = "http://user:secret@127.0.0.1:1"
    assert "secret" not in str(RunSettings.from_keywords({"base_url": address}).to_manifest_dict())
    with pytest.raises(InputError) as raised:
        RunSettings.from_keywords({"base_url": [address]})
    assert "secret" not in str(raised.value)


def test_generated_keywords_are_current():
    generator = runpy.run_path(str(ROOT / "tools" / "generate_keywords.py"))
    assert generator["OUTPUT_PATH"].read_text() == generator["generate_source"](), "run `make keywords`"


@pytest.mark.slow
def test_type_checker_rejects_only_the_invalid_calls(tmp_path):
    valid_calls = [
        'run("a", model="m", limit=5, images=Path("x"), lang=["en"], processor={"size": 3}, out="o").summary',
        'run(["a", Path("b")], model="m", dry_run=True, images={"cub": "x"}, corrupt="blur").calls',
        'probe("a", model="m", pgd=[1, 4], shots=5)',
        'build("a", out="o", per_entity=2, photos="link")',
        'synthesize("a", model="m", out="o", budget=64, multipliers=(1, 1, 0.5))',
    ]
    invalid_calls = [
        'run("a", model="m", limt=5)',
        'run("a", model="m", limit="5")',
        'run("a", model="m", method="guess")',
        'retrieve("a", model="m", zero_shot=True)',
        'probe("a", model="m", temperature=1)',
        'audit("a", imges="x")',
        'build("a", out="o", sed=1)',
        'synthesize("a", budgt=1)',
        'score("a", scorrer="x")',
        'report("a", thumbnail=False)',
    ]
    lines = [f"eyechart.{call}" for call in invalid_calls + valid_calls]
    script = tmp_path / "script.py"
    script.write_text("import eyechart; from pathlib import Path\n" + "\n".join(lines))
    output = subprocess.run([sys.executable, "-m", "mypy", script], cwd=ROOT, capture_output=True, text=True).stdout
    error_lines = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    assert error_lines == set(range(2, 2 + len(invalid_calls))), output
