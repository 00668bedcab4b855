"""The bundled recipes and the output formats, by name."""

from pathlib import Path

from eyechart.building.recipes.fgbmk_writer import FgbmkWriter
from eyechart.building.recipes.heritage_writer import HeritageWriter
from eyechart.building.writer import NativeWriter

BUNDLED_RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
WRITERS = {"native": NativeWriter, "heritage": HeritageWriter, "fgbmk": FgbmkWriter}
