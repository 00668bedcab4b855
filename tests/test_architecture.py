"""Rules of the layout that import-linter cannot express."""

import re
from pathlib import Path

import eyechart

PACKAGE_DIRECTORY = Path(eyechart.__file__).parent


def test_only_benchmarks_and_recipes_name_a_benchmark():
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*") if path.suffix in (".py", ".html", ".js", ".css")]
    matches = {
        path.relative_to(PACKAGE_DIRECTORY).as_posix()
        for path in paths
        if re.search("hvcu|heritage|heritaqa|fg-?bmk", path.read_text(encoding="utf-8"), re.IGNORECASE)
    }
    assert "benchmarks/registry.py" in matches
    assert [name for name in matches if not name.startswith(("benchmarks/", "building/recipes/"))] == []


def test_no_package_shares_the_name_of_an_export():
    assert {path.stem for path in PACKAGE_DIRECTORY.iterdir()}.isdisjoint(dir(eyechart))
