"""`eyechart.synthesize`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from rich.console import Group, RenderableType

from eyechart.api.arguments import Paths, flatten_paths
from eyechart.api.keywords import SynthesisKeywords
from eyechart.config.synthesis import SynthesisSettings
from eyechart.errors import SettingError
from eyechart.models.registry import AnyModel
from eyechart.reports.terminal import escape_terminal_text, render_table
from eyechart.synthesis.config_files import read_config
from eyechart.synthesis.output_directory import SynthesisManifest
from eyechart.synthesis.pipeline import run_synthesis
from eyechart.synthesis.report import build_counts_table


@dataclass(frozen=True)
class SynthesisResult:
    summary: SynthesisManifest
    folder: Path

    def __repr__(self) -> str:
        state = "" if self.summary.complete else ", incomplete"
        return f"<Synthesis {self.folder}: {sum(self.summary.chains.values()):,} chains{state}>"

    def __rich__(self) -> RenderableType:
        summary = self.summary
        title = escape_terminal_text(f"{summary.generator}: {sum(summary.chains.values()):,} chains", "bold")
        notes = [f"Output: {self.folder}. Read the chains in report.html."]
        if not summary.complete:
            title.append("  INCOMPLETE", "bold red")
        if summary.stopped or summary.failed:
            notes.insert(0, "Rerun the command to resume; no call is repeated.")
        return Group(title, render_table(build_counts_table(summary)), "", *map(escape_terminal_text, notes))


def synthesize(
    *images: Paths,
    model: AnyModel | None = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    **settings: Unpack[SynthesisKeywords],
) -> SynthesisResult:
    """Search each image for chains of questions and answers, and write them as training data and a benchmark.

    Args:
        images: Image files, directories or JSON lists of paths.
        model: The generator, as for `eyechart.run`.
        out: The output directory. Reuse it to resume.
        config: A TOML or JSON file of settings, which the other arguments override.
        settings: The fields of `eyechart.config.synthesis.SynthesisSettings`, such as `budget=64`.

    Raises InputError or ModelError. If only some images fail, `summary.complete` of the result is False.
    """
    arguments: dict[str, Any] = {"images": flatten_paths(images) or None, "model": model, "out": out, **settings}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    if config:
        arguments = read_config(Path(config).expanduser(), arguments)
    for name, label in (("images", "the images"), ("model", "--model"), ("out", "--out")):
        if name not in arguments:
            raise SettingError(f"specify {label}, directly or through --config")
    sources = arguments.pop("images")
    generator = arguments.pop("model")
    directory = Path(arguments.pop("out")).expanduser()
    manifest = run_synthesis(sources, generator, directory, SynthesisSettings.from_keywords(arguments))
    return SynthesisResult(manifest, directory)
