"""Decides once, from sizes alone, what goes on the GPU, what is pinned in RAM and what stays in the files."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from rich.filesize import decimal

from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import Architecture
from ling_edge.format.experts import RecordLayout
from ling_edge.format.tensors import Kind
from ling_edge.format.weights import Weights
from ling_edge.host_memory import pinned_size
from ling_edge.kernels.interface import DECODE_TOKENS
from ling_edge.offload import footprint

PROCESS_BYTES = 1_500_000_000  # of RAM: Python, torch and CUDA
PIN_CHUNK = 1 << 28
_SYSTEM_BYTES = 1_500_000_000  # never pinned, so that the rest of the machine keeps running
_TABLE_BYTES = 40  # on the GPU, for each expert: its slot, home, address, usage and priority
_LEAST_CONTEXT = 32768  # that is chosen unasked
_CONTEXT_SHARE = 1 / 20  # of a GPU that offloads: a longer context takes room from the experts
_WORKING_SHARE = 1 / 3  # likewise a longer prefill chunk, though each chunk moves the uncached experts once
_CHUNKS = (8192, 4096, 2048, 1024, 512)  # the first gains nothing where every expert is on the GPU
_GOOD_CHUNK = 2048  # below it, long prompts are slow enough that a shorter context is the better price


class DoesNotFit(LingEdgeError):
    pass


class Memory(NamedTuple):
    gpu: int
    ram: int
    pinnable: int | None = None  # where the system caps that below the RAM


@dataclass(frozen=True)
class ExpertGroup:
    """The routed experts of one record size. They share a cache."""

    layers: tuple[int, ...]
    layout: RecordLayout
    experts: int
    routes: int  # of a token, in each layer
    cached: int = 0
    pinned: int = 0

    @property
    def least_cached(self) -> int:
        """What one decode step can ask of a layer."""
        return min(self.experts // len(self.layers), DECODE_TOKENS * self.routes)

    @property
    def needed_pins(self) -> int:
        """To keep off the disk: all that are not cached, and some that are, whose slots a prefill can borrow."""
        return self.experts - self.cached + self.least_cached

    @property
    def per_chunk(self) -> int:
        return PIN_CHUNK // self.layout.record_bytes

    def pinned_bytes(self, count: int) -> int:
        return -(-count // self.per_chunk) * PIN_CHUNK


@dataclass(frozen=True)
class Plan:
    context: int
    prefill_chunk: int
    dense_bytes: int
    state_bytes: int
    working_bytes: int
    embedding_bytes: int  # pinned
    groups: tuple[ExpertGroup, ...]
    mtp_bytes: int = 0  # where the MTP layer runs

    @property
    def experts(self) -> int:
        return sum(group.experts for group in self.groups)

    @property
    def cached_experts(self) -> int:
        return sum(group.cached for group in self.groups)

    @property
    def pinned_experts(self) -> int:
        return sum(group.pinned for group in self.groups)

    @property
    def resident(self) -> bool:
        return self.cached_experts == self.experts

    @property
    def reads_files(self) -> bool:
        return not self.resident and any(group.pinned < group.needed_pins for group in self.groups)

    @property
    def expert_bytes(self) -> int:
        return sum(group.cached * group.layout.record_bytes + group.experts * _TABLE_BYTES for group in self.groups)

    @property
    def gpu_bytes(self) -> int:
        weights = self.dense_bytes + self.expert_bytes + self.mtp_bytes
        return footprint.RUNTIME_BYTES + weights + self.state_bytes + self.working_bytes

    @property
    def pinned_bytes(self) -> int:
        return self.embedding_bytes + sum(group.pinned_bytes(group.pinned) for group in self.groups)

    @property
    def ram_bytes(self) -> int:
        return PROCESS_BYTES + self.pinned_bytes

    @property
    def ram_to_spare_disk(self) -> int:
        pins = sum(group.pinned_bytes(group.needed_pins) for group in self.groups)
        return _SYSTEM_BYTES + PROCESS_BYTES + self.embedding_bytes + pins

    def caching(self, fraction: float, pinning: float = 0) -> "Plan":
        """With these fractions of each share's experts cached and pinned, or as near as can run."""
        sizes = ((s, max(s.least_cached, int(fraction * s.experts)), int(pinning * s.experts)) for s in self.groups)
        return replace(self, groups=tuple(replace(s, cached=min(c, s.experts), pinned=p) for s, c, p in sizes))


def checked_context(architecture: Architecture, context: int | None) -> int:
    if context is not None and not (isinstance(context, int) and 2 <= context <= architecture.longest_context):
        raise LingEdgeError(f"The context must be from 2 to {architecture.longest_context:,} tokens, not {context!r}.")
    return context or architecture.context


def make_plan(weights: Weights, memory: Memory, context: int | None = None) -> Plan:
    """Only the weights' sizes are read. Without `context`, it is as long as costs little speed."""
    contexts = [checked_context(weights.architecture, context)]
    while context is None and contexts[-1] // 2 >= _LEAST_CONTEXT:
        contexts.append(contexts[-1] // 2)
    whole = (_sized(weights, length, chunk).caching(1) for length in contexts for chunk in _CHUNKS[1:])
    plan = next((plan for plan in whole if plan.gpu_bytes <= memory.gpu), None)
    if plan:  # where experts are offloaded, checking the MTP layer's guesses would multiply the misses
        drafting = replace(plan, mtp_bytes=footprint.mtp_bytes(weights, plan.context))
        plan = drafting if drafting.gpu_bytes <= memory.gpu else plan
    else:
        cheap = [n for n in contexts if footprint.context_bytes(weights.architecture, n) <= _CONTEXT_SHARE * memory.gpu]
        plans = [_pinning(each, memory) for n in cheap or contexts[-1:] for each in _offloading(weights, memory.gpu, n)]
        if not plans:
            raise DoesNotFit(_refusal(weights, memory.gpu, _sized(weights, contexts[-1], _CHUNKS[-1])))
        # A shorter context or chunk leaves RAM fewer experts to hold, and keeping off the disk is worth either.
        by_chunk = sorted(plans, key=lambda each: -min(each.prefill_chunk, _GOOD_CHUNK))
        plan = next((each for each in by_chunk if not each.reads_files), plans[0])
    if plan.ram_bytes > memory.ram:
        raise DoesNotFit(
            f"The model needs at least {decimal(plan.ram_bytes)} of RAM beside the GPU, and there is "
            f"{decimal(memory.ram)}. Close other programs."
        )
    return plan


def _sized(weights: Weights, context: int, chunk: int) -> Plan:
    """With the smallest cache."""
    a = weights.architecture
    layers = dict[RecordLayout, list[int]]()
    for stored in weights.stored.values():
        if stored.kind is Kind.EXPERTS and stored.layer is not None and stored.layer < a.layers:
            layers.setdefault(weights.record_layout(stored.name), []).append(stored.layer)
    return Plan(
        context=context,
        prefill_chunk=chunk,
        dense_bytes=footprint.dense_bytes(weights),
        state_bytes=footprint.context_bytes(a, context) + footprint.recurrent_bytes(a) + footprint.draft_bytes(a),
        working_bytes=footprint.working_bytes(a, min(chunk, context)),
        embedding_bytes=pinned_size(weights.size("embedding")),
        groups=tuple(
            ExpertGroup(tuple(own), layout, len(own) * a.experts, a.experts_per_token) for layout, own in layers.items()
        ),
    ).caching(0)


def _offloading(weights: Weights, gpu: int, context: int) -> Iterator[Plan]:
    """Those that fill the GPU, from the longest worthwhile chunk down."""
    smallest = _sized(weights, context, _CHUNKS[-1])
    most = smallest.working_bytes + _WORKING_SHARE * (gpu - smallest.gpu_bytes)
    for plan in (_sized(weights, context, chunk) for chunk in _CHUNKS):
        if plan.working_bytes <= most:
            # Each share's least is already counted, so each gets the same fraction of its remaining experts.
            wanted = sum((group.experts - group.cached) * group.layout.record_bytes for group in plan.groups)
            room = gpu - plan.gpu_bytes
            groups = (replace(s, cached=s.cached + (s.experts - s.cached) * room // wanted) for s in plan.groups)
            yield replace(plan, groups=tuple(groups))


def _refusal(weights: Weights, gpu: int, smallest: Plan) -> str:
    shorter = (length for length in (1 << power for power in range(18, 8, -1)) if length < smallest.context)
    fitting = next((n for n in shorter if _sized(weights, n, _CHUNKS[-1]).gpu_bytes <= gpu), None)
    least = decimal(_sized(weights, 512, _CHUNKS[-1]).gpu_bytes, precision=2)
    remedy = f"--context {fitting} would fit" if fitting else f"Even --context 512 needs {least}, so use --device cpu"
    return (
        f"With a context of {smallest.context:,} tokens the model needs at least "
        f"{decimal(smallest.gpu_bytes, precision=2)} of GPU memory, and there is {decimal(gpu, precision=2)}. {remedy}."
    )


def _pinning(plan: Plan, memory: Memory) -> Plan:
    room = memory.ram - _SYSTEM_BYTES - plan.ram_bytes
    needed = sum(group.pinned_bytes(group.needed_pins) for group in plan.groups)
    if needed > room:
        return plan  # the system's file cache follows the usage, which pinned experts would not
    # An expert without a copy in RAM must be written back when it is evicted, so more pins are a little faster.
    everything = sum(group.pinned_bytes(group.experts) for group in plan.groups)
    budget = everything if everything <= 0.9 * room else min(everything, (needed + room) // 2)
    if memory.pinnable is not None:
        budget = min(budget, max(0, memory.pinnable - plan.embedding_bytes))

    def pins(group: ExpertGroup) -> int:
        least = group.pinned_bytes(group.needed_pins)
        most = group.pinned_bytes(group.experts)
        if budget < needed:
            size = least * budget // needed
        else:
            size = least + (most - least) * (budget - needed) // max(everything - needed, 1)
        return min(group.experts, size // PIN_CHUNK * group.per_chunk)

    return replace(plan, groups=tuple(replace(group, pinned=pins(group)) for group in plan.groups))
