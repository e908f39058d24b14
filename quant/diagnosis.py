"""Runs the kernel checks on a model, or on the miniature in every scheme, with and without offloading."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from ling_edge import MINIATURE
from ling_edge.engine.engine import Engine
from ling_edge.format.folder import ModelFolder
from ling_edge.format.schemes import BF16, INT4
from ling_edge.kernels.interface import Backend
from ling_edge.model.ling import Ling
from ling_edge.offload.plan import make_plan
from ling_edge.progress import Progress, no_progress
from ling_edge.quant.convert import quantize
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import locate
from ling_edge.runtime.devices import as_cuda
from ling_edge.runtime.self_check import Check, check_kernels, running_kernels
from ling_edge.runtime.startup import Limits, build_engine

_RECIPES = {  # every scheme, in each of its roles
    "int8 dense": Recipe(method="fast"),
    "bf16 dense": Recipe(dense=BF16, method="fast", portable=True, fp8_layers=frozenset({2})),
    "int4 dense": Recipe(dense=INT4, method="quanto"),
}
_CONTEXT = 512


def diagnose(folder: Path | None, backend: Backend, progress: Progress) -> Iterator[tuple[str, Check]]:
    """Each check, after a name for the model that it ran on."""
    if folder:
        yield from _checks(folder.resolve().name, ModelFolder(folder), backend, False, progress)
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for number, (name, recipe) in enumerate(_RECIPES.items()):
            progress("Checking the kernels", number, len(_RECIPES))
            quantize(locate(MINIATURE), out := Path(scratch) / name, recipe, device="cpu")
            yield from _checks(name, ModelFolder(out), backend, False, no_progress)
            if as_cuda(backend) and not number:
                yield from _checks("offloaded", ModelFolder(out), backend, True, no_progress)
        progress("Checking the kernels", 1, 1)


def _checks(
    name: str, folder: ModelFolder, backend: Backend, offload: bool, progress: Progress
) -> Iterator[tuple[str, Check]]:
    context = min(_CONTEXT, folder.architecture.context)
    if gpu := as_cuda(backend):
        plan = make_plan(folder, Limits().free_memory(), context)
        engine = build_engine(folder, gpu, plan.caching(0.5, 0.9) if offload else plan, None, progress)
    else:
        engine = Engine(Ling(folder, backend, progress), context)
    with running_kernels():
        yield from ((name, check) for check in check_kernels(engine, folder))
