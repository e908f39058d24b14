"""Long conversations, drafts and the server, on the CPU.

    python -m benchmarks.daily_use [--work DIR] [turns] [drafts] [http]

They run on full-size tiny with random weights.
"""

import argparse
import time
from array import array
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics as python_manual
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

import ling_edge
from benchmarks.support.cpu_files import Files
from benchmarks.support.peer import WORK, Peer
from benchmarks.support.serving import events, server
from ling_edge.engine import speculation
from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Usage
from ling_edge.engine.speculation import Match
from ling_edge.kernels.cpu.backend import CpuBackend
from ling_edge.model.batch import Rows
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.progress import no_progress
from ling_edge.quant.recipe import Recipe
from ling_edge.runtime.speed import timed_run
from tools.configs import build_config
from tools.random_model import RandomModel

_DRAFT_ROUNDS = 7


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
        state = State.alone(ling.architecture, ling.backend, depth + len(tokens))
        for entries in state.pool.entries.values():
            entries.normal_()
        state.advance(depth)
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


def _race(plain: Engine, drafting: Engine, guesses: Callable[[list[int]], Any]) -> str:
    """The two take turns, a reply at a time. `guesses` makes a patch from the text to come."""
    plain.decoder.drafter = None
    prompt = torch.randint(2000, (512,)).tolist()
    speeds = []
    accepted = drafted = 0
    for seed in range(_DRAFT_ROUNDS):
        sampling = Sampling(1.0, seed=seed, max_tokens=65)
        without, with_drafts = Usage(), Usage()
        reply = list(plain.generate(prompt, sampling, (), without))
        with guesses(prompt + reply):
            assert list(drafting.generate(prompt, sampling, (), with_drafts)) == reply
        speeds.append((with_drafts.decode_speed, without.decode_speed, with_drafts.decode_speed / without.decode_speed))
        accepted += with_drafts.accepted_tokens
        drafted += with_drafts.drafted_tokens
    ours, theirs, ratio = map(median, zip(*speeds, strict=True))
    return f"{ours:.1f} against {theirs:.1f} tokens/s, {ratio:.3f}x; {accepted} of {drafted} accepted"


def speculative_decoding(folder: Path) -> None:
    """Acceptance is forced: the drafter runs, and its answer is then replaced by the known reply or by wrong tokens."""
    look_up = speculation.look_up
    ling = ling_edge.load(folder, "cpu").engine.model
    for name, error in (("always right (target 2.5x)", 0), ("never right (target 0.97x)", 1)):

        def scripted(text: list[int], error: int = error) -> Any:
            def answer(so_far: array) -> Match:
                look_up(so_far)
                return Match(8, tuple(token ^ error for token in (*text[len(so_far) :], *[0] * 7)[:7]))

            return patch.object(speculation, "look_up", answer)

        print(f"Lookup, {name}: {_race(Engine(ling), Engine(ling), scripted)}", flush=True)
    weights = RandomModel(build_config("tiny") | {"num_nextn_predict_layers": 1}, Recipe(), "cpu", mtp=True)
    for name, error in (("always right (target 1.8x)", 0), ("never right (target 0.97x)", 1)):
        plain, drafting = (Engine(Ling(weights, CpuBackend(), mtp=mtp)) for mtp in (False, True))

        def guessed(text: list[int], error: int = error, engine: Engine = drafting) -> Any:
            guess = engine.decoder.passes.guess

            def answer(last: int, start: Rows, *others: Any) -> list[int]:
                return [token ^ error for token in text[start.position + 1 :][: len(guess(last, start, *others))]]

            return patch.object(engine.decoder.passes, "guess", answer)

        print(f"MTP, {name}: {_race(plain, drafting, guessed)}", flush=True)


def http(folder: Path) -> None:
    engine = ling_edge.load(folder, "cpu", drafts=False).engine
    speeds = []
    with server(folder) as (client, _):
        for seed in range(21):
            body = {"prompt": torch.randint(2000, (64,)).tolist(), "max_tokens": 64, "seed": seed, "stream": True}
            with client.stream(
                "POST", "/completions", json=body | {"stream_options": {"include_usage": True}}
            ) as reply:
                arrivals = [(time.perf_counter(), event) for event in events(reply)]
            served = (arrivals[-1][1]["usage"]["completion_tokens"] - 1) / (arrivals[-1][0] - arrivals[0][0])
            time.sleep(0.1)
            direct = timed_run(engine, 64, 63, seed, no_progress).decode_speed
            speeds.append((served, direct, served / direct))
    served, direct, share = map(median, zip(*speeds[1:], strict=True))
    print(f"Streamed over HTTP {served:.1f} tokens/s, in bench's loop {direct:.1f}: {share:.1%} (target 95%)")


def main() -> None:
    cases = {"turns": turns, "drafts": speculative_decoding, "http": http}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(cases))
    parser.add_argument("--work", type=Path, default=WORK)
    options = parser.parse_args()
    if unknown := set(options.cases) - cases.keys():
        parser.error(f"there is no case {min(unknown)}")
    torch.manual_seed(0)
    for name in options.cases:
        cases[name](Files(options.work, Peer(options.work)).folder("tiny", "int4", "int6"))


if __name__ == "__main__":
    main()
