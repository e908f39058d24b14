"""A damaged model is refused by everything that runs it, and a harmless or deliberate edit is not."""

import codecs
import json
import shutil
import time

import pytest

import ling_edge
from ling_edge import DamagedModel
from ling_edge.cache_folder import cache_root
from ling_edge.format.folder import ModelFolder
from ling_edge.progress import no_notices, no_progress
from ling_edge.quant.convert import quantize
from ling_edge.quant.output.reuse import with_small_files
from ling_edge.quant.output.small_files import SmallFiles
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import locate
from tests.support.command import ling, refused
from tests.support.damage import flip_byte, zero_second_half
from tests.support.files import edit_json, fingerprint

DAMAGE = {
    "ends.safetensors is damaged": lambda model: zero_second_half(model / "ends.safetensors"),
    "layer-01.safetensors is damaged": lambda model: flip_byte(model / "layer-01.safetensors", keep_mtime=True),
    "layer-02.safetensors is missing": lambda model: (model / "layer-02.safetensors").unlink(),
    "config.json is damaged or edited": lambda model: edit_json(model / "config.json", rms_norm_eps=0.5),
    "tokenizer.json is damaged or edited": lambda model: flip_byte(model / "tokenizer.json", 5000),
    "tokenizer_config.json is missing": lambda model: (model / "tokenizer_config.json").unlink(),
    "special_tokens_map.json is not listed": lambda model: (model / "special_tokens_map.json").write_text("{}"),
}
SAVED_ANEW = {
    "crlf": lambda path, data: data.replace(b"\n", b"\r\n"),
    "bom": lambda path, data: codecs.BOM_UTF8 + data,
    "final newline": lambda path, data: data.removesuffix(b"\n") if data.endswith(b"\n") else data + b"\n",
    "tabs": lambda path, data: json.dumps(json.loads(data), indent="\t").encode() if path.suffix == ".json" else data,
}


@pytest.fixture
def model(quantized, tmp_path):
    """It is portable, so that `export` has no other reason to refuse it."""
    return shutil.copytree(quantized("miniature", dense="bf16", portable=True), tmp_path / "my model")


def stages_of_loading(model):
    stages = set()
    ling_edge.load(model, "cpu", progress=lambda stage, done, total: stages.add(stage))
    return stages


def test_only_the_first_start_reads_the_files_and_verify_always_does(model):
    shutil.rmtree(cache_root(), ignore_errors=True)  # making the model may have left sums there
    time.sleep(0.03)  # files that were just written are not remembered
    assert "Checking the files" in stages_of_loading(model)
    assert "Checking the files" not in stages_of_loading(model)
    entries = list((cache_root() / "checksums").iterdir())
    written = [entry.stat().st_mtime_ns for entry in entries]
    time.sleep(0.03)
    assert "match their checksums" in ling("verify", model).out
    assert all(entry.stat().st_mtime_ns > before for entry, before in zip(entries, written, strict=True))


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_after_a_good_start_is_refused(model, message):
    time.sleep(0.03)
    ModelFolder(model).verify(no_notices, no_progress)
    DAMAGE[message](model)
    with pytest.raises(DamagedModel, match=message):
        ling_edge.load(model, "cpu")


@pytest.mark.parametrize("command", ["chat", "serve", "bench", "eval", "doctor", "export", "verify"])
def test_every_command_refuses_it(model, tmp_path, command):
    more = {
        "chat": ["--prompt", "Hello"],
        "serve": ["--port", 0],
        "eval": ["--reference", ling_edge.MINIATURE],
        "export": [tmp_path / "out"],
    }
    flip_byte(model / "ends.safetensors")
    result = ling(command, model, *more.get(command, []))
    assert result.code == 1 and "ends.safetensors is damaged" in result.err
    assert "--accept-edits" not in result.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("change", SAVED_ANEW)
def test_text_files_that_an_editor_or_git_has_saved_load_without_a_word(model, change):
    for path in [*model.glob("*.json"), model / "chat_template.jinja"]:
        path.write_bytes(SAVED_ANEW[change](path, path.read_bytes()))
    notices = []
    loaded = ling_edge.load(model, "cpu", context=256, notify=notices.append)
    assert loaded.chat("What is 2 + 3?", think=False, temperature=0).content == "2 + 3 = 5."
    assert notices == []
    assert ling("verify", model).code == 0


def test_edited_settings_load_with_a_notice_until_they_are_accepted(model):
    edit_json(model / "generation_config.json", temperature=0.25)
    with (model / "chat_template.jinja").open("a") as template:
        template.write("{# mine #}")
    notices = []
    assert ling_edge.load(model, "cpu", context=256, notify=notices.append).files.sampling.temperature == 0.25
    assert sorted(notice.split()[0] for notice in notices) == ["chat_template.jinja", "generation_config.json"]
    assert ling("verify", model).code == 1
    assert ling("verify", model, "--accept-edits").code == 0
    ModelFolder(model).verify(pytest.fail, no_progress)


def test_a_deliberate_edit_is_accepted_and_changes_only_the_checksums(model):
    manifest = model / "ling-edge.json"
    before = json.loads(manifest.read_text())
    mode = manifest.stat().st_mode
    edit_json(model / "config.json", max_position_embeddings=300)
    (model / "generation_config.json").unlink()
    assert f"verify '{model}' --accept-edits" in refused("chat", model, "--prompt", "Hello")
    assert "config.json, generation_config.json" in ling("verify", model, "--accept-edits").out
    assert ling_edge.load(model, "cpu", notify=pytest.fail).context == 300
    assert json.loads(manifest.read_text()) | {"checksums": None} == before | {"checksums": None}
    assert manifest.stat().st_mode == mode


def test_accepting_edits_in_a_folder_of_links_leaves_the_original_alone(model, tmp_path):
    linked = tmp_path / "linked"
    linked.mkdir()
    shutil.copy(model / "config.json", linked)
    for path in model.iterdir():
        if path.name != "config.json":
            (linked / path.name).symlink_to(path)
    edit_json(linked / "config.json", max_position_embeddings=300)
    before = fingerprint(model)
    assert ling("verify", linked, "--accept-edits").code == 0
    assert fingerprint(model) == before
    assert ling("verify", linked).code == 0


@pytest.mark.parametrize("name", ["ends.safetensors", "tokenizer.json", "config.json"])
def test_weights_and_files_that_do_not_load_are_never_accepted(model, name):
    edit_json(model / "generation_config.json", temperature=0.25)
    zero_second_half(model / name)
    before = fingerprint(model)
    result = ling("verify", model, "--accept-edits")
    assert result.code == 1 and name in result.err
    assert fingerprint(model) == before


@pytest.mark.parametrize("variant", [False, True])
def test_the_remedy_for_a_conversion_in_the_cache_is_to_delete_it(tmp_path, variant):
    source = shutil.copytree(ling_edge.MINIATURE, tmp_path / "source")
    conversion = cache_root() / "source-0123"
    quantize(locate(source), conversion, Recipe(method="fast"))
    folder = conversion
    if variant:
        edit_json(source / "generation_config.json", temperature=0.25)
        folder = with_small_files(conversion, SmallFiles.fetch(locate(source)), "source", "source")
        assert folder != conversion
    flip_byte(conversion / "ends.safetensors")
    assert f"Delete {conversion}, and the next run" in refused("chat", folder, "--prompt", "Hello")


def test_the_remedy_for_a_hub_snapshot_is_to_delete_the_blob(quantized, tmp_path):
    repository = tmp_path / "models--owner--name"
    blobs = shutil.copytree(quantized("miniature"), repository / "blobs")
    snapshot = repository / "snapshots" / "0123"
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    flip_byte(blobs / "ends.safetensors")
    assert f"Delete {blobs / 'ends.safetensors'}, and" in refused("chat", snapshot, "--prompt", "Hello")
