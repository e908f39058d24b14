"""From a model's weights to an engine: on the GPU under a plan, with its kernels checked, or else on the CPU."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from rich.filesize import decimal

from ling_edge import host_memory
from ling_edge.cache_folder import cache_path, cache_root
from ling_edge.engine.cache.disk import DiskCache
from ling_edge.engine.cache.prefix_cache import SNAPSHOT_BYTES
from ling_edge.engine.engine import Engine
from ling_edge.errors import LingEdgeError
from ling_edge.format.folder import ModelFolder
from ling_edge.format.weights import Weights
from ling_edge.kernels.interface import DECODE_TOKENS
from ling_edge.model.ling import Ling
from ling_edge.offload.plan import DoesNotFit, Memory, Plan, checked_context, make_plan
from ling_edge.progress import COMPILING, Notify, Progress, no_notices, no_progress, single_step
from ling_edge.runtime.cpu_plan import LEAST_SNAPSHOT_BYTES, plan_cpu
from ling_edge.runtime.devices import GPU, Gpu, open_backend, try_gpu
from ling_edge.runtime.guard import KernelFault, running_kernels
from ling_edge.runtime.self_check import check_kernels

if TYPE_CHECKING:
    from ling_edge.kernels.cpu.backend import CpuBackend
    from ling_edge.kernels.cuda.backend import CudaBackend

_RETREAT = 0.9  # of the last plan's size, after it failed to fit
_CHECKED_PACKAGES = ("runtime", "engine", "model", "offload", "kernels", "format")
# Windows moves a full GPU's memory into RAM, which is many times slower, and refuses some that it calls free.
_WINDOWS_MARGIN = 1_000_000_000
_SMALLER = "`ling-edge plan` shows which sizes would fit."


@dataclass(frozen=True)
class Limits:
    """The limits that the user set on an engine. Start-up chooses the rest to suit the machine."""

    context: int | None = None
    gpu_bytes: int | None = None
    spared_gpu_bytes: int = 0  # for the caller's own work
    binding: bool = False  # if the GPU cannot meet them, the start fails rather than falling back to the CPU
    drafts: bool = True
    snapshot_bytes: int = SNAPSHOT_BYTES
    disk_bytes: int | None = None  # for prompts that outlast the process
    parallel: int | None = None  # the most sequences at once

    def __post_init__(self) -> None:
        if self.gpu_bytes is not None and not (isinstance(self.gpu_bytes, int | float) and self.gpu_bytes > 0):
            raise LingEdgeError(f"The GPU memory must be a positive number of bytes, not {self.gpu_bytes!r}.")
        if not (isinstance(self.snapshot_bytes, int | float) and self.snapshot_bytes >= 0):
            raise LingEdgeError(f"The snapshot memory must be a number of bytes, not {self.snapshot_bytes!r}.")
        if self.disk_bytes is not None and not (isinstance(self.disk_bytes, int | float) and self.disk_bytes >= 0):
            raise LingEdgeError(f"The disk cache must be a number of bytes, not {self.disk_bytes!r}.")
        if self.parallel is not None and self.parallel not in range(1, DECODE_TOKENS + 1):
            raise LingEdgeError(f"From 1 to {DECODE_TOKENS} sequences can run in parallel, not {self.parallel!r}.")

    def free_memory(self, gpu: Gpu = GPU) -> Memory:
        gpu_bytes = gpu.free_bytes() - self.spared_gpu_bytes
        if host_memory.on_windows():
            gpu_bytes -= _WINDOWS_MARGIN
        if self.gpu_bytes:
            gpu_bytes = min(gpu_bytes, int(self.gpu_bytes))
        return Memory(gpu_bytes, host_memory.available_ram(), host_memory.pin_limit())


@torch.inference_mode(False)  # or the engine's thread could not write to the tensors that are made here
def start_engine(
    folder: ModelFolder, device: str, limits: Limits, notify: Notify, progress: Progress, gpu: Gpu = GPU
) -> Engine:
    """With the device `auto`, a model that the GPU cannot run goes to the CPU."""
    checked_context(folder.architecture, limits.context)
    on_gpu = partial(_start_on_gpu, folder, gpu, limits, notify, progress)
    engine = try_gpu(on_gpu, device, notify, gpu, refusals=() if limits.binding else (DoesNotFit,))
    if engine is None:
        engine = _start_on_cpu(folder, device == "reference", limits, notify, progress)
    folder.files.check()  # a GPU runs on copies, so a write during the loading would never be noticed later
    if not limits.drafts:
        engine.decoder.drafter = None
    engine.scheduler.parallel = min(limits.parallel or DECODE_TOKENS, engine.pool.slots)
    if limits.disk_bytes is not None:
        engine.scheduler.memory.disk = _disk_cache(folder, engine, limits.disk_bytes)
    return engine


def _disk_cache(folder: ModelFolder, engine: Engine, budget: int) -> DiskCache:
    """The weights are known by their checksums. The first format has none, so there it is by their files' times."""
    files = folder.manifest.checksums or {
        str(path.resolve()): str(path.stat().st_mtime_ns) for path in folder.path.glob("*.safetensors")
    }
    identity = sorted(files.items()), type(engine.model.backend).__name__
    return DiskCache(cache_root() / "prompts", budget, engine.pool, identity)


def _start_on_cpu(folder: ModelFolder, reference: bool, limits: Limits, notify: Notify, progress: Progress) -> Engine:
    # RAM is measured before the kernels load, as `ling-edge plan` measures it.
    plan = plan_cpu(folder, host_memory.available_ram(), limits.context, limits.drafts)
    backend = open_backend("reference" if reference else "cpu", 0, notify, progress, folder.schemes)
    if not folder.page_in(progress) and not reference:
        cast("CpuBackend", backend).reads_ahead = True
        size = decimal(folder.running_bytes())
        ram = decimal(host_memory.available_ram())
        notify(
            f"The model takes {size} and {ram} of RAM is free, so experts are read from disk as they are needed. "
            f"{_SMALLER}"
        )
    if plan.notice:
        notify(plan.notice)
    engine = Engine(Ling(folder, backend, progress, mtp=limits.drafts), plan.context)
    _budget_snapshots(engine, limits, plan.weight_bytes + plan.context_bytes)
    return engine


def _start_on_gpu(folder: ModelFolder, gpu: Gpu, limits: Limits, notify: Notify, progress: Progress) -> Engine:
    backend = gpu.open()

    def build(plan: Plan) -> Engine:
        with running_kernels():  # here too, so that WSL's kind of shortage leads to a smaller plan
            engine = build_engine(folder, backend, plan, folder.manifest.source, progress)
        return checked(engine, folder, gpu.identity(), progress, notify)

    once = lru_cache(notify)  # each smaller plan would repeat the notice
    free_memory = partial(_plannable_memory, folder, backend.device, gpu, limits, once)
    engine = fit_engine(folder, build, free_memory, limits.context, notify, limits.drafts)
    offload = engine.model.offload
    mapped_bytes = folder.running_bytes() if offload and offload.reads_files else 0
    _budget_snapshots(engine, limits, mapped_bytes)
    return engine


def _plannable_memory(weights: Weights, device: torch.device, gpu: Gpu, limits: Limits, notify: Notify) -> Memory:
    """Returns the free memory, less the embedding's room on the GPU if the system will not pin it."""
    memory = limits.free_memory(gpu)
    size = weights.size("embedding")
    # torch keeps the block, and hands it to the model when that asks for it.
    if host_memory.pinned((size,), torch.uint8, device) is not None:
        return memory
    notify(f"The system will not pin {decimal(size)} of RAM for the embedding, so that takes GPU memory instead.")
    return memory._replace(gpu=memory.gpu - size)


def _budget_snapshots(engine: Engine, limits: Limits, promised_bytes: int) -> None:
    """`promised_bytes` count as free RAM, yet snapshots must leave them to the mapped weights and the context."""
    spare = max((host_memory.available_ram() - promised_bytes) // 4, LEAST_SNAPSHOT_BYTES)
    engine.scheduler.memory.prefix_cache.budget = min(spare, limits.snapshot_bytes)


def fit_engine(
    weights: Weights,
    build: Callable[[Plan], Engine],
    free_memory: Callable[[], Memory],
    context: int | None,
    notify: Notify,
    mtp: bool = True,
) -> Engine:
    """Plans and builds an engine. If another program takes GPU memory between the two, it plans again."""
    memory = free_memory()
    while True:
        plan = make_plan(weights, memory, context, mtp)
        try:
            engine = build(plan)
            break
        except torch.OutOfMemoryError:
            pass  # the traceback holds the tensors until this block ends
        memory = free_memory()
        memory = memory._replace(gpu=min(memory.gpu, int(_RETREAT * plan.gpu_bytes)))
        notify(f"The GPU has less free memory than it had, so the plan shrinks to {decimal(memory.gpu)}.")
    offload = engine.model.offload
    if offload:
        cached = f"{plan.decode_experts:,} of {plan.experts:,} experts"
        notify(f"The GPU caches {cached}, with a context of {plan.context:,} tokens.")
        if offload.reads_files:
            needed = plan.ram_to_spare_disk
            if memory.ram >= needed:
                cause = "The system would pin no more RAM"
            else:
                cause = f"The rest would need {decimal(needed)} of free RAM, and there is {decimal(memory.ram)}"
            notify(f"{cause}, so some are read from the model's files. That is slower. {_SMALLER}")
    return engine


def build_engine(
    weights: Weights, backend: "CudaBackend", plan: Plan, name: str | None = None, progress: Progress = no_progress
) -> Engine:
    from ling_edge.offload.experts import OffloadedExperts

    # Freed, this stays in torch's cache, where no other program can take it and no lasting tensor has split it.
    working = backend.empty(plan.working_bytes - plan.lent_bytes, dtype=torch.uint8)
    offload = None if plan.resident else OffloadedExperts(weights, backend, plan, name)
    model = Ling(weights, backend, progress, offload, mtp=bool(plan.mtp_bytes))
    model.pin_embedding()
    engine = Engine(model, plan.context, plan.prefill_chunk, plan.sequences)
    del working
    if offload:
        offload.load(progress)
    return engine


def sources_checksum(root: Path = Path(__file__).parents[1]) -> int:
    """Returns a checksum of all the code that a start's check exercises, the check's own included."""
    sources = sorted(path for package in _CHECKED_PACKAGES for path in (root / package).rglob("*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in sources))


def _passed_marker(engine: Engine, weights: Weights, device: object) -> Path:
    """The file whose presence says that these kernels have passed on this device, launched in these ways."""
    code = sources_checksum()
    shapes = weights.architecture, sorted({scheme.name for scheme in weights.schemes.values()})
    pinning = []  # for each cache: whether it has host slots, some experts have none, and files are read
    worker = None
    if offload := engine.model.offload:
        from ling_edge.kernels.cpu.codegen.isa import ISA

        worker = offload.handoff and (ISA.name, offload.reads_disk)
        for cache in offload.caches:
            host_slots = len(cache.store.host_slots)
            pinning.append((host_slots > 0, host_slots < cache.group.experts, cache.reads_files))
    ways = engine.decoder.runs_ahead, bool(engine.model.mtp)
    return cache_path("checked", (device, code, shapes, pinning, worker, ways))


def checked(
    engine: Engine, weights: Weights, device: object, progress: Progress, notify: Notify = no_notices
) -> Engine:
    """Compiles the kernels, and checks them unless these very ones have passed on this device before."""
    passed = _passed_marker(engine, weights, device)
    offload = engine.model.offload
    if offload and offload.handoff is None:
        notify("The system will not pin the little RAM that lets the CPU serve missing experts, so replies are slower.")
    all_passed = True
    with running_kernels():
        if not passed.exists():  # first, since a warm-up would trust the worker
            with single_step(progress, "Checking the kernels, once for this GPU"):
                all_passed = _check(engine, weights, notify)
        with single_step(progress, COMPILING):
            engine.warm_up()
    if all_passed:
        with suppress(OSError):  # then it is checked again next time
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
    return engine


def _check(engine: Engine, weights: Weights, notify: Notify) -> bool:
    """Returns whether every check passed. It raises a KernelFault for a failure that the model cannot run without."""
    all_passed = True
    for check in check_kernels(engine, weights):
        if check.passed:
            continue
        if check.fallback is None:
            raise KernelFault.wrong_result(check.name, check.error)
        notify(f"The check of the {check.name} failed on this machine. {check.fallback} Run `ling-edge doctor`.")
        all_passed = False
    return all_passed
