"""Bad input: a clear error, exit code 1, no traceback, and no file harmed."""

import errno
import os
import re
import shutil
from types import SimpleNamespace

import pytest
import torch

from tests.support.command import refused
from tests.support.files import edit_json, edit_tensor, fingerprint, truncate

LATE = "model.layers.3.mlp.experts.31.up_proj.weight"


def shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


def poison(tensor):
    tensor[5, 7] = torch.nan
    return tensor


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000000\n"
FP4 = {"quant_method": "fp8", "routed_experts_quant_method": "mxfp4"}
SOURCE_DAMAGE = {
    "shard .* is missing": lambda f: shard(f).unlink(),
    "shard .* is truncated": lambda f: truncate(shard(f)),
    f"{LATE} is missing": lambda f: edit_tensor(f, LATE, lambda tensor: None),
    r"shape \[256, 128\], where .* \[128, 256\]": lambda f: edit_tensor(f, LATE, lambda tensor: tensor.T),
    f"{LATE} holds NaN": lambda f: edit_tensor(f, LATE, poison),
    "word_embeddings.weight holds NaN": lambda f: edit_tensor(f, "model.word_embeddings.weight", poison),
    "Ling 2.x": lambda f: edit_json(f / "config.json", architectures=["BailingMoeV2_5ForCausalLM"]),
    "Qwen3ForCausalLM is not Ling": lambda f: edit_json(f / "config.json", architectures=["Qwen3ForCausalLM"]),
    "fp4": lambda f: edit_json(f / "config.json", quantization_config=FP4),
    "has neither": lambda f: (f / "model.safetensors.index.json").unlink(),
    "config.json is missing": lambda f: (f / "config.json").unlink(),
    "config.json is not valid JSON": lambda f: truncate(f / "config.json"),
    "tokenizer.json is damaged": lambda f: truncate(f / "tokenizer.json"),
    "chat_template.jinja is missing": lambda f: (f / "chat_template.jinja").unlink(),
    "generation_config.json, top_k": lambda f: edit_json(f / "generation_config.json", top_k="20"),
    "own folder": lambda f: edit_json(f / "model.safetensors.index.json", weight_map={LATE: "../other.safetensors"}),
    "safetensors is a Git LFS pointer": lambda f: shard(f).write_text(POINTER),
    "tokenizer.json is a Git LFS pointer": lambda f: (f / "tokenizer.json").write_text(POINTER),
    "num_experts = 1073741824": lambda f: edit_json(f / "config.json", num_experts=2**30),
    "num_hidden_layers = 1000000000": lambda f: edit_json(f / "config.json", num_hidden_layers=10**9),
    "rope_theta = 0": lambda f: edit_json(f / "config.json", rope_theta=0),
    "more layers": lambda f: edit_json(f / "config.json", num_hidden_layers=3),
}
MODEL_DAMAGE = {
    "layer-00.safetensors is missing": lambda f: shard(f).unlink(),
    "layer-00.safetensors is missing or truncated": lambda f: truncate(shard(f)),
    "does not match config.json": lambda f: edit_json(f / "config.json", hidden_size=512),
    "Git LFS pointer": lambda f: shard(f).write_text(POINTER),
    "not a finished": lambda f: (f / "ling-edge.json").unlink(),
    "format version 99": lambda f: edit_json(f / "ling-edge.json", format_version=99),
    "damaged or from a newer": lambda f: edit_json(f / "ling-edge.json", schemes={"head": "int3"}),
    "config.json is damaged or edited": lambda f: edit_json(f / "config.json", max_position_embeddings=16),
}


def says(pattern, error):
    assert re.search(f"Error: .*{pattern}", error), error


@pytest.mark.parametrize("message", list(SOURCE_DAMAGE))
def test_a_damaged_source(checkpoint, tmp_path, message):
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    SOURCE_DAMAGE[message](source)
    before = fingerprint(source)
    says(message, refused("quantize", source, tmp_path / "out", "--method", "fast"))
    assert fingerprint(source) == before
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("message", list(MODEL_DAMAGE))
def test_a_damaged_model(quantized, tmp_path, message):
    model = shutil.copytree(quantized(), tmp_path / "model")
    MODEL_DAMAGE[message](model)
    says(message, refused("chat", model, "--prompt", "Hello there"))


@pytest.mark.parametrize("name", ["notes.txt", "config.json", "layer-00.safetensors"])
def test_an_out_that_holds_other_files(checkpoint, tmp_path, name):
    (tmp_path / name).write_text("mine")
    says(f"other files, such as {name}", refused("quantize", checkpoint(), tmp_path))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_an_out_that_is_the_source_a_model_or_a_file(checkpoint, quantized):
    source_before = fingerprint(checkpoint())
    model_before = fingerprint(quantized())
    says("other files", refused("quantize", checkpoint(), checkpoint()))
    says("already holds a model", refused("quantize", checkpoint(), quantized()))
    says("is a file", refused("quantize", checkpoint(), quantized() / "config.json"))
    assert fingerprint(checkpoint()) == source_before
    assert fingerprint(quantized()) == model_before


def test_too_little_disk_at_the_start(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_000_000))
    says("Not enough disk space.* 1.0 MB is free", refused("quantize", checkpoint(), tmp_path / "out"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("code", "message"), [(errno.ENOSPC, "No space left"), (errno.EDQUOT, "larger quota")])
def test_a_disk_that_fills_midway(checkpoint, tmp_path, monkeypatch, code, message):
    def full(descriptor):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", full)
    says(message, refused("quantize", checkpoint(), tmp_path / "out", "--method", "fast"))
    assert not (tmp_path / "out").exists()


def test_json_never_replaces_another_kind_of_file(quantized, tmp_path):
    settings = '{\n  "model": "mine"\n}'
    (tmp_path / "settings.json").write_text(settings)
    says("would replace", refused("bench", quantized(), "--json", tmp_path / "settings.json"))
    assert (tmp_path / "settings.json").read_text() == settings


def test_mixed_up_arguments(checkpoint, quantized, tmp_path):
    says("no folder", refused("quantize", tmp_path / "typo", tmp_path / "out"))
    says("already a ling-edge model", refused("quantize", quantized(), tmp_path / "out"))
    says("already a ling-edge model", refused("eval", quantized(), "--reference", quantized()))
    says("different model", refused("eval", quantized(), "--reference", checkpoint("flash")))
    says("No such file.*typo", refused("eval", quantized(), "--reference", checkpoint(), "--text", tmp_path / "typo"))
    says("context of 131,072", refused("bench", quantized(), "--prompt-tokens", 10**9))
    says("prompt is empty", refused("chat", quantized()))
    says("top_p is 2", refused("chat", checkpoint(), "--top-p", 2))
    assert not (tmp_path / "out").exists()
    assert not list(tmp_path.rglob("*.safetensors"))
