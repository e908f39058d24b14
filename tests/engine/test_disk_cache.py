"""Prompts outlast the process only when that is asked for, within a budget, and damage costs only time."""

import os
import random
import stat

import pytest
import torch

import ling_edge
from ling_edge.cache_folder import cache_root
from ling_edge.engine.cache.disk import DiskCache
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Extras, Usage
from tests.engine.fake_runner import FakeRunner

TEXT = list(range(2500))
FULL_DISK = OSError(28, "No space left on device")


@pytest.fixture
def restart(tmp_path):
    """Returns a function that answers a prompt in a new process, and returns how much of it was reused."""

    def answer(prompt, budget=10**6, model="a model", **extras):
        runner = FakeRunner()
        runner.memory.disk = DiskCache(tmp_path / "prompts", budget, runner.pool, model)
        sequence = runner.add(prompt, 3, **extras)
        runner.finish()
        assert sequence.finish
        return sequence.cached_length

    return answer


def files(tmp_path):
    return sorted((tmp_path / "prompts").iterdir())


def test_a_prompt_its_preamble_and_most_of_a_document_are_found_again(restart):
    assert restart(TEXT, boundaries=[300]) == 0
    assert restart(TEXT) == restart([*TEXT, 7]) == 2500
    assert restart([*TEXT[:300], 7]) == 300
    assert restart([*TEXT[:2400], 7]) > 1000


def test_another_model_or_salt_finds_nothing(restart):
    restart(TEXT)
    assert restart(TEXT, model="another") == restart(TEXT, cache_salt="salt") == 0


def test_short_prompts_and_turns_write_nothing_and_a_long_turn_only_its_own_pages(restart, tmp_path):
    restart(TEXT[:200])
    assert not files(tmp_path)
    restart(TEXT)
    before = {path: path.stat().st_ino for path in files(tmp_path)}
    restart(TEXT + [7] * 500)
    assert files(tmp_path) == list(before)
    restart(TEXT + [7] * 1100)
    assert len(files(tmp_path)) > len(before)
    assert before == {path: path.stat().st_ino for path in before}


@pytest.mark.parametrize("damage", ["flip", "cut", "lengthen", "delete", "swap"])
@pytest.mark.parametrize("suffix", [".page", ".prompt"])
def test_a_damaged_file_is_never_used_and_is_written_again(restart, tmp_path, suffix, damage):
    """The runner checks every entry and state that it is given."""
    restart(TEXT)
    path = random.Random(0).choice([each for each in files(tmp_path) if each.suffix == suffix])
    data = path.read_bytes()
    other = next(each for each in files(tmp_path) if each != path).read_bytes()
    damaged = {"flip": bytes([data[0] ^ 1]) + data[1:], "cut": data[:-9], "lengthen": data + b"\0", "swap": other}
    if damage == "delete":
        path.unlink()
    else:
        path.write_bytes(damaged[damage])
    assert restart(TEXT) < 2500
    assert restart(TEXT) == 2500


def test_the_least_recently_used_go_and_nothing_else_does(restart, tmp_path):
    first, second, third = ([number] * 1100 for number in range(3))
    restart(first)
    budget = int(2.5 * sum(path.stat().st_size for path in files(tmp_path)))
    (tmp_path / "prompts" / "notes.txt").touch()
    for age, prompt in ((2, second), (1, first), (0, third)):
        restart(prompt, budget)
        assert sum(path.stat().st_size for path in files(tmp_path)) <= budget
        for path in files(tmp_path):  # the file system's clock is coarse
            os.utime(path, (path.stat().st_mtime - age,) * 2)
    assert [restart(prompt, budget) for prompt in (first, third, second)] == [1100, 1100, 0]
    restart(first, budget=0)
    assert [path.name for path in files(tmp_path)] == ["notes.txt"]


def test_a_full_disk_is_mentioned_once_and_fails_no_reply(restart, monkeypatch, caplog):
    def refuse(*_):
        raise FULL_DISK

    monkeypatch.setattr("tempfile.mkstemp", refuse)
    restart(TEXT)
    assert caplog.text.count("No space left") == 1


def test_a_real_model_gives_the_same_reply_from_private_files_and_writes_none_unasked(quantized):
    def reply(dense="int8", **options):
        engine = ling_edge.load(quantized("miniature", dense=dense), **options).engine
        usage = Usage()
        sampling = Sampling(2.0, seed=1, max_tokens=20)
        tokens = list(engine.generate(range(330), sampling, (), usage, extras=Extras(boundaries=[320])))
        return tokens, usage.cached_tokens

    folder = cache_root() / "prompts"
    tokens, _ = reply()
    assert not folder.exists()
    assert [reply(cache_disk=10**8) for _ in range(2)] == [(tokens, 0), (tokens, 320)]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}
    assert reply(dense="int6", cache_disk=10**8)[1] == 0


def test_a_preamble_that_ram_has_served_all_day_is_still_on_disk(restart, tmp_path):
    preamble = TEXT[:1300]
    runner = FakeRunner()
    runner.memory.disk = DiskCache(tmp_path / "prompts", 40_000, runner.pool, "a model")
    for number in range(8):
        runner.add(preamble + [number] * 1100, 1, boundaries=[len(preamble)])
        runner.finish()
        for path in files(tmp_path):  # the file system's clock is coarse
            os.utime(path, (path.stat().st_mtime - 1,) * 2)
    assert restart([*preamble, 9]) == len(preamble)


def test_prompts_are_kept_again_after_the_folder_was_deleted(restart, tmp_path):
    runner = FakeRunner()
    runner.memory.disk = DiskCache(tmp_path / "prompts", 10**6, runner.pool, "a model")
    (tmp_path / "prompts").rmdir()
    runner.add(TEXT, 1)
    runner.finish()
    assert stat.S_IMODE((tmp_path / "prompts").stat().st_mode) == 0o700
    assert restart(TEXT) == len(TEXT)


def test_no_file_holds_what_the_pool_held_before(quantized):
    engine = ling_edge.load(quantized("short-flash"), "cpu", cache_disk=10**8).engine
    stale = torch.tensor([1.2345678])
    for entries in engine.pool.entries.values():
        entries[:2048] = stale
    list(engine.generate(range(1030), Sampling(max_tokens=1), (), Usage()))
    written = [path.read_bytes() for path in (cache_root() / "prompts").iterdir()]
    assert engine.pool.mtp and written
    assert not any(2 * stale.numpy().tobytes() in data for data in written)
