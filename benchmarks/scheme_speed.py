"""What each scheme does to speed, on random weights at full size: one ratio for each target, beside its limit.

    python -m benchmarks.scheme_speed [tiny|flash] [--layers N] [--device auto|cpu|cuda] [--avx2] [--cases CASE ...]

A case's two models are held at once and take turns, token by token. The case `peer` takes turns with llama.cpp, which
its first run builds (see cpu_peer.py). Decode is limited by the bytes that a token reads, and prefill by arithmetic.
"""

import argparse
import gc
import math
import os
import sys
import time
from collections.abc import Sequence
from itertools import cycle, product
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.support.cpu_files import Files
from benchmarks.support.peer import AVX2, WORK, Peer
from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Extras, Usage
from ling_edge.format.schemes import INT4, INT5, INT6, INT8, ROTATED, TRELLISES
from ling_edge.format.tensors import Kind, expert_tensors
from ling_edge.format.weights import Weights
from ling_edge.kernels.interface import Backend
from ling_edge.model.ling import Ling
from ling_edge.progress import no_progress
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.rounding.matrices import round_matrix
from ling_edge.runtime.devices import open_backend
from ling_edge.runtime.hardware import best_seconds, read_bandwidth
from ling_edge.runtime.speed import head_share_read, weight_bytes_per_token
from tools.configs import Config, build_config
from tools.random_model import RandomModel

PROMPT = 512
NEW_TOKENS = 32
PHASES = "prefill", "decode"
_EXPERT_BYTES = 500_000_000  # Layers share experts once they have taken this much, which is far beyond any cache.


class Case(NamedTuple):
    """A case is a recipe, what it is compared with, and the ratios that it should reach."""

    title: str
    recipe: Recipe
    baseline: Recipe | tuple[str, str]  # or llama.cpp's types for the experts and for the other matrices
    targets: dict[str, float]


_INT8 = Recipe(ROTATED, INT8)
_THREE_BITS = Recipe(TRELLISES[3], INT5)
CASES = {
    "rotation": Case("rotated int4 experts against symmetric ones", _INT8, Recipe(INT4, INT8, from_int4=True), {}),
    "int6": Case("int6 dense weights against int8", Recipe(ROTATED, INT6), _INT8, {"prefill": 1, "decode": 1.15}),
    "int5": Case("int5 dense weights against int8", Recipe(ROTATED, INT5), _INT8, {}),
    "int4": Case("rotated int4 dense weights against int8", Recipe(ROTATED, ROTATED), _INT8, {"decode": 1.4}),
    "3-bit": Case("3-bit experts against int4", _THREE_BITS, Recipe(ROTATED, INT5), {"prefill": 1, "decode": 1}),
    "peer": Case(
        "3-bit experts and int5 against llama.cpp's IQ3_XXS and Q5_K",
        _THREE_BITS,
        ("IQ3_XXS", "Q5_K"),
        {"prefill": 3, "decode": 1.5},
    ),
}


def random_weights(config: Config, recipe: Recipe, device: str, beside: Weights | None = None) -> Weights:
    weights = RandomModel(config, recipe, device, one_expert=True, beside=beside)
    names = list(expert_tensors(weights.architecture).values())
    own = names[: math.ceil(_EXPERT_BYTES / weights.size(names[0]))]
    weights.tensors.update(zip(names, cycle([weights.tensors[name].contiguous() for name in own])))
    return weights


def start(weights: Weights, backend: Backend) -> Engine:
    engine = Engine(Ling(weights, backend), 2 * PROMPT)
    engine.model.pin_embedding()
    engine.decoder.drafter = None
    one_round([engine], new=3)  # a warm-up, as llama.cpp has
    return engine


def one_round(engines: Sequence[Engine], new: int = NEW_TOKENS) -> Tensor:
    """Returns the seconds [engines, new] for each token of a reply. The engines take turns, token by token."""
    model = engines[0].model
    seconds = torch.empty(len(engines), new)
    prompt = torch.randint(model.architecture.vocabulary, (PROMPT,)).tolist()
    usages = [Usage() for _ in engines]
    replies = []
    for engine, usage in zip(engines, usages, strict=True):
        # With a lead of 1, an engine computes a token only when the last has been taken.
        replies.append(engine.generate(prompt, Sampling(max_tokens=new), (), usage, extras=Extras(lead=1)))
        wait_until_idle(engine)
    for token, (number, reply) in product(range(1, new), enumerate(replies)):
        started = time.perf_counter()
        next(reply)
        wait_until_idle(engines[number])
        seconds[number, token] = time.perf_counter() - started
    seconds[:, 0] = torch.tensor([usage.prefill_seconds for usage in usages])
    return seconds


def wait_until_idle(engine: Engine) -> None:
    while engine.call(lambda: any(not each.paused for each in engine.scheduler.running + engine.scheduler.waiting)):
        pass


def speeds(seconds: Tensor) -> dict[str, Tensor]:
    """Turns seconds [engines, rounds, new] into each phase's tokens a second [engines, samples]."""
    return {"prefill": PROMPT / seconds[:, :, 0], "decode": 1 / seconds[:, :, 1:].flatten(1)}


def products_per_token(weights: Weights) -> int:
    """Counts a prompt token's multiplications by weights. Only the last token goes through the head."""
    total = 0
    for name in weights.schemes.keys() - {"head"}:
        stored = weights.stored[name]
        if stored.kind is Kind.EXPERTS:
            total += 3 * weights.architecture.experts_per_token * math.prod(stored.shape[1:])
        else:
            total += math.prod(stored.shape)
    return total


def product_rate(backend: Backend) -> float:
    """Measures multiplications a second in a plain int8 product, about the most that a prefill could reach."""
    size = 2048
    matrix = round_matrix(torch.randn(size, size, device=backend.device), INT8)
    x = torch.randn(PROMPT, size, device=backend.device)
    return PROMPT * size * size / best_seconds(lambda: backend.linear(x, matrix), backend.device)


def run(case: Case, model: str, config: Config, backend: Backend, rounds: int) -> None:
    device = backend.device
    models = [random_weights(config, case.recipe, device.type)]
    if isinstance(case.baseline, Recipe):
        models.append(random_weights(config, case.baseline, device.type, beside=models[0]))
    engines = [start(weights, backend) for weights in models]
    seconds = []
    peer_speeds = []
    bandwidths = []
    for _ in range(rounds):
        if not isinstance(case.baseline, Recipe):
            peer_speeds.append(peer_round(model, config, case.baseline))
        seconds.append(one_round(engines))
        bandwidths.append(read_bandwidth(device))
    by_phase = speeds(torch.stack(seconds, dim=1))
    if peer_speeds:  # one pair of figures for each round
        ours = [samples.view(rounds, -1).median(1).values for samples in by_phase.values()]
        by_phase = dict(zip(PHASES, torch.stack([torch.stack(ours), torch.tensor(peer_speeds).T], dim=1), strict=True))

    sizes = [weight_bytes_per_token(w, head_share_read(e.model)) for w, e in zip(models, engines, strict=True)]
    bandwidth = median(bandwidths)
    rate = product_rate(backend)
    limits = {"prefill": rate / products_per_token(models[0]), "decode": bandwidth / sizes[0]}
    causes = {"prefill": f"{rate / 1e9:.0f} G int8 products a second", "decode": f"{bandwidth / 1e9:.0f} GB/s"}
    for phase, (ours, theirs) in by_phase.items():
        target = f", target {case.targets[phase]:g}x" if phase in case.targets else ""
        print(
            f"  {phase:8} {(ours / theirs).median():.3f}x{target}: {ours.median():.1f} against {theirs.median():.1f} "
            f"tokens/s; {causes[phase]} would allow {limits[phase]:.1f}"
        )
    against = f" against {sizes[1] / 1e9:.3f}, so bytes alone give {sizes[1] / sizes[0]:.2f}x" if sizes[1:] else ""
    print(f"  a token reads {sizes[0] / 1e9:.3f} GB{against}", flush=True)


def peer_round(model: str, config: Config, types: tuple[str, str]) -> list[float]:
    from ling_edge.kernels.cpu.codegen.isa import ISA
    from ling_edge.kernels.cpu.execution.scheduler import THREADS

    peer = Peer()
    gguf = Files(WORK, peer).random_gguf(model, config, *types)
    return peer.speeds(gguf, PROMPT, NEW_TOKENS, 0, THREADS, avx2=ISA.name == "AVX2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", choices=["tiny", "flash"], default="tiny")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--avx2", action="store_true", help="limit both engines to AVX2")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[name for name in CASES if name != "peer"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.avx2 and not AVX2.items() <= os.environ.items():  # Numba reads them when it is imported
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2)
    config = build_config(options.model, options.layers) | {"num_nextn_predict_layers": 0}
    backend = open_backend(options.device, 0, print, no_progress)
    for name in options.cases:
        print(CASES[name].title, flush=True)
        run(CASES[name], options.model, config, backend, options.rounds)
        gc.collect()  # the engines hold cycles


if __name__ == "__main__":
    main()
