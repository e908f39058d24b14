"""Compile every CUDA launch of tiny and flash for real cards, with no GPU, and print what each one needs as JSON.

python -m tools.compile_kernels 80 86 89 90 120 [--recipes default fp8 int4 quanto trellis3:int5] [--models flash]

A recipe is one of those four names, or the codes of the experts' scheme and the dense one.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from ling_edge.engine.engine import WARM_UP_TOKENS
from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.format.schemes import BF16, BY_CODE, FP8, INT4
from ling_edge.format.tensors import expert_tensors
from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.kernels.interface import DECODE_TOKENS
from ling_edge.model.batch import Batch
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.offload.cache import ExpertCache
from ling_edge.offload.host.handoff import Handoff
from ling_edge.offload.host.mailbox import Mailbox
from ling_edge.offload.plan import ExpertGroup
from ling_edge.quant.recipe import Recipe
from tools.configs import build_config
from tools.random_model import RandomModel

RECIPES = {
    "default": Recipe(),
    "fp8": Recipe(FP8, BF16),
    "int4": Recipe(INT4, INT4, from_int4=True),
    "quanto": Recipe(method="quanto"),
}
MODELS = ("tiny", "flash")
OTHER_LENGTHS = (2, 8, 16, 17, 128, 1000, 8192)  # than those of the engine's warm-up


class CompilingBackend(CudaBackend):
    """Compiles each launch and runs none. Triton specialises on the arguments as for a launch, alignment included."""

    def __init__(self, capability: int) -> None:
        super().__init__(torch.device("meta"))
        self.overlap = capability >= 90
        self.compiled: dict[str, Any] = {}  # by hash
        self.launched: set[str] = set()
        driver = SimpleNamespace(
            get_current_device=lambda: capability,  # Triton caches by device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        triton.runtime.driver.set_active(driver)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
        assert max(grid[1:], default=0) < 2**16, "CUDA limits all but a grid's first axis"
        compiled = kernel.warmup(*arguments, grid=grid, **settings, **self.options(kernel))
        named = dict(zip(kernel.arg_names, arguments, strict=False)) | settings
        for name, value in named.items():
            if value is None:
                assert compiled.src.signature[name] == "constexpr", f"a launch cannot pass {name}=None"
        self.compiled[compiled.hash] = compiled
        self.launched.add(compiled.hash)


def run_every_launch(backend: CudaBackend, model: str, recipe: Recipe, lengths: tuple[int, ...]) -> None:
    """Makes the launches of a pass of each length, and those of the embedding, sampling and offloading."""
    config = build_config(model)
    moe_layers = config["num_hidden_layers"] - config["first_k_dense_replace"]
    config |= {"num_hidden_layers": config["layer_group_size"]}  # one group has every kind of layer
    weights = RandomModel(config, recipe, "meta", mtp=True)
    ling = Ling(weights, backend, mtp=True)
    a = weights.architecture
    state = State.alone(a, backend, sum(lengths), mtp=ling.mtp is not None)
    layout = weights.record_layout(expert_tensors(a)[a.dense_layers])
    group = ExpertGroup(
        tuple(range(moe_layers)), layout, moe_layers * a.experts, a.experts_per_token, cached=1000, pinned=1000
    )
    cache = ExpertCache(backend, group)
    mailbox = Mailbox.pinned(a.experts_per_token, a.hidden, backend.device)
    assert mailbox
    handoff = Handoff(backend, mailbox)
    sampler = Sampler(Sampling(), backend.empty(a.vocabulary), (), 8)
    backend.embed(ling.embedding, backend.empty(1, dtype=torch.int64))
    backend.draw(backend.empty(a.vocabulary), sampler.buffers, 0)
    for number, tokens in enumerate(lengths):
        if tokens > DECODE_TOKENS:
            ling.logits(ling.forward(backend.empty(tokens, a.hidden), state))
        else:
            ling.logits(ling.decode(backend.empty(tokens, a.hidden), Batch(state.pool, tokens)))
            block = ling.layers[a.dense_layers][1]
            assert block.routing
            x = backend.empty(tokens, a.hidden)
            routes = backend.route(x, block.norm, *block.routing)
            for staging in (None, cache.pool):
                cache.staging = staging
                cache.fetch(number, routes.experts, handoff.post(cache, number, routes))
                handoff.collect(x)


def resources(compiled: Any) -> dict[str, Any]:
    """Reads a kernel's bytes of shared memory, its threads, their registers, and the stack of their spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return {
        "kernel": compiled.name,
        "shared": compiled.metadata.shared,
        "threads": 32 * compiled.metadata.num_warps,
        "registers": registers,
        "stack": stack,
    }


def compile_all(capability: int, recipes: list[Recipe], models: list[str]) -> Iterator[dict[str, Any]]:
    """Yields a row for each compiled kernel. It also says whether decode uses that, and whether a warm-up does."""
    backend = CompilingBackend(capability)

    def launched(lengths: tuple[int, ...]) -> set[str]:
        backend.launched = set()
        for model, recipe in product(models, recipes):
            run_every_launch(backend, model, recipe, lengths)
        return backend.launched

    decode = launched((1,))
    warm_up = launched((WARM_UP_TOKENS, 1))
    launched(OTHER_LENGTHS)
    for key, compiled in backend.compiled.items():
        yield resources(compiled) | {"capability": capability, "decode": key in decode, "in_warm_up": key in warm_up}


def recipe_named(name: str) -> Recipe:
    if name in RECIPES:
        return RECIPES[name]
    experts, _, dense = name.partition(":")
    if experts not in BY_CODE or dense not in BY_CODE:
        raise argparse.ArgumentTypeError(f"{name} is no recipe. The schemes are {', '.join(BY_CODE)}.")
    return Recipe(BY_CODE[experts], BY_CODE[dense], from_int4=experts == INT4.code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("capabilities", type=int, nargs="+", metavar="CAPABILITY", help="such as 86 for sm_86")
    parser.add_argument("--recipes", nargs="+", type=recipe_named, default=[RECIPES["default"]])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    rows = [row for card in options.capabilities for row in compile_all(card, options.recipes, options.models)]
    print(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
