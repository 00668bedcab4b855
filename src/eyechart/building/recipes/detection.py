"""Selection of the recipe for a source."""

from pathlib import Path

from eyechart.building.config import BuildConfig, read_recipe
from eyechart.building.recipes.registry import BUNDLED_RECIPES
from eyechart.errors import InputError, SettingError


def resolve_recipe(source: Path, name: str | Path | None) -> tuple[Path, BuildConfig]:
    """Return the path of the data and its recipe. `name` is a bundled name, a file, or None to detect it."""
    if not source.exists():
        raise InputError.from_location(source, None, "no such file or directory", "not_found")
    if source.suffix.lower() == ".toml" and source.is_file() and not name:
        return source.parent, read_recipe(source)
    heritage = read_recipe(BUNDLED_RECIPES["heritage"])
    assert heritage.catalogue
    if (source / "DATA" / heritage.catalogue.file).is_file():
        source /= "DATA"
    if name:
        path = BUNDLED_RECIPES.get(str(name)) or Path(name).expanduser()
        if not path.exists():
            raise SettingError(f"--recipe must be a file or one of {', '.join(BUNDLED_RECIPES)}, not {name}")
        return source, read_recipe(path)
    path = (source if source.is_dir() else source.parent) / "recipe.toml"
    if path.is_file():
        return source, read_recipe(path)
    if (source / heritage.catalogue.file).is_file() or source.name == heritage.catalogue.file:
        return source, heritage
    if source.name.lower() in ("train.csv", "test.csv"):
        source = source.parent
    return source, read_recipe(BUNDLED_RECIPES["fgbmk" if source.is_dir() else "names"])
