"""Compile every CUDA launch of tiny and flash for real cards, with no GPU, and print what each one needs as JSON.

python -m tools.compile_kernels 80 86 89 90 120
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from ling_edge.format.schemes import BF16, FP8, INT4
from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.quant.recipe import Recipe
from tools.configs import build_config
from tools.random_model import RandomModel

# Every scheme in each of its roles.
RECIPES = (Recipe(), Recipe(FP8, BF16), Recipe(INT4, INT4, from_int4=True), Recipe(method="quanto"))


class CompilingBackend(CudaBackend):
    """Triton specialises on the arguments just as it would for a launch, alignment included."""

    def __init__(self, capability: int) -> None:
        super().__init__(torch.device("meta"))
        self.overlap = capability >= 90
        self.compiled: dict[str, Any] = {}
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


def run_every_launch(backend: CudaBackend, model: str, recipe: Recipe) -> None:
    config = build_config(model)
    config |= {"num_hidden_layers": config["layer_group_size"]}  # one group has every kind of layer
    ling = Ling(RandomModel(config, recipe, "meta"), backend)
    state = State(ling.architecture, backend)
    for tokens in (1, backend.prefill_chunk):
        ling.logits(ling.forward(backend.empty(tokens, ling.architecture.hidden), state))


def resources(compiled: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return {"kernel": compiled.name, "shared": compiled.metadata.shared, "registers": registers, "stack": stack}


def compile_all(capability: int) -> Iterator[dict[str, Any]]:
    backend = CompilingBackend(capability)
    for model in ("tiny", "flash"):
        for recipe in RECIPES:
            run_every_launch(backend, model, recipe)
    return (resources(compiled) | {"capability": capability} for compiled in backend.compiled.values())


if __name__ == "__main__":
    print(json.dumps([row for capability in sys.argv[1:] for row in compile_all(int(capability))], indent=1))
