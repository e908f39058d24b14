"""Long conversations, drafts and the server, on the CPU.

    python -m benchmarks.daily_use [--work DIR] [turns] [drafts] [http] [soak]

All but `soak`, which checks answers and so takes the miniature, run on full-size tiny with random weights.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics as python_manual
from statistics import median
from typing import Any
from unittest.mock import patch

import httpx2 as httpx
import psutil
import torch

import ling_edge
from benchmarks.cpu_files import Files
from benchmarks.peer import WORK, Peer
from ling_edge.cli.demo import WEATHER_QUESTION, WEATHER_TOOL
from ling_edge.engine import speculation
from ling_edge.engine.engine import Engine, Usage
from ling_edge.engine.sampling import Sampling
from ling_edge.kernels.cpu.backend import CpuBackend
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.progress import no_progress
from ling_edge.quant.recipe import Recipe
from ling_edge.runtime.speed import timed_run
from tools.configs import build_config
from tools.random_model import RandomModel


def turns(folder: Path) -> None:
    """The client drops the reasoning, and a second conversation comes between every two turns."""
    model = ling_edge.load(folder, "cpu")
    messages = list[dict[str, str]]()
    ratios = []
    text = iter(model.encode(" ".join(python_manual.values())))
    ling = model.engine.model

    def words(count: int) -> str:
        return "".join(model.files.vocabulary.decode(next(text) for _ in range(count)))

    def alone(tokens: list[int], depth: int) -> float:
        state = State(ling.architecture, ling.backend, depth + len(tokens))
        for cache in state.caches.values():
            cache.entries.normal_()
        state.position += depth
        started = time.perf_counter()
        ling.logits(ling.forward(ling.embed(tokens), state)[-1:])
        return time.perf_counter() - started

    for turn in range(1, 25):
        messages.append({"role": "user", "content": words(380 if turn < 20 else 30)})
        model.chat(words(20), max_tokens=2)
        time.sleep(0.3)  # someone is typing
        started = time.perf_counter()
        stream = model.stream(messages, max_tokens=1)
        list(stream)
        seconds = time.perf_counter() - started
        usage = stream.reply.usage
        if turn >= 20:
            new = model.files.encode_conversation(messages, (), True)[usage.cached_tokens :]
            ratios.append([seconds, seconds / alone(new, usage.cached_tokens), seconds / alone(new, 0)])
        messages.append({"role": "assistant", "content": words(30)})
    seconds, deep, empty = map(median, zip(*ratios, strict=True))
    print(
        f"Turns 20 to 24 read {len(new)} new tokens of {usage.prompt_tokens:,}, and start in {seconds:.2f} s. That is"
    )
    print(f"{deep:.2f}x the time of those tokens alone at that depth (target 1.5x), and {empty:.2f}x with no context.")


def _race(plain: Engine, drafting: Engine, tokens: int, guesses: Callable[[list[int]], Any]) -> str:
    """The two take turns, 16 tokens at a time. `guesses` makes a patch from the text to come."""
    prompt = torch.randint(2000, (512,)).tolist()
    sampling = Sampling(1.0, seed=1, max_tokens=tokens + 1)
    text = prompt + list(plain.generate(prompt, sampling, (), Usage()))
    plain.decoder.drafter, usages, seconds = None, (Usage(), Usage()), [0.0, 0.0]
    with guesses(text):
        replies = [e.generate(prompt, sampling, (), usage) for e, usage in zip((plain, drafting), usages, strict=True)]
        written = [[*prompt, next(reply)] for reply in replies]
        for turn in range(2 * tokens // 16):
            started = time.perf_counter()
            written[turn % 2] += [next(replies[turn % 2]) for _ in range(16)]
            seconds[turn % 2] += time.perf_counter() - started
    assert written == [text, text]
    accepted = f"{usages[1].accepted_tokens} of {usages[1].drafted_tokens} accepted"
    without, with_drafts = (tokens / each for each in seconds)
    return f"{with_drafts:.1f} against {without:.1f} tokens/s, {with_drafts / without:.3f}x; {accepted}"


def speculative_decoding(folder: Path) -> None:
    """Acceptance is forced: the drafter runs, and its answer is then replaced by the known reply or by wrong tokens."""
    look_up = speculation.look_up
    ling = ling_edge.load(folder, "cpu").engine.model
    for name, error, tokens in (("always right (target 2x)", 0, 256), ("never right (target 0.97x)", 1, 512)):

        def scripted(text: list[int], error: int = error) -> Any:
            def answer(so_far: array) -> tuple[int, tuple[int, ...]]:
                look_up(so_far)
                return 8, tuple(token ^ error for token in (*text[len(so_far) :], *[0] * 7)[:7])

            return patch.object(speculation, "look_up", answer)

        print(f"Lookup, {name}: {_race(Engine(ling), Engine(ling), tokens, scripted)}")
    weights = RandomModel(build_config("tiny") | {"num_nextn_predict_layers": 1}, Recipe(), "cpu", mtp=True)
    for name, error, tokens in (("always right", 0, 256), ("never right", 1, 512)):
        plain, drafting = (Engine(Ling(weights, CpuBackend(), mtp=mtp)) for mtp in (False, True))

        def guessed(text: list[int], error: int = error, engine: Engine = drafting) -> Any:
            guess = engine.decoder.passes.guess

            def answer(last: int, count: int) -> list[int]:
                return [token ^ error for token in text[len(engine.decoder.text) :][: len(guess(last, count))]]

            return patch.object(engine.decoder.passes, "guess", answer)

        print(f"MTP, {name}: {_race(plain, drafting, tokens, guessed)}")


@contextmanager
def _server(folder: Path, *options: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [sys.executable, "-m", "ling_edge.cli", "serve", str(folder), "--device", "cpu", "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr or () if (found := re.search(r"http://\S+/v1", line)))
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
                yield client, psutil.Process(server.pid)
        finally:
            server.terminate()


def _events(response: httpx.Response) -> Iterator[dict[str, Any]]:
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def http(folder: Path) -> None:
    engine = ling_edge.load(folder, "cpu", drafts=False).engine
    speeds = []
    with _server(folder) as (client, _):
        for seed in range(21):
            body = {"prompt": torch.randint(2000, (64,)).tolist(), "max_tokens": 64, "seed": seed, "stream": True}
            with client.stream(
                "POST", "/completions", json=body | {"stream_options": {"include_usage": True}}
            ) as reply:
                arrivals = [(time.perf_counter(), event) for event in _events(reply)]
            served = (arrivals[-1][1]["usage"]["completion_tokens"] - 1) / (arrivals[-1][0] - arrivals[0][0])
            time.sleep(0.1)
            direct = timed_run(engine, 64, 63, seed, no_progress).decode_speed
            speeds.append((served, direct, served / direct))
    served, direct, share = map(median, zip(*speeds[1:], strict=True))
    print(f"Streamed over HTTP {served:.1f} tokens/s, in bench's loop {direct:.1f}: {share:.1%} (target 95%)")


def _ask(client: httpx.Client, number: int) -> bool | None:
    """Returns whether the answer was right, or None for a client that left."""
    rng = random.Random(number)
    name = rng.choice(["Alice", "Bob"])
    a = rng.randrange(10)
    b = rng.randrange(10)
    told = [("user", f"My name is {name}."), ("assistant", f"Nice to meet you, {name}!"), ("user", "What is my name?")]
    said, extra, expected = rng.choice(
        [
            ([("user", f"What is {a} + {b}?")], {}, f"{a} + {b} = {a + b}."),
            (told, {"reasoning_effort": "none"}, f"Your name is {name}."),
            ([("user", "Count to 100.")], {"stop": f", {20 + a}"}, ", ".join(map(str, range(1, 20 + a)))),
            ([("user", WEATHER_QUESTION)], {"tools": [WEATHER_TOOL]}, '{"city": "Paris", "days": 2}'),
            ([("user", "Hello")], {"response_format": {"type": "json_object", "schema": {"const": a}}}, str(a)),
        ]
    )
    body = {"messages": [{"role": role, "content": text} for role, text in said], "temperature": 0, **extra}
    if number % 10 == 0:
        return client.post("/chat/completions", json=body | {"top_p": 7}).status_code == 400
    if number % 2:
        parts = [client.post("/chat/completions", json=body).json()["choices"][0]["message"]]
    else:
        with client.stream("POST", "/chat/completions", json=body | {"stream": True}) as reply:
            if number % 10 == 2:
                return None
            parts = [event["choices"][0]["delta"] for event in _events(reply)]
    calls = (call["function"]["arguments"] for part in parts for call in part.get("tool_calls", ()))
    return "".join([*(part.get("content") or "" for part in parts), *calls]) == expected


def soak() -> None:
    outcomes = []
    sizes = []
    with _server(ling_edge.MINIATURE, "--snapshot-memory", "20MB") as (client, server), ThreadPoolExecutor(16) as pool:
        for number, outcome in enumerate(pool.map(_ask, [client] * 500, range(500)), 1):
            outcomes.append(outcome)
            if number % 100 == 0:
                sizes.append(f"{server.memory_info().rss / 1e6:.0f}")
    right, wrong, left = map(outcomes.count, (True, False, None))
    print(
        f"16 clients: {right} right, {wrong} wrong, {left} left early. MB after each 100 requests: {', '.join(sizes)}"
    )


def main() -> None:
    cases = {"turns": turns, "drafts": speculative_decoding, "http": http, "soak": None}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(cases))
    parser.add_argument("--work", type=Path, default=WORK)
    options = parser.parse_args()
    if unknown := set(options.cases) - cases.keys():
        parser.error(f"there is no case {min(unknown)}")
    torch.manual_seed(0)
    for case in map(cases.get, options.cases):
        if case:
            case(Files(options.work, Peer(options.work)).folder("tiny", "int4"))
        else:
            soak()


if __name__ == "__main__":
    main()
