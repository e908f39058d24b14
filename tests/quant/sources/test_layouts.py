"""Checkpoints as they really lie on people's disks."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import ling_edge
from ling_edge.quant.sources.checkpoint import Checkpoint
from tests.support.command import ling
from tests.support.files import edit_json, fingerprint, weight_files
from tests.support.oracle import published


def relaid(source, out, shards):
    """Returns a copy of the checkpoint whose files hold the tensors that `shards` gives them."""
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("model*"))
    for file, tensors in shards.items():
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, out / file)
    listed = {name: file for file, tensors in shards.items() for name in tensors}
    (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    return out


def test_links_in_a_read_only_folder_with_mtp_in_its_own_file(checkpoint, quantized, tmp_path):
    tensors = published(checkpoint("short-flash"))
    links = tmp_path / "modèle [1] é"
    out = tmp_path / "sortie [2] ü"
    mtp = {name: tensors.pop(name) for name in list(tensors) if name.startswith("model.layers.2.")}
    blobs = relaid(checkpoint("short-flash"), tmp_path / "blobs", {"a.safetensors": tensors, "mtp.safetensors": mtp})
    links.mkdir()
    for number, path in enumerate(list(blobs.iterdir())):
        path.rename(blobs / str(number))
        (links / path.name).symlink_to(f"../blobs/{number}")
    links.chmod(0o555)
    assert ling("quantize", links, out, "--method", "fast", "--no-report").code == 0
    assert weight_files(out) == weight_files(quantized("short-flash"))
    for path in (*out.iterdir(), out):
        path.chmod(0o555)
    before = fingerprint(out)
    assert ling_edge.load(out).chat("Hi", max_tokens=3, temperature=0).usage.new_tokens == 3
    assert fingerprint(out) == before


@pytest.mark.parametrize(
    ("release", "label", "indexed"),
    [
        ("int4", "gptq", True),
        pytest.param("int4", "gptq", False, marks=pytest.mark.slow),
        pytest.param("bf16", "compressed-tensors", True, marks=pytest.mark.slow),
    ],
)
def test_the_tensors_tell_an_int4_release_whatever_its_config_says(
    checkpoint, quantized, tmp_path, release, label, indexed
):
    original = checkpoint("tiny", release)
    source = relaid(original, tmp_path / "source", {"model.safetensors": published(original)})
    edit_json(source / "config.json", quantization_config={"quant_method": label})
    if not indexed:
        (source / "model.safetensors.index.json").unlink()
    assert f"({release})" in ling("quantize", source, tmp_path / "out", "--method", "fast", "--no-report").out
    assert weight_files(tmp_path / "out") == weight_files(quantized("tiny", release))


def test_the_text_tower_of_a_vision_language_release(checkpoint, tmp_path):
    """As Ling-3.2-air has it: fp8, with a last block of scales that covers only 64 rows."""
    plain = checkpoint("flash", "fp8")
    name = "model.layers.5.attention.kv_a_proj_with_mqa.weight"
    tensors = published(plain)
    scales = (1 + torch.rand(5, 2)) / 1000
    spread = torch.kron(scales, torch.ones(128, 128))[:576]
    tensors |= {name: (tensors[name] / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    vision = {"model.visual.patch_embed.proj.weight": torch.ones(4, 3, 2), "linear_proj.0.weight": torch.ones(4, 4)}
    source = relaid(plain, tmp_path / "air", {"text.safetensors": tensors, "vision.safetensors": vision})
    text = json.loads((plain / "config.json").read_text())
    outer = {key: text.pop(key) for key in ("quantization_config", "tie_word_embeddings", "auto_map")}
    for key in ("architectures", "model_type", "num_shared_experts", "rope_interleave", "hidden_act", "qk_head_dim"):
        del text[key]
    outer |= {"architectures": ["BailingMoeV3VLForConditionalGeneration"], "model_type": "bailing_moe_v3_vl"}
    outer |= {"text_config": text, "vision_config": {"hidden_size": 1152}, "mrope_section": [8, 12, 12]}
    (source / "config.json").write_text(json.dumps(outer))
    assert torch.equal(Checkpoint(source).weights(name), tensors[name].float() * spread)
    assert ling("plan", source, "--gpu-memory", "8GB", "--ram", "16GB").code == 0
    assert ling("quantize", source, tmp_path / "out", "--experts", "fp8", "--dense", "bf16", "--no-report").code == 0
    options = "--max-tokens", 60, "--no-noise-floor", "--json", tmp_path / "report.json"
    assert ling("eval", tmp_path / "out", "--reference", source, *options).code == 0
    assert json.loads((tmp_path / "report.json").read_text())["kl_mean"] < 5e-3
    assert ling("chat", tmp_path / "out", "--prompt", "Hi", "--max-tokens", 2).code == 0
