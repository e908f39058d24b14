"""What the rotated int4 scheme costs in speed, against plain symmetric int4, on full-size random weights.

    python -m benchmarks.scheme_speed [tiny|flash] [--layers N] [--device auto|cpu|cuda]

Both models are held at once and timed in alternation.
"""

import argparse
import time
from itertools import product

import torch
from torch import Tensor

from ling_edge.engine.engine import Engine, Usage
from ling_edge.engine.sampling import Sampling
from ling_edge.kernels.interface import streams
from ling_edge.model.ling import Ling
from ling_edge.progress import no_progress
from ling_edge.quant.recipe import Recipe
from ling_edge.runtime.devices import open_backend
from tools.configs import build_config
from tools.random_model import RandomModel

PROMPT = 512
RECIPES = {"symmetric": Recipe(from_int4=True), "rotated": Recipe()}


def one_round(engines: list[Engine], new: int) -> Tensor:
    """Seconds [engines, new] for each token of a reply to 512 tokens. The engines take turns, token by token."""
    model = engines[0].model
    seconds = torch.empty(len(engines), new)
    prompt = torch.randint(model.architecture.vocabulary, (PROMPT,)).tolist()
    replies = [engine.generate(prompt, Sampling(), (), Usage()) for engine in engines]
    for token, (number, reply) in product(range(new), enumerate(replies)):
        started = time.perf_counter()
        next(reply)
        streams(model.backend.device).synchronize()
        seconds[number, token] = time.perf_counter() - started
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", choices=["tiny", "flash"], default="tiny")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    config = build_config(options.model, options.layers)
    backend = open_backend(options.device, 0, print, no_progress)
    engines = [Engine(Ling(RandomModel(config, r, backend.device.type), backend), 2 * PROMPT) for r in RECIPES.values()]
    for engine in engines:
        engine.model.pin_embedding()
    seconds = torch.stack([one_round(engines, 64) for _ in range(1 + options.rounds)][1:], dim=1)
    for phase, times in (("prefill", seconds[:, :, 0] / PROMPT), ("decode", seconds[:, :, 1:].flatten(1))):
        each = ", ".join(f"{name} {1 / row.median():.1f}" for name, row in zip(RECIPES, times, strict=True))
        print(f"{phase}: {each} tokens/s; rotated takes {(times[1] / times[0]).median() - 1:+.1%}")


if __name__ == "__main__":
    main()
