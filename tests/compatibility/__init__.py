"""Tests that the current version is compatible with release 0.1.0, through the public interface only.

`write_fixtures.py` ran on that release and wrote `inputs`, `outputs` and `snapshots` in `tests/released/format-1`.
A failure here is a break for users: change the product, not the data. Later versions may add keys, flags and tables,
and may reword notes, messages and captions.
"""
