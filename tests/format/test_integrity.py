"""Checksums are remembered only for as long as they are sure to be right."""

import errno
import hashlib
import io
import os
import time
from types import SimpleNamespace

import pytest

from ling_edge.cache_folder import cache_root
from ling_edge.errors import Setback
from ling_edge.format.integrity import fresh_checksums, remembered_checksums
from ling_edge.progress import no_progress
from tests.support.damage import flip_byte


@pytest.fixture
def later(monkeypatch):
    """Puts the clock a minute ahead, so that no file counts as just written."""
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + 60 * 10**9)


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"file-{number}" for number in range(3)]
    for path, size in zip(paths, (3_000_001, 1000, 0), strict=True):
        path.write_bytes(os.urandom(size))
    return paths


def bytes_read(paths, compute=remembered_checksums):
    """Checks the sums too."""
    reports = []
    sums = compute(paths, lambda stage, done, total: reports.append((done, total)))
    assert sums == {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    assert reports == sorted(reports)
    done, total = reports[-1] if reports else (0, 0)
    assert done == total
    return total


def mount_with(monkeypatch, **fields):
    """Makes the file system report these fields of `stat` for every file."""

    def altered(stat):
        def call(*arguments, **options):
            status = stat(*arguments, **options)
            real = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
            return SimpleNamespace(**real | fields)

        return call

    monkeypatch.setattr(os, "stat", altered(os.stat))
    monkeypatch.setattr(os, "fstat", altered(os.fstat))


def sparse_file(path):
    """Hashing it would take many seconds."""
    with path.open("wb") as file:
        file.truncate(50 * 10**9)
    return path


def test_a_file_is_read_once_unless_fresh_sums_are_asked_for(files, later):
    assert bytes_read(files) == 3_001_001
    assert bytes_read(files) == 0
    assert bytes_read(files, fresh_checksums) == 3_001_001


@pytest.mark.parametrize("keep_mtime", [False, True])
def test_a_changed_file_is_read_again(files, later, keep_mtime):
    bytes_read(files)
    time.sleep(0.02)  # a tick of the file system's clock
    flip_byte(files[1], keep_mtime=keep_mtime)
    assert bytes_read(files) == 1000


@pytest.mark.parametrize(("ctime", "read_again"), [(10**9 + 1, 0), (10**9, 1000)])
def test_a_new_device_number_matters_only_where_times_are_coarse(files, later, monkeypatch, ctime, read_again):
    mount_with(monkeypatch, st_ctime_ns=ctime)
    bytes_read(files[1:2])
    mount_with(monkeypatch, st_dev=12345)
    assert bytes_read(files[1:2]) == read_again


def test_a_file_that_gets_anothers_inode_does_not_get_its_sum(tmp_path, monkeypatch):
    paths = [tmp_path / "layer-01", tmp_path / "layer-02"]
    for path in paths:
        path.write_bytes(os.urandom(1000))
    mount_with(monkeypatch, st_ino=2, st_mtime_ns=10**9, st_ctime_ns=10**9)
    assert [bytes_read([path]) for path in paths] == [1000, 1000]


def test_a_link_and_a_renamed_folder_cost_no_reading(tmp_path, later):
    folder = tmp_path / "before"
    folder.mkdir()
    (folder / "blob").write_bytes(b"weights")
    (folder / "link").symlink_to("blob")
    bytes_read([folder / "blob"])
    assert bytes_read([folder.rename(tmp_path / "after") / "link"]) == 0


def test_a_file_that_cannot_be_read_is_named(files, monkeypatch):
    class BadSector(io.FileIO):
        def readinto(self, buffer):
            raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(Setback, match="file-1 cannot be read"):
        patch.setattr(io, "open", lambda path, *arguments, **options: BadSector(path))
        fresh_checksums(files[1:2], no_progress)


def test_a_file_that_was_just_written_is_not_remembered(files, monkeypatch):
    monkeypatch.setattr(time, "time_ns", lambda: files[1].stat().st_ctime_ns + 1000)
    assert [bytes_read(files[1:2]) for _ in range(2)] == [1000, 1000]


@pytest.mark.parametrize("damage", [lambda path: flip_byte(path, 3), lambda path: path.write_bytes(b"\xff")])
def test_a_damaged_cache_is_not_believed(files, later, damage):
    bytes_read(files)
    for entry in (cache_root() / "checksums").iterdir():
        damage(entry)
    assert [bytes_read(files) for _ in range(2)] == [3_001_001, 0]


def test_a_cache_that_cannot_be_written_costs_only_time(files, later):
    cache_root().write_text("a file in the place of the folder")
    assert [bytes_read(files) for _ in range(2)] == [3_001_001, 3_001_001]


def test_a_file_that_changes_while_it_is_read_gets_no_sum(tmp_path):
    path = sparse_file(tmp_path / "large")

    def cut(stage, done, total):
        if done:
            os.truncate(path, 0)

    with pytest.raises(Setback, match="changed while it was being read"):
        remembered_checksums([path], cut)


def test_ctrl_c_stops_the_threads_at_once_and_nothing_is_remembered(tmp_path, later):
    def interrupt(stage, done, total):
        if done:
            raise KeyboardInterrupt

    started = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        remembered_checksums([sparse_file(tmp_path / name) for name in "ab"], interrupt)
    assert time.process_time() - started < 5
    assert not cache_root().exists()
