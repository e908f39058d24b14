"""Folders that earlier releases wrote still open. Each holds a small random model, and the logits that it gave then."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

import ling_edge
from ling_edge.format.manifest import FORMAT_VERSION
from tests.support.backends import relative_error


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize(("device", "limit"), [("reference", 1e-5), ("auto", 3e-2)])
def test_each_format_gives_its_logits(version, device, limit):
    folder = Path(__file__).parents[1] / "data" / f"format-{version}"
    logits = ling_edge.load(folder, device).logits([3, 1, 4, 1, 5, 9])
    assert relative_error(logits, load_file(folder / "expected.safetensors")["logits"]) < limit
