"""The same inputs give the keys, numbers, prompts and files that the release gave."""

import pytest

from compatibility.observations import ANY, assert_superset, iter_differences
from compatibility.scenarios import SCENARIOS
from compatibility.workspace import SNAPSHOTS, read_snapshot


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario_matches_release(name):
    assert_superset(SCENARIOS[name](), read_snapshot(f"scenarios/{name}"))


def test_every_snapshot_has_a_scenario():
    assert {path.stem for path in (SNAPSHOTS / "scenarios").iterdir()} == SCENARIOS.keys()


@pytest.mark.parametrize(
    ("actual", "expected", "is_accepted"),
    [
        ({"old": 1.0 + 1e-12, "new": 2}, {"old": 1.0}, True),
        ({"old": 1.0 + 1e-8}, {"old": 1.0}, False),
        ({"old": 1.0}, {"old": 1}, False),
        ({"old": 1}, {"old": True}, False),
        ({"old": [1, 2]}, {"old": [1]}, False),
        ({"old": "text"}, {"old": ANY}, True),
        ({"new": "text"}, {"old": ANY}, False),
        ({"tables": [{"rows": [[2]]}, {"rows": [[1]]}]}, {"tables": [{"rows": [[1]]}]}, True),
        ({"tables": [{"rows": [[2]]}]}, {"tables": [{"rows": [[1]]}]}, False),
    ],
)
def test_comparison_accepts_only_additions(actual, expected, is_accepted):
    assert any(iter_differences(actual, expected)) != is_accepted
