"""Causes a SIGBUS in each of several ways, each in a process of its own, and prints the exit codes as JSON.

Its arguments are a model folder, which it damages, and a folder for each process's stderr.
"""

import faulthandler
import gc
import json
import mmap
import os
import resource
import signal
import sys
import tempfile
from pathlib import Path

import ling_edge
from ling_edge.format.folder import ModelFolder

MODEL, LOGS = map(Path, sys.argv[1:])


def fault_in_the_hosts_own_file():
    with tempfile.TemporaryFile() as file:
        file.truncate(mmap.PAGESIZE)
        mapped = mmap.mmap(file.fileno(), mmap.PAGESIZE)
        file.truncate(0)
        return mapped[0]


def unrelated():
    with_model = ModelFolder(MODEL)
    fault_in_the_hosts_own_file()
    return with_model


def after_the_model_is_gone():
    """The system maps the host's file at addresses that the model has just given up."""
    ModelFolder(MODEL)
    gc.collect()
    with tempfile.TemporaryFile() as file:
        size = min(path.stat().st_size for path in MODEL.glob("*.safetensors"))
        file.truncate(size)
        mapped = mmap.mmap(file.fileno(), size)
        file.truncate(0)
        return mapped[size // 2]


def with_the_hosts_handler():
    faulthandler.enable()
    unrelated()


def sent():
    with_model = ModelFolder(MODEL)
    os.kill(os.getpid(), signal.SIGBUS)
    return with_model


def truncated():
    model = ling_edge.load(MODEL, "cpu")

    def cut(stage, done, total):
        if done == total:
            os._exit(2)
        os.truncate(MODEL / "layer-01.safetensors", 0)

    model.chat("Count to 10.", progress=cut)


codes = {}
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for case in (unrelated, after_the_model_is_gone, with_the_hosts_handler, sent, truncated):
    child = os.fork()
    if child == 0:
        os.dup2(os.open(LOGS / case.__name__, os.O_CREAT | os.O_WRONLY), sys.stderr.fileno())
        signal.alarm(600)  # a handler that loops must not outlive the test
        case()
        os._exit(0)
    _, status = os.waitpid(child, 0)
    codes[case.__name__] = os.waitstatus_to_exitcode(status)
print(json.dumps(codes))
