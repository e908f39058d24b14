"""From a model's weights to an engine: on the GPU under a plan, with its kernels checked, or else on the CPU."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from rich.filesize import decimal

from ling_edge import host_memory
from ling_edge.cache_folder import cache_path
from ling_edge.engine.engine import SNAPSHOT_BYTES, Engine
from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import WIDTH_STEP
from ling_edge.format.folder import ModelFolder
from ling_edge.format.weights import Weights
from ling_edge.model.ling import Ling
from ling_edge.offload.plan import DoesNotFit, Memory, Plan, checked_context, make_plan
from ling_edge.progress import COMPILING, Notify, Progress, no_progress, single_step
from ling_edge.runtime.devices import as_cuda, free_gpu_bytes, open_backend, release_gpu_memory
from ling_edge.runtime.self_check import KernelFault, check_kernels, running_kernels

if TYPE_CHECKING:
    from ling_edge.kernels.cpu.backend import CpuBackend
    from ling_edge.kernels.cuda.backend import CudaBackend

_DRIVER = Path("/proc/driver/nvidia/version")
_LEAST_SNAPSHOT_BYTES = 1 << 28
_RETREAT = 0.9  # of the last plan's size, after it failed to fit


@dataclass(frozen=True)
class Limits:
    """What the user asked for. The rest is found out."""

    context: int | None = None
    gpu_bytes: int | None = None
    spared_gpu_bytes: int = 0  # for the caller's own work
    binding: bool = False  # a user chose them, who would rather hear that they cannot be met than wait for a CPU
    drafts: bool = True
    snapshot_bytes: int = SNAPSHOT_BYTES

    def __post_init__(self) -> None:
        if self.gpu_bytes is not None and not (isinstance(self.gpu_bytes, int | float) and self.gpu_bytes > 0):
            raise LingEdgeError(f"The GPU memory must be a positive number of bytes, not {self.gpu_bytes!r}.")
        if not (isinstance(self.snapshot_bytes, int | float) and self.snapshot_bytes >= 0):
            raise LingEdgeError(f"The snapshot memory must be a number of bytes, not {self.snapshot_bytes!r}.")

    def free_memory(self) -> Memory:
        release_gpu_memory()  # an earlier model's, or a failed attempt's
        gpu = free_gpu_bytes() - self.spared_gpu_bytes
        return Memory(int(min(gpu, self.gpu_bytes or gpu)), host_memory.available_ram(), host_memory.pin_limit())


def start_engine(folder: ModelFolder, device: str, limits: Limits, notify: Notify, progress: Progress) -> Engine:
    engine = _start(folder, device, limits, notify, progress)
    # Mapped weights count as free RAM, yet snapshots must not push them out.
    on_cpu = engine.model.backend.device.type == "cpu"
    offload = engine.model.offload
    mapped = folder.running_bytes() if on_cpu or (offload and offload.reads_files) else 0
    spare = max((host_memory.available_ram() - mapped) // 4, _LEAST_SNAPSHOT_BYTES)
    engine.prefiller.prefix_cache.budget = min(spare, limits.snapshot_bytes)
    if not limits.drafts:
        engine.decoder.drafter = None
    return engine


def _start(folder: ModelFolder, device: str, limits: Limits, notify: Notify, progress: Progress) -> Engine:
    context = checked_context(folder.architecture, limits.context)
    backend = open_backend(device, 0, notify, progress)
    if gpu := as_cuda(backend):
        try:
            return _start_on_gpu(folder, gpu, limits, notify, progress)
        except (DoesNotFit, KernelFault) as error:
            if device == "cuda" or (isinstance(error, DoesNotFit) and limits.binding):
                raise
            notify(f"Running on the CPU. {error}")
        backend = open_backend("cpu", 0, notify, progress)
        with suppress(RuntimeError):  # a faulty kernel can leave CUDA unusable
            release_gpu_memory()
    if not folder.page_in(progress) and device != "reference":
        cast("CpuBackend", backend).reads_ahead = True
        size = decimal(folder.running_bytes())
        ram = decimal(host_memory.available_ram())
        notify(f"The model takes {size} and {ram} of RAM is free, so experts are read from disk as they are needed.")
    return Engine(Ling(folder, backend, progress, mtp=limits.drafts), context)


def fit_engine(
    weights: Weights,
    build: Callable[[Plan], Engine],
    free_memory: Callable[[], Memory],
    context: int | None,
    notify: Notify,
) -> Engine:
    """If another program takes GPU memory between the plan and the allocations, it plans again."""
    memory = free_memory()
    while True:
        plan = make_plan(weights, memory, context)
        try:
            engine = build(plan)
            break
        except torch.OutOfMemoryError:
            pass  # the traceback holds the tensors until this block ends
        memory = free_memory()
        memory = memory._replace(gpu=min(memory.gpu, int(_RETREAT * plan.gpu_bytes)))
        notify(f"The GPU has less free memory than it had, so the plan shrinks to {decimal(memory.gpu)}.")
    if offload := engine.model.offload:
        cached = f"{plan.cached_experts:,} of {plan.experts:,} experts"
        notify(f"The GPU caches {cached}, with a context of {plan.context:,} tokens.")
        if offload.reads_files:
            short = (
                f"The rest would need {decimal(plan.ram_to_spare_disk)} of free RAM, and there is {decimal(memory.ram)}"
            )
            cause = "The system would pin no more RAM" if memory.ram >= plan.ram_to_spare_disk else short
            notify(f"{cause}, so some are read from the model's files. That is slower, and gives the same replies.")
    return engine


def build_engine(
    weights: Weights, backend: "CudaBackend", plan: Plan, name: str | None = None, progress: Progress = no_progress
) -> Engine:
    from ling_edge.offload.experts import OffloadedExperts

    # Freed, this stays in torch's cache, where no other program can take it and no lasting tensor has split it.
    working = backend.empty(plan.working_bytes, dtype=torch.uint8)
    offload = None if plan.resident else OffloadedExperts(weights, backend, plan, name)
    model = Ling(weights, backend, progress, offload, mtp=bool(plan.mtp_bytes) and plan.resident)
    model.pin_embedding()
    engine = Engine(model, plan.context, plan.prefill_chunk)
    del working
    if offload:
        offload.load(progress)
    return engine


def checked(engine: Engine, weights: Weights, device: object, progress: Progress) -> Engine:
    """Compiles the kernels, and checks them unless these very ones have passed on this device before."""
    sources = sorted((Path(__file__).parents[1] / "kernels" / "cuda").glob("*.py"))
    code = zlib.crc32(b"".join(path.read_bytes() for path in sources))
    offload = engine.model.offload
    shapes = weights.architecture, sorted({scheme.name for scheme in weights.schemes.values()})
    host_slots = (
        [(bool(c.store.host_slots), len(c.store.host_slots) < c.group.experts) for c in offload.caches]
        if offload
        else None
    )
    passed = cache_path(
        "checked", (device, code, shapes, host_slots, engine.decoder.runs_ahead, bool(engine.model.mtp))
    )
    with running_kernels():
        with single_step(progress, COMPILING):
            engine.warm_up()
        if passed.exists():
            return engine
        with single_step(progress, "Checking the kernels, once for this GPU"):
            failed = next((check for check in check_kernels(engine, weights) if not check.passed), None)
    if failed:
        raise KernelFault(
            f"A GPU kernel gave a wrong result ({failed.name}: a relative error of {failed.error:.2g}). "
            "Run `ling-edge doctor`, and update the driver and Triton."
        )
    with suppress(OSError):  # then it is checked again next time
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.touch()
    return engine


def _start_on_gpu(
    folder: ModelFolder, backend: "CudaBackend", limits: Limits, notify: Notify, progress: Progress
) -> Engine:
    def build(plan: Plan) -> Engine:
        plan = plan if limits.drafts else replace(plan, mtp_bytes=0)
        engine = build_engine(folder, backend, plan, folder.manifest.source, progress)
        return checked(engine, folder, _gpu_identity(), progress)

    with running_kernels():  # a missing compiler is better found before the weights are loaded
        backend.embed(backend.empty(1, WIDTH_STEP, dtype=torch.bfloat16), backend.empty(1, dtype=torch.int64).zero_())
    return fit_engine(folder, build, limits.free_memory, limits.context, notify)


def _gpu_identity() -> object:
    import triton

    card = torch.cuda.get_device_properties()
    driver = _DRIVER.read_text() if _DRIVER.exists() else None
    return card.name, str(card.uuid), driver, torch.__version__, triton.__version__
