"""`quantize` into a folder that already holds the source's weights."""

import os
import shutil
import threading

import pytest

from ling_edge import MINIATURE
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import locate
from tests.support.command import ling, refused
from tests.support.conversions import temperature
from tests.support.files import edit_json, fingerprint, flip_bit, weight_files


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(MINIATURE, tmp_path / "under another name")


@pytest.fixture
def out(quantized, tmp_path):
    return shutil.copytree(quantized("miniature"), tmp_path / "out")


def quantize(source, out, report="--no-report"):
    return ling("quantize", source, out, "--method", "fast", report)


def test_a_copy_of_the_source_changes_nothing_not_even_an_edited_card(source, out):
    (out / "README.md").write_text("mine")
    before = fingerprint(out)
    result = quantize(source, out, "--report")
    assert result.code == 0
    assert "already holds this model" in result.err
    assert fingerprint(out) == before


def test_the_small_files_follow_the_source(source, out):
    weights = weight_files(out)
    modes = {path.stat().st_mode for path in out.iterdir()}
    edit_json(source / "generation_config.json", temperature=0.25)
    (source / "tokenizer_config.json").unlink()
    (out / "tokenizer.json").unlink()
    assert "source's tokenizer.json, tokenizer_config.json, generation_config.json" in quantize(source, out).err
    assert temperature(out) == 0.25
    assert not (out / "tokenizer_config.json").exists()
    assert weight_files(out) == weights
    assert {path.stat().st_mode for path in out.iterdir() if path.is_file()} == modes
    assert ling("verify", out).code == 0


@pytest.mark.parametrize("finished_writes", range(3))
def test_an_update_that_is_stopped_is_finished_by_the_next_run(source, out, monkeypatch, finished_writes):
    edit_json(source / "generation_config.json", temperature=0.25)
    edit_json(source / "config.json", eos_token_id=7)
    syncs = []

    def sync(descriptor):
        if len(syncs) == finished_writes:
            raise KeyboardInterrupt
        syncs.append(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        assert quantize(source, out).code
    assert quantize(source, out).code == 0
    assert temperature(out) == 0.25
    assert ling("verify", out).code == 0


def test_the_users_own_edit_is_never_overwritten(source, out):
    edit_json(out / "generation_config.json", temperature=0.5)
    edit_json(source / "config.json", eos_token_id=7)
    before = fingerprint(out)
    assert "generation_config.json is damaged or edited. Move it away" in quantize(source, out).err
    assert fingerprint(out) == before


def test_an_accepted_edit_is_not_lost(source, out):
    edit_json(out / "generation_config.json", temperature=0.5)
    mine = (out / "generation_config.json").read_bytes()
    assert ling("verify", out, "--accept-edits").code == 0
    assert str(out / "replaced") in quantize(source, out).err
    assert [path.read_bytes() for path in (out / "replaced").iterdir()] == [mine]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_model_that_was_calibrated_on_a_pipe_is_not_taken_for_another_pipes(source, out, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    edit_json(out / "ling-edge.json", fingerprint=Recipe(calibration=pipe).fingerprint(locate(source).identity))
    threading.Thread(target=pipe.write_text, args=["Another text."], daemon=True).start()
    assert "already holds a model" in refused("quantize", source, out, "--calibration", pipe)


def test_other_weights_are_not_mistaken_for_these(source, out):
    flip_bit(next(source.glob("*.safetensors")))
    result = quantize(source, out)
    assert result.code == 1
    assert "already holds a model" in result.err
