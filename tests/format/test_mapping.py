"""A weight file that changes under a running model ends in a message, never in wrong text or a bare signal."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import ling_edge
from ling_edge import DamagedModel
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Extras, Usage
from tests.support.damage import flip_byte
from tests.support.files import edit_json
from tests.support.waiting import wait_for


def replace_by_rename(path):
    other = path.with_name("other")
    other.write_bytes(b"something else")
    other.replace(path)


def restore_times(path):
    """A backup does this after reading a file. It alters only the ctime."""
    status = path.stat()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


HARMLESS = {
    "backup": restore_times,
    "the same mode again": lambda path: path.chmod(path.stat().st_mode),
    "replace": replace_by_rename,
    "delete": Path.unlink,
    "rename": lambda path: path.rename(path.with_name("backup")),
    "chmod": lambda path: path.chmod(0o400),
    "link": lambda path: path.with_name("link").hardlink_to(path),
}


@pytest.fixture
def path(quantized, tmp_path):
    folder = shutil.copytree(quantized("miniature"), tmp_path / "model")
    time.sleep(0.02)  # so that a write gets other times than the copy did
    return folder / "layer-01.safetensors"


def answer(model):
    return model.chat("What is 2 + 3?", think=False, temperature=0).content


@pytest.mark.parametrize("keep_mtime", [False, True])
def test_an_overwrite_between_turns_stops_this_and_every_later_one(path, keep_mtime):
    model = ling_edge.load(path.parent, "cpu")
    flip_byte(path, keep_mtime=keep_mtime)
    with pytest.raises(DamagedModel, match=r"layer-01\.safetensors was overwritten"):
        next(iter(model.stream("Hello")))
    flip_byte(path)
    for use in (answer, lambda model: model.logits([1, 2])):
        with pytest.raises(DamagedModel):
            use(model)


@pytest.mark.parametrize("pause", [0, 1])
def test_an_overwrite_during_a_reply_is_found_within_a_second_and_at_the_end(path, pause):
    engine = ling_edge.load(path.parent, "cpu").engine
    sampling = Sampling(0, max_tokens=2 + 100 * pause)
    tokens = engine.generate([1, 2, 3], sampling, (), Usage(), extras=Extras(lead=1))
    wait_for(lambda: any(each.paused for each in engine.scheduler.running))
    flip_byte(path)
    time.sleep(pause)
    next(tokens)  # which was drawn before
    with pytest.raises(DamagedModel):
        next(tokens)


def test_an_overwrite_during_the_start_is_found(path):
    def overwrite(stage, done, total):
        if stage == "Loading layers" and done == 1:
            flip_byte(path)

    with pytest.raises(DamagedModel):
        ling_edge.load(path.parent, "cpu", progress=overwrite)


@pytest.mark.parametrize("change", HARMLESS)
def test_changes_that_leave_the_mapping_sound_are_no_fault_even_without_checksums(path, change):
    edit_json(path.with_name("ling-edge.json"), checksums={})
    model = ling_edge.load(path.parent, "cpu")
    HARMLESS[change](path)
    assert answer(model) == "2 + 3 = 5."


def test_an_overwrite_is_found_without_checksums(path):
    edit_json(path.with_name("ling-edge.json"), checksums={})
    model = ling_edge.load(path.parent, "cpu")
    flip_byte(path)
    with pytest.raises(DamagedModel):
        answer(model)


def test_a_file_that_a_network_file_system_has_dropped_gives_the_message(path, monkeypatch):
    def stale(descriptor):
        raise OSError(errno.ESTALE, "Stale file handle")

    model = ling_edge.load(path.parent, "cpu")
    with monkeypatch.context() as patch, pytest.raises(DamagedModel, match="became unreadable"):
        patch.setattr(os, "fstat", stale)
        answer(model)


def test_the_checksum_tells_a_touch_from_a_write(path):
    model = ling_edge.load(path.parent, "cpu")
    os.utime(path)
    assert answer(model) == "2 + 3 = 5."


@pytest.mark.skipif(sys.platform != "linux", reason="the handler is for Linux")
def test_a_truncated_file_gives_a_message_and_other_bus_errors_stay_what_they_are(path, tmp_path):
    command = [sys.executable, "-m", "tests.support.bus_errors", path.parent, tmp_path]
    codes = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    message = (tmp_path / "truncated").read_text()
    assert codes.pop("truncated") == 1
    assert message.count("Error:") == 1 and f"Error: {path} was overwritten" in message
    assert set(codes.values()) == {-signal.SIGBUS}
    assert "Fatal Python error: Bus error" in (tmp_path / "with_the_hosts_handler").read_text()
    assert not any("overwritten" in (tmp_path / case).read_text() for case in codes)
