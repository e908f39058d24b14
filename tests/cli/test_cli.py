"""The command as a whole, and the subcommands that only pass their options on."""

import json
import subprocess
import sys
from importlib.metadata import version

from ling_edge.format.manifest import Manifest
from tests.support.command import ling


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ling_edge.cli", "chat", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "numba", "transformers", "huggingface_hub", "prompt_toolkit"}


def test_version():
    assert ling("--version") == (0, f"ling-edge {version('ling-edge')}\n", "")


def test_demo():
    result = ling("demo")
    assert result.code == 0
    for text in ("it is not Ling", "KL divergence", "2 + 3 = 5.", "北京", "🦊🚀🎉", "'city': 'Paris', 'days': 2"):
        assert text in result.out


def test_quantize_takes_its_schemes_from_the_options(checkpoint, tmp_path):
    options = "--experts", "fp8", "--dense", "int4", "--no-report"
    assert ling("quantize", checkpoint(), tmp_path / "a" / "b", *options).code == 0
    schemes = Manifest.read(tmp_path / "a" / "b").schemes
    assert [schemes[f"layers.1.{name}"].code for name in ("experts", "qkvfg", "router")] == ["fp8", "int4", "bf16"]


def test_bench(quantized, tmp_path):
    assert ling("bench", quantized(), "--prompt-tokens", 20, "--new-tokens", 5, "--json", tmp_path / "b.json").code == 0
    speed = json.loads((tmp_path / "b.json").read_text())
    assert (speed["prompt_tokens"], speed["new_tokens"]) == (20, 5)
    assert speed["decode_bytes_per_second"] == speed["decode_tokens_per_second"] * speed["weight_bytes_per_token"] > 0
    assert min(speed["load_seconds"], speed["prefill_tokens_per_second"], speed["peak_ram_bytes"]) > 0
