"""The cache of the reference's results only ever saves time."""

import os

import pytest
import torch

from ling_edge.quant.evaluation import reference_cache
from tests.support.files import truncate


def entry(key, value=1.0):
    return (
        reference_cache.cached(key, lambda: {"x": torch.full([1000], value)}, limit_bytes=9000)["x"].unique().tolist()
    )


@pytest.mark.parametrize("damage", [truncate, lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\0")])
def test_a_damaged_entry_is_computed_again(tmp_path, damage):
    assert (entry("a"), entry("a", 2.0)) == ([1], [1])
    damage(*(tmp_path / "cache" / "references").iterdir())
    assert (entry("a", 3.0), entry("a", 4.0)) == ([3], [3])


def test_a_cache_that_cannot_be_written_is_no_failure(tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert (entry("a"), entry("a", 2.0)) == ([1], [2])


def test_the_least_recently_used_entry_goes_first(tmp_path):
    folder = tmp_path / "cache" / "references"
    for key in "abac":
        entry(key)
        (folder / "notes.txt").write_text("mine")
        for path in folder.iterdir():  # the clock may be too coarse to tell them apart
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert [entry(key, 2.0) for key in "acb"] == [[1], [1], [2]]
    assert len(list(folder.iterdir())) == 3
    assert (folder / "notes.txt").exists()
