"""A GGUF is refused as a GGUF, however it is named and by every command."""

import shutil

import pytest

from ling_edge import MINIATURE, LingEdgeError, load
from tests.support.command import ling, refused

GGUF = b"GGUF\3\0\0\0" + bytes(100)
CONFIG = (MINIATURE / "config.json").read_bytes()
LAYOUTS = {  # the files, and which of their paths is given
    "a file": ({"ling.gguf": GGUF}, "ling.gguf"),
    "another name": ({"sha256-1f2e": GGUF}, "sha256-1f2e"),
    "a config's name": ({"ling.json": GGUF}, "ling.json"),
    "a pointer": ({"LING.GGUF": b"version https://git-lfs.github.com/spec/v1"}, "LING.GGUF"),
    "a missing file": ({}, "ling.gguf"),
    "a folder": ({"ling-Q4_K_M.gguf": GGUF, "README.md": b""}, "."),
    "a folder with a config": ({"ling.gguf": GGUF, "config.json": CONFIG}, "."),
    "a folder of blobs": ({"sha256-1f2e": GGUF}, "."),
    "subfolders": ({"Q8_0/ling-00001-of-00002.gguf": GGUF}, "."),
    "a shard's name": ({"model.safetensors": GGUF, "config.json": CONFIG}, "."),
    "a shard's name and no config": ({"model.safetensors": GGUF}, "."),
}


def assert_refused_as_gguf(*arguments):
    error = refused(*arguments)
    assert "GGUF file" in error
    assert "safetensors release" in error


@pytest.mark.parametrize("layout", list(LAYOUTS))
def test_each_layout_on_disk(tmp_path, layout):
    files, given = LAYOUTS[layout]
    for name, data in files.items():
        path = tmp_path / "models" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    assert_refused_as_gguf("chat", tmp_path / "models" / given, "--prompt", "Hi")
    assert_refused_as_gguf("plan", tmp_path / "models" / given)


def test_every_command(quantized, tmp_path):
    gguf = tmp_path / "ling.gguf"
    gguf.write_bytes(GGUF)
    for command in ("serve", "bench", "verify", "doctor"):
        result = ling(command, gguf)
        assert result.code == 1
        assert "GGUF file" in result.err
    assert_refused_as_gguf("quantize", gguf, tmp_path / "out")
    assert_refused_as_gguf("export", gguf, tmp_path / "out")
    assert_refused_as_gguf("eval", gguf, "--reference", MINIATURE)
    assert_refused_as_gguf("eval", quantized("miniature"), "--reference", gguf)
    with pytest.raises(LingEdgeError, match="GGUF file"):
        load(gguf)


@pytest.mark.parametrize("files", [{"ling.gguf": GGUF}, {"Q4_K_M/ling.gguf": GGUF, "config.json": CONFIG}])
def test_a_hub_repository(hub, tmp_path, files):
    (tmp_path / "empty").mkdir()
    hub.publish("org/ling", tmp_path / "empty", files)
    assert_refused_as_gguf("chat", "org/ling", "--prompt", "Hi")
    assert_refused_as_gguf("plan", "org/ling")
    assert not hub.downloaded


@pytest.mark.parametrize(
    "name",
    ["org/ling:Q4_K_M", "org/ling:iq2_xxs", "org/ling:UD-Q4_K_XL", "org/ling-GGUF:latest", "org/ling/ling.gguf"],
)
def test_a_name_as_llama_cpp_takes_it(hub, name):
    assert_refused_as_gguf("chat", name, "--prompt", "Hi")
    assert_refused_as_gguf("plan", name)
    assert not hub.requests


def test_a_gguf_beside_a_release_does_no_harm(hub, tmp_path):
    source = shutil.copytree(MINIATURE, tmp_path / "release.gguf")
    (source / "ling.gguf").write_bytes(GGUF)
    hub.publish("org/both", source)
    for name in (source, "org/both"):
        assert ling("plan", name, "--gpu-memory", "8GB", "--ram", "16GB").code == 0
