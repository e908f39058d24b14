"""Imports point one way."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOWNWARDS = ["cli", "quant", "server", "chat", "engine", "model", "offload", "kernels", "format"]


@pytest.mark.parametrize("package", DOWNWARDS[1:])
def test_a_package_imports_nothing_above_it(package):
    folder = ROOT / package if package == "quant" else ROOT / "ling_edge" / package
    sources = [path.read_text(encoding="utf-8") for path in folder.rglob("*.py")]
    imported = {name for source in sources for name in re.findall(r"(?:from|import) ling_edge\.(\w+)", source)}
    assert imported and not imported & set(DOWNWARDS[: DOWNWARDS.index(package)])
