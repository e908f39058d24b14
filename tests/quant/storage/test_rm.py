"""`ling-edge list` and `ling-edge rm`."""

import gc
import os
import shutil
import time

import pytest
from rich.filesize import decimal

import ling_edge
from ling_edge.cache_folder import cache_path, cache_root
from ling_edge.progress import no_notices, no_progress
from ling_edge.quant.cache import runnable_folder
from ling_edge.quant.output.folder import JOURNAL, MODEL, writing
from ling_edge.quant.sources.shard_streaming import scratch_folder
from ling_edge.quant.sources.source import locate
from tests.support.command import ling, refused
from tests.support.conversions import start

pytestmark = pytest.mark.usefixtures("hub")  # which also keeps `rm` away from the user's own downloads

NAME = "mini-0123456789abcdef"


@pytest.fixture
def conversion(quantized):
    return shutil.copytree(quantized("miniature"), cache_root() / NAME)


def listed():
    """Returns the rest of each row, by its name."""
    rows = [line.split(maxsplit=1) for line in ling("list").out.splitlines() if "  " in line]
    return {name: rest for name, rest in rows if name != "NAME"}


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_a_conversion_outlives_its_download_and_is_then_deleted_by_name(hub, release, tmp_path):
    commit = hub.publish("org/least", release)
    folder = runnable_folder("org/least", "cpu", no_notices, no_progress, method="fast")
    rows = listed()
    assert rows.keys() == {folder.name, "org/least"}
    assert all(fact in rows[folder.name] for fact in (f"org/least@{commit[:7]} ", "4.5", decimal(size(folder))))

    assert "still runs" in ling("rm", "org/least", "--yes").err
    assert not (tmp_path / "hub" / "models--org--least").exists()
    os.utime(folder, (0, 0))
    hub.downloaded.clear()
    assert start("org/least")[0] == folder
    assert time.time() - folder.stat().st_mtime < 600
    assert not any(name.endswith(".safetensors") for name in hub.downloaded)
    assert listed().keys() == {folder.name}

    assert folder.name in refused("rm", "org/least", "--yes")
    freed = decimal(size(folder))
    assert freed in ling("rm", f"{folder}/", "--yes").out
    assert not folder.exists()
    assert "no conversions" in ling("list").err


@pytest.mark.parametrize("xet", [False, True])
def test_other_repositories_keep_their_files_even_with_the_same_commit(hub, release, tmp_path, xet):
    hub.xet = xet
    assert hub.publish("org/a", release) == hub.publish("org/b", release)
    hub.publish("org/llama", release, {"config.json": b'{"model_type": "llama"}'})
    folders = {name: locate(f"org/{name}").fetch(no_progress) for name in ("a", "b", "llama")}
    gc.collect()
    assert listed().keys() == {"org/a", "org/b"}
    assert "Nothing is kept" in refused("rm", "org/llama", "--yes")
    for gone, kept in (("b", "a"), ("a", "llama")):
        assert ling("rm", f"org/{gone}", "--yes").code == 0
        assert not folders[gone].exists()
        assert all(
            (folders[kept] / path.name).read_bytes() == path.read_bytes() for path in release.glob("*.safetensors")
        )


def test_nothing_is_deleted_without_a_yes(conversion, monkeypatch):
    assert "Add --yes" in refused("rm", NAME, stdin=b"y\n")
    assert "Nothing is kept" in refused("rm", NAME, "slip", "--yes")
    monkeypatch.setattr("ling_edge.cli.remove.can_ask", lambda: True)
    for answer in (False, True):
        assert conversion.exists()
        monkeypatch.setattr("ling_edge.cli.remove.ask", lambda question, answer=answer: answer)
        assert ling("rm", NAME).code == (0 if answer else 1)
    assert not conversion.exists()


def test_a_users_own_folders_and_files_are_never_deleted(conversion, tmp_path):
    own = [shutil.copytree(conversion, path) for path in (cache_root() / "mine", tmp_path / NAME)]
    for name in (*own, "mine", f"../{NAME}", cache_root(), ".", "", "/", "~no-such-user"):
        refused("rm", name, "--yes")
    assert "never deletes your own" in refused("rm", own[1], "--yes")
    (conversion / "notes.txt").touch()
    assert "notes.txt" in refused("rm", NAME, "--yes")
    assert listed().keys() == {NAME}
    assert size(conversion) == size(own[0]) == size(own[1]) > 0


def test_no_link_is_followed_out_of_the_cache(conversion, tmp_path):
    outside = shutil.copytree(conversion, tmp_path / "outside")
    (outside / f"{'a' * 32}.safetensors").write_text("mine")
    before = size(outside)
    moved = "moved-0123456789abcdef"
    for link in (cache_root() / moved, cache_root() / "references", conversion / "variants", conversion / "replaced"):
        link.symlink_to(outside)
    (conversion / "layer-99.safetensors").symlink_to(outside / "ends.safetensors")
    assert listed().keys() == {NAME, moved}
    assert "Only the link goes" in ling("rm", NAME, moved, "--yes").err
    assert not listed()
    assert size(outside) == before


def test_a_model_in_use_is_kept_until_it_is_gone(conversion):
    cache_path("claims", NAME).parent.mkdir()
    cache_path("claims", NAME).with_suffix(".of-a-killed-process").touch()
    model = ling_edge.load(conversion)
    assert listed()[NAME].endswith("in use")
    assert "in use" in refused("rm", NAME, "--yes")
    del model
    gc.collect()
    assert ling("rm", NAME, "--yes").code == 0
    assert not any((cache_root() / "claims").iterdir())


def test_a_conversion_under_way_and_its_download_are_kept_but_a_stopped_one_can_go(hub, release):
    hub.publish("org/least", release)
    source = locate("org/least")
    source.fetch(no_progress)
    out = cache_root() / NAME
    with pytest.raises(KeyboardInterrupt), writing(out, MODEL):
        (out / JOURNAL).touch()
        assert "in use" in refused("rm", NAME, "--yes")
        assert "in use" in refused("rm", "org/least", "--yes")
        raise KeyboardInterrupt
    assert listed()[NAME].endswith("unfinished")
    assert ling("rm", NAME, "--yes").code == 0
    assert not out.exists()


def test_a_damaged_conversion_can_be_deleted(conversion):
    (conversion / "ling-edge.json").write_text("{")
    assert listed()[NAME].endswith("unreadable")
    assert ling("rm", NAME, "--yes").code == 0
    assert not conversion.exists()


def test_references_prompts_and_stray_shards_are_listed_and_freed():
    def fill(folder, name):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(bytes(3000))

    fill(cache_root() / "references", f"{'0' * 32}.safetensors")
    fill(cache_root() / "prompts", f"{'0' * 32}-300.state")
    fill(cache_root() / "prompts", "mine.txt")
    with scratch_folder() as scratch:
        fill(scratch, "model.safetensors")
        assert "in use" in refused("rm", "shards", "--yes")
    fill(scratch, "model.safetensors")  # as a killed run leaves it
    assert [rest.split()[0] for rest in listed().values()] == ["3.0"] * 3
    assert ling("rm", "references", "prompts", "shards", "--yes").out.count("freed 3.0 kB") == 3
    assert not listed()
    assert (cache_root() / "prompts" / "mine.txt").exists()


def test_a_stray_binary_file_among_the_hubs_refs_is_explained_and_stops_no_conversion(hub, release, tmp_path):
    for name in ("refs", "snapshots"):
        (tmp_path / "hub" / "models--org--other" / name).mkdir(parents=True)
    (tmp_path / "hub" / "models--org--other" / "refs" / "._main").write_bytes(b"\xb0\xff")
    assert "._main" in refused("list")
    hub.publish("org/least", release)
    assert runnable_folder("org/least", "cpu", no_notices, no_progress, method="fast").is_dir()
