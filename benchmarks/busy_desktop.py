"""Decode speed with the default threads, with one, and with all of them, while other programs keep cores busy.

    python -m benchmarks.busy_desktop [MODEL] [--rounds N]

Without MODEL it takes full-size tiny with random weights. The three settings take turns, each in a process of its own.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from benchmarks.support.cpu_files import Files
from benchmarks.support.peer import WORK, Peer
from ling_edge.kernels.cpu.execution.cores import thread_count

# It answers each line of its input with the speed of one short reply.
_DECODER = """
import sys, ling_edge
from ling_edge.progress import no_progress
from ling_edge.runtime.speed import timed_run
engine = ling_edge.load(sys.argv[1], "cpu").engine
for seed in sys.stdin:
    print(timed_run(engine, 48, 48, int(seed), no_progress).decode_speed, flush=True)
"""


@contextmanager
def _running(*arguments: str, threads: int | None = None) -> Iterator[subprocess.Popen[str]]:
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)} if threads else None
    command = [sys.executable, "-c", *arguments]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


def _speed(decoder: subprocess.Popen[str], seed: int) -> float:
    assert decoder.stdin and decoder.stdout
    print(seed, file=decoder.stdin, flush=True)
    return float(decoder.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    folder = options.model or Files(WORK, Peer()).folder("tiny", "int4", "int6")
    os.environ.pop("OMP_NUM_THREADS", None)
    cores = thread_count()
    with ExitStack() as stack:
        decoders = [stack.enter_context(_running(_DECODER, str(folder), threads=n)) for n in (None, 1, cores)]
        for decoder in decoders:
            _speed(decoder, 0)
        for busy in (0, 1, 2 * cores):
            with ExitStack() as load:
                for _ in range(busy):
                    load.enter_context(_running("while True: pass"))
                rounds = [[_speed(decoder, seed) for decoder in decoders] for seed in range(options.rounds)]
            speed = median(default for default, _, _ in rounds)
            over_one = median(default / one for default, one, _ in rounds)
            over_all = median(default / fixed for default, _, fixed in rounds)
            ratios = f"{over_one:.3f}x one thread, {over_all:.3f}x {cores} fixed threads"
            print(f"{busy} busy programs: {speed:.1f} tokens/s, {ratios}", flush=True)


if __name__ == "__main__":
    main()
