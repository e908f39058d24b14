"""Imports point one way, and every package is installed."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
QUANT = [
    "cache",
    "convert",
    "conversion",
    "storage",
    "export",
    "output",
    "allocation",
    "evaluation",
    "calibration",
    "rounding",
    "sources",
]
DOWNWARDS = [
    "cli",
    "transformers",
    *(f"quant.{name}" for name in QUANT),
    *("server", "chat", "runtime", "engine", "model", "offload", "kernels", "format"),
]


def sources(package):
    path = ROOT / ("." if package.startswith("quant") else "ling_edge") / package.replace(".", "/")
    return list(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]


@pytest.mark.parametrize("package", DOWNWARDS[1:])
def test_a_package_imports_nothing_above_it(package):
    text = "".join(path.read_text(encoding="utf-8") for path in sources(package))
    text = text.replace("from ling_edge.quant import ", "import ling_edge.quant.")
    imported = set(re.findall(r"(?:from|import) ling_edge\.((?:quant\.)?\w+)", text))
    assert imported
    assert not imported & set(DOWNWARDS[: DOWNWARDS.index(package)])


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [path.parent for top in ("ling_edge", "quant", "cli") for path in (ROOT / top).rglob("__init__.py")]
    names = {".".join(folder.relative_to(ROOT).parts).removeprefix("ling_edge.") for folder in folders}
    assert names <= {name.removeprefix("ling_edge.") for name in listed}
