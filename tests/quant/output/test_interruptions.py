"""A conversion that is stopped goes on to the same bytes, and `verify` finds what changes afterwards."""

import errno
import os
import shutil
from contextlib import ExitStack, suppress

import pytest
from filelock import FileLock

import ling_edge
from ling_edge.quant import convert
from ling_edge.quant.convert import quantize
from ling_edge.quant.output import journal
from ling_edge.quant.output.folder import MODEL, writing
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import locate
from tests.support.command import ling, refused
from tests.support.files import edit_json, fingerprint


@pytest.fixture(scope="module")
def conversion(checkpoint, tmp_path_factory):
    """A calibrated one, its result, and copies of its folder around each write, as a kill would leave them."""
    work = tmp_path_factory.mktemp("conversion")
    source = checkpoint("short-tiny")
    moments = []
    (work / "text.txt").write_text("Rivers run down to the sea, and clouds bring them back. " * 20)
    recipe = Recipe(calibration=work / "text.txt")
    write = convert.write_safetensors

    def watched(path, *arguments):
        result = write(path, *arguments)
        moments.append(shutil.copytree(work / "out", work / f"moment-{len(moments)}"))
        os.truncate(moments[-1] / path.name, 20_000)
        return result

    with pytest.MonkeyPatch.context() as patch:
        for module in (convert, journal):
            patch.setattr(module, "write_safetensors", watched)
        quantize(locate(source), work / "out", recipe)
    return lambda out, **more: quantize(locate(source), out, recipe, **more), work / "out", moments


def test_a_killed_run_never_loads_and_goes_on_to_the_same_bytes(conversion):
    run, finished, moments = conversion
    for number, out in enumerate(moments):
        with pytest.raises(ling_edge.LingEdgeError, match="not a finished"):
            ling_edge.load(out)
        kept = {path: path.stat().st_mtime_ns for path in sorted(out.glob("[el]*.safetensors"))[:-1]}
        notices = []
        run(out, notify=notices.append)
        assert fingerprint(out) == fingerprint(finished)
        assert all(path.stat().st_mtime_ns == time for path, time in kept.items()) and len(kept) == number // 2
    run(finished, notify=notices.append)
    assert "already holds this model" in notices[-1]


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("then", ["the same", "other options first", "damage"])
def test_a_full_disk_or_ctrl_c_keeps_only_what_can_be_trusted(conversion, checkpoint, tmp_path, failure, then):
    run, finished, _ = conversion
    syncs = []
    notices = []

    def sync(descriptor):
        syncs.append(descriptor)
        if len(syncs) == 5:
            raise failure

    with pytest.MonkeyPatch.context() as patch, suppress(type(failure)):
        patch.setattr(os, "fsync", sync)
        run(tmp_path / "out")
    if then == "other options first":
        assert "other options" in refused("quantize", checkpoint("short-tiny"), tmp_path / "out", "--experts", "fp8")
    if then == "damage":
        os.truncate(tmp_path / "out" / "layer-00.safetensors", 20_000)
    run(tmp_path / "out", notify=notices.append)
    assert fingerprint(tmp_path / "out") == fingerprint(finished)
    assert any("Going on" in notice for notice in notices) == (then != "damage")


def test_verify_names_each_changed_file(conversion, checkpoint, tmp_path):
    model = shutil.copytree(conversion[1], tmp_path / "model")
    assert "match their checksums" in ling("verify", model).out
    data = bytearray((model / "layer-01.safetensors").read_bytes())
    data[-5000] ^= 1
    (model / "layer-01.safetensors").write_bytes(data)
    (model / "tokenizer.json").unlink()
    result = ling("verify", model)
    assert (result.code, result.out.split()) == (1, ["layer-01.safetensors", "damaged", "tokenizer.json", "missing"])
    with pytest.raises(ling_edge.LingEdgeError, match=r"layer-01\.safetensors is damaged"):
        conversion[0](model)
    edit_json(model / "ling-edge.json", checksums={})
    assert "holds no checksums" in ling("verify", model).out
    assert "not quantized yet" in refused("verify", checkpoint())


def test_a_run_that_ends_leaves_the_lock_of_one_that_starts_just_then(tmp_path, monkeypatch):
    release = FileLock.release
    second = ExitStack()

    def release_to_the_second(*given, **named):
        monkeypatch.undo()
        release(*given, **named)
        second.enter_context(writing(tmp_path, MODEL))

    monkeypatch.setattr(FileLock, "release", release_to_the_second)
    with second:
        with suppress(KeyboardInterrupt), writing(tmp_path, MODEL):
            raise KeyboardInterrupt
        with pytest.raises(ling_edge.LingEdgeError, match="Another ling-edge"), writing(tmp_path, MODEL):
            pass
