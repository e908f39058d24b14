"""Compile every CUDA launch of tiny and flash for real cards, with no GPU, and print what each one needs as JSON.

python -m tools.compile_kernels 80 86 89 90 120
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from ling_edge.engine.sampling import Sampler
from ling_edge.format.schemes import BF16, FP8, INT4
from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.kernels.interface import DECODE_TOKENS
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.offload.cache import ExpertCache
from ling_edge.offload.plan import ExpertGroup
from ling_edge.quant.recipe import Recipe
from tools.configs import build_config
from tools.random_model import RandomModel

# Every scheme in each of its roles.
RECIPES = (Recipe(), Recipe(FP8, BF16), Recipe(INT4, INT4, from_int4=True), Recipe(method="quanto"))
MODELS = ("tiny", "flash")
# Every card gets the default recipe. The others go to the least shared memory, and the first overlapped launches.
THOROUGH = {86: MODELS, 90: ("flash",)}


class CompilingBackend(CudaBackend):
    """Triton specialises on the arguments just as it would for a launch, alignment included."""

    def __init__(self, capability: int) -> None:
        super().__init__(torch.device("meta"))
        self.overlap = capability >= 90
        self.compiled: dict[str, Any] = {}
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
        for name, value in (dict(zip(kernel.arg_names, arguments, strict=False)) | settings).items():
            assert value is not None or compiled.src.signature[name] == "constexpr", f"a launch cannot pass {name}=None"
        self.compiled[compiled.hash] = compiled
        self.launched.add(compiled.hash)


def run_every_launch(backend: CudaBackend, model: str, recipe: Recipe, lengths: tuple[int, ...]) -> None:
    config = build_config(model)
    moe_layers = config["num_hidden_layers"] - config["first_k_dense_replace"]
    config |= {"num_hidden_layers": config["layer_group_size"]}  # one group has every kind of layer
    weights = RandomModel(config, recipe, "meta", mtp=True)
    ling = Ling(weights, backend, mtp=recipe == RECIPES[0])
    a = weights.architecture
    state = State(a, backend, mtp=ling.mtp is not None)
    layout = weights.record_layout(f"layers.{a.dense_layers}.experts")
    group = ExpertGroup(
        tuple(range(moe_layers)), layout, moe_layers * a.experts, a.experts_per_token, cached=1000, pinned=1000
    )
    cache = ExpertCache(backend, group)
    backend.embed(ling.embedding, backend.empty(1, dtype=torch.int64))
    backend.draw(backend.empty(a.vocabulary), Sampler(a.vocabulary, 8, backend.device).buffers, state.position)
    for number, tokens in enumerate(lengths):
        ling.logits(ling.forward(backend.empty(tokens, a.hidden), state))
        if tokens <= DECODE_TOKENS:
            cache.fetch(number, backend.empty(tokens, a.experts_per_token, dtype=torch.int32))


def resources(compiled: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return {"kernel": compiled.name, "shared": compiled.metadata.shared, "registers": registers, "stack": stack}


def compile_all(capability: int) -> Iterator[dict[str, Any]]:
    backend = CompilingBackend(capability)
    cases = [*product(MODELS, RECIPES[:1]), *product(THOROUGH.get(capability, ()), RECIPES[1:])]

    def launched(lengths: tuple[int, ...]) -> set[str]:
        backend.launched = set()
        for model, recipe in cases:
            run_every_launch(backend, model, recipe, lengths)
        return backend.launched

    decode = launched((1,))
    warm = launched((1, DECODE_TOKENS + 1))
    launched((2, 8, 16, 17, 128, 1000, 8192))
    for key, compiled in backend.compiled.items():
        yield resources(compiled) | {"capability": capability, "decode": key in decode, "in_warm_up": key in warm}


if __name__ == "__main__":
    print(json.dumps([row for capability in sys.argv[1:] for row in compile_all(int(capability))], indent=1))
