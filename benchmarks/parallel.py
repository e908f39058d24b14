"""Several conversations at once, through HTTP, on full-size tiny with random weights and the CPU.

    python -m benchmarks.parallel [--work DIR] [--rounds 3] [batches] [latency] [prefix] [restart]

`batches` runs llama.cpp's batched benchmark in turn with ours. `restart` times a short request during its long prefill.
"""

import argparse
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import httpx2 as httpx

from benchmarks.support.cpu_files import Files
from benchmarks.support.peer import WORK, Peer
from benchmarks.support.serving import events, server
from ling_edge.kernels.cpu.execution.scheduler import THREADS

COUNTS = (1, 2, 4, 8)
_PROMPT = 16
_NEW = 32
_OVER_ONE = {1: 1.0, 2: 1.5, 4: 2.1, 8: 2.6}  # targets
_OVER_PEER = {1: 2.0, 2: 2.0, 4: 2.5, 8: 2.5}


class Timing(NamedTuple):
    """These are the times at which a request was sent, and at which its first and last pieces arrived."""

    sent: float
    first: float
    last: float
    is_whole: bool  # whether the reply reached its length, as it nearly always does with random weights


def text(length: int) -> list[int]:
    return random.choices(range(1000, 100_000), k=length)


def ask(client: httpx.Client, prompt: list[int], tokens: int) -> Timing:
    """The reply is sampled, since a greedy one would repeat itself."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 1, "seed": prompt[0], "stream": True}
    sent = time.perf_counter()
    with client.stream("POST", "/completions", json=body) as reply:
        pieces = [(time.perf_counter(), event["choices"][0]) for event in events(reply)]
    first = next(arrival for arrival, choice in pieces if choice["text"] or choice["finish_reason"])
    return Timing(sent, first, pieces[-1][0], pieces[-1][1]["finish_reason"] == "length")


def ask_together(client: httpx.Client, prompts: list[list[int]], tokens: int) -> list[Timing]:
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(lambda prompt: ask(client, prompt, tokens), prompts))


def batches(files: Files, peer: Peer, rounds: int) -> None:
    """The prompts are read beforehand, since llama.cpp's benchmark too times the decoding alone."""
    ours: list[list[float]] = []
    theirs = []
    with server(_folder(files), "--no-drafts") as (client, _):
        prompts: list[list[int]] = []
        while missing := max(COUNTS) - len(prompts):
            tried = [text(_PROMPT) for _ in range(missing)]
            prompts += compress(tried, (each.is_whole for each in ask_together(client, tried, _NEW + 1)))
        for _ in range(rounds):
            timings = [ask_together(client, prompts[:count], _NEW + 1) for count in COUNTS]
            seconds = [max(each.last for each in run) - min(each.first for each in run) for run in timings]
            ours.append([count * _NEW / each for count, each in zip(COUNTS, seconds, strict=True)])
            theirs.append(peer.batched_speeds(files.gguf("tiny", "Q4_K_M"), _PROMPT, _NEW, COUNTS, THREADS))
    for place, count in enumerate(COUNTS):
        speed, peer_speed = (median(run[place] for run in runs) for runs in (ours, theirs))
        over_one = median(run[place] / run[0] for run in ours)
        print(
            f"{count} at once: {speed:.1f} tokens/s, {over_one:.2f}x one (target {_OVER_ONE[count]}x); "
            f"llama.cpp {peer_speed:.1f}, so {speed / peer_speed:.2f}x (target {_OVER_PEER[count]}x)"
        )


def latency(files: Files, peer: Peer, rounds: int) -> None:
    def short_seconds() -> float:
        timing = ask(client, text(20), 16)
        return timing.last - timing.sent

    pairs = []
    with server(_folder(files)) as (client, _):
        for _ in range(rounds + 1):
            alone = short_seconds()
            body = {"prompt": text(20), "max_tokens": 10_000, "temperature": 1, "stream": True}
            with client.stream("POST", "/completions", json=body) as long_reply:
                pieces = events(long_reply)
                next(pieces)
                pairs.append((alone, short_seconds()))
    alone, beside = map(median, zip(*pairs[1:], strict=True))
    print(
        f"A 16-token reply: {alone:.2f} s alone, {beside:.2f} s beside a long one: {beside / alone:.2f}x (target 2.5x)"
    )


def prefix(files: Files, peer: Peer, rounds: int) -> None:
    def seconds(requests: int) -> float:
        shared = text(4096)
        timings = ask_together(client, [shared + text(32) for _ in range(requests)], 1)
        return max(each.last for each in timings) - min(each.sent for each in timings)

    with server(_folder(files)) as (client, _):
        ask(client, text(512), 1)
        one = seconds(1)
        four = seconds(4)
    print(
        f"A prefix of 4,096 tokens: {one:.1f} s for one request, {four:.1f} s for four: {four / one:.2f}x (target 1.3x)"
    )


def restart(files: Files, peer: Peer, rounds: int) -> None:
    prompt = text(16384)
    waits = []
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, LING_EDGE_CACHE=cache):
        with server(_folder(files), "--cache-disk", "2GB") as (client, _), ThreadPoolExecutor() as threads:
            long = threads.submit(ask, client, prompt, 1)
            while not long.done():
                timing = ask(client, text(20), 16)
                waits.append(timing.first - timing.sent)
                time.sleep(10)
        print(
            f"First token during a prefill of 16,384: a median of {median(waits):.2f} s "
            f"and at most {max(waits):.2f} s, over {len(waits)} requests (target 1.5 s)"
        )
        stored = list(Path(cache, "prompts").iterdir())
        for name in ("the system's file cache", "the disk"):
            for path in stored if name == "the disk" else ():
                _evict(path)
            with server(_folder(files), "--cache-disk", "2GB") as (client, _):
                timing = ask(client, prompt, 1)
            print(f"Its first token after a restart, from {name}: {timing.first - timing.sent:.2f} s (target 1 s)")
        print(f"It takes {sum(path.stat().st_size for path in stored) / 1e6:.0f} MB.")


def _evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _folder(files: Files) -> Path:
    return files.folder("tiny", "int4", "int6")


def main() -> None:
    cases = {case.__name__: case for case in (batches, latency, prefix, restart)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=cases)
    parser.add_argument("--work", type=Path, default=WORK)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    random.seed(0)
    peer = Peer(options.work)
    for name in options.cases or cases:
        cases[name](Files(options.work, peer), peer, options.rounds)


if __name__ == "__main__":
    main()
