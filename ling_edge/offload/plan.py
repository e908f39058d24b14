"""Decides once, from sizes alone, what goes on the GPU, what is pinned in RAM and what stays in the files."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from rich.filesize import decimal

from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import Architecture
from ling_edge.format.experts import RecordLayout
from ling_edge.format.tensors import expert_tensors
from ling_edge.format.weights import Weights
from ling_edge.host_memory import pinned_size
from ling_edge.kernels.interface import DECODE_TOKENS
from ling_edge.offload import footprint

PROCESS_BYTES = 1_500_000_000  # of RAM: Python, torch and CUDA
# Pinned RAM cannot be swapped out, so the rest of the machine is left this much, and a part of what is pinned besides.
_SYSTEM_BYTES = 1_500_000_000
_SYSTEM_PART = 20
_TABLE_BYTES = 48  # on the GPU, for each expert: its slot, host slot, addresses, usage and priority

_LEAST_DEFAULT_CONTEXT = 32768
_SUGGESTED_CONTEXTS = [1 << power for power in range(18, 8, -1)]  # that a refusal chooses from, longest first
_SEQUENCES_FRACTION = 0.0125  # of an offloading GPU's memory, which the states of further sequences may take
_CONTEXT_FRACTION = 1 / 20  # of a GPU that offloads: a longer context takes room from the experts
_WORKING_FRACTION = 1 / 3  # likewise a longer prefill chunk, though each chunk moves the uncached experts once

_RESIDENT_CHUNKS = (4096, 2048, 1024, 512)  # a longer one gains nothing where every expert is on the GPU
_OFFLOADING_CHUNKS = (8192, *_RESIDENT_CHUNKS)
_LEAST_CHUNK = _RESIDENT_CHUNKS[-1]
_LEAST_SLOTS_BESIDE_MTP = 0.92  # of those that there would be without it
_GOOD_CHUNK = 2048  # below it, long prompts are slow enough that a shorter context is the better price


class DoesNotFit(LingEdgeError):
    """The model needs more GPU memory or RAM than there is, even under the smallest plan."""


class Memory(NamedTuple):
    """Says how many bytes a plan may use."""

    gpu: int
    ram: int
    pinnable: int | None = None  # where the system caps that below the RAM


@dataclass(frozen=True)
class ExpertGroup:
    """An expert group is the routed experts of all the layers that have one record layout. They share a cache."""

    layers: tuple[int, ...]
    layout: RecordLayout
    experts: int  # in all of those layers
    routes: int  # of a token, in each layer
    cached: int = 0  # slots on the GPU
    pinned: int = 0  # host slots
    chunk_bytes: int = 1 << 28  # host slots are pinned this much at a time
    lent: int = 0  # more slots, which a prefill takes back as its buffers
    drafting: bool = False  # whether the last of the layers is the MTP layer

    @property
    def slots(self) -> int:
        return self.cached + self.lent

    @property
    def least_cached(self) -> int:
        """The most experts that one decode step can ask of a layer."""
        return min(self.experts // len(self.layers), DECODE_TOKENS * self.routes)

    @property
    def needed_pins(self) -> int:
        """The host slots that keep it off the disk.

        Every expert that a prefill leaves uncached needs one. So do some more, so that it can borrow their slots.
        """
        return self.experts - self.cached + self.least_cached

    @property
    def per_chunk(self) -> int:
        return self.chunk_bytes // self.layout.record_bytes

    def pinned_bytes(self, count: int) -> int:
        """Returns the RAM that `count` host slots take, in whole chunks."""
        return math.ceil(count / self.per_chunk) * self.chunk_bytes


@dataclass(frozen=True)
class Plan:
    """Says how a model's memory is divided between the GPU and pinned RAM."""

    context: int
    prefill_chunk: int
    dense_bytes: int
    state_bytes: int
    block_bytes: int  # a prefill's buffers inside a block
    pass_bytes: int  # and those outside
    embedding_bytes: int  # pinned
    groups: tuple[ExpertGroup, ...]
    sequences: int  # the most that run at once
    mtp_bytes: int = 0  # where the MTP layer runs; its experts count here only in a resident plan

    @property
    def working_bytes(self) -> int:
        return self.block_bytes + self.pass_bytes

    @property
    def lent_bytes(self) -> int:
        """The part of the working memory that holds experts between prefills."""
        return sum(group.lent * group.layout.record_bytes for group in self.groups)

    @property
    def experts(self) -> int:
        return sum(group.experts for group in self.groups)

    @property
    def cached_experts(self) -> int:
        return sum(group.cached for group in self.groups)

    @property
    def decode_experts(self) -> int:
        """The experts that the GPU holds while it decodes."""
        return sum(group.slots for group in self.groups)

    @property
    def pinned_experts(self) -> int:
        return sum(group.pinned for group in self.groups)

    @property
    def resident(self) -> bool:
        """Whether every expert is on the GPU."""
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
    def needed_pin_bytes(self) -> int:
        """The RAM of the host slots that keep every group off the disk."""
        return sum(group.pinned_bytes(group.needed_pins) for group in self.groups)

    @property
    def ram_bytes(self) -> int:
        return PROCESS_BYTES + self.pinned_bytes

    @property
    def ram_to_spare_disk(self) -> int:
        """The free RAM from which on no expert is read from the files."""
        pins = self.needed_pin_bytes
        return _SYSTEM_BYTES + PROCESS_BYTES + self.embedding_bytes + pins + pins // _SYSTEM_PART

    def caching(self, fraction: float, pinning: float = 0) -> "Plan":
        """Returns the plan with these fractions of each group's experts cached and pinned, or as near as can run."""
        groups = []
        for group in self.groups:
            cached = max(group.least_cached, int(fraction * group.experts))
            pinned = int(pinning * group.experts)
            groups.append(replace(group, cached=min(cached, group.experts), pinned=pinned, lent=0))
        return replace(self, groups=tuple(groups))


_Planner = Callable[[int, int], Plan]  # from a context and a prefill chunk


def checked_context(architecture: Architecture, context: int | None) -> int:
    """Returns the context that was asked for if the model can take it, or the model's own if none was."""
    if context is None:
        return architecture.context
    if not (isinstance(context, int) and 2 <= context <= architecture.longest_context):
        raise LingEdgeError(f"The context must be from 2 to {architecture.longest_context:,} tokens, not {context!r}.")
    return context


def make_plan(weights: Weights, memory: Memory, context: int | None = None, mtp: bool = True) -> Plan:
    """Plans from the weights' sizes. Without `context`, it takes the longest that costs little speed.

    With `mtp` it includes the MTP layer, if the model has one and nothing else has to give way to it.
    """
    contexts = [checked_context(weights.architecture, context)]  # the candidates, longest first
    if context is None:
        while contexts[-1] // 2 >= _LEAST_DEFAULT_CONTEXT:
            contexts.append(contexts[-1] // 2)
    smallest = _smallest_plans(weights, footprint.LEAST_SLOTS, mtp=False)
    plan = _resident_plan(smallest, memory.gpu, contexts)
    if plan is None:
        plan = _offloading_plan(weights.architecture, smallest, memory, contexts)
        plan = _with_cache_spent_on_sequences(plan, weights, memory)
    if mtp and weights.architecture.mtp_layers:
        plan = _with_mtp(plan, weights, memory)
    if plan.resident:
        plan = _with_more_sequences(plan, weights.architecture, memory.gpu - plan.gpu_bytes)
    if plan.ram_bytes > memory.ram:
        raise DoesNotFit(
            f"The model needs at least {decimal(plan.ram_bytes)} of RAM beside the GPU, and there is "
            f"{decimal(memory.ram)}. Close other programs."
        )
    return plan


def _sequences_within(architecture: Architecture, spare_bytes: int) -> int:
    """Returns how many sequences can run at once, if those bytes go to states beyond the least."""
    more = spare_bytes // max(footprint.recurrent_bytes(architecture), 1)
    return min(footprint.LEAST_SLOTS + more, DECODE_TOKENS)


def _with_more_sequences(plan: Plan, architecture: Architecture, spare_bytes: int) -> Plan:
    sequences = max(_sequences_within(architecture, spare_bytes), plan.sequences)
    added_bytes = (sequences - plan.sequences) * footprint.recurrent_bytes(architecture)
    return replace(plan, sequences=sequences, state_bytes=plan.state_bytes + added_bytes)


def _with_cache_spent_on_sequences(plan: Plan, weights: Weights, memory: Memory) -> Plan:
    """Gives a little of an expert cache to further sequences, unless that would send experts to the disk."""
    beyond_least_cache = memory.gpu - plan.caching(0).gpu_bytes
    sequences = _sequences_within(weights.architecture, min(int(_SEQUENCES_FRACTION * memory.gpu), beyond_least_cache))
    if sequences <= plan.sequences:
        return plan
    least = _smallest_plans(weights, sequences, mtp=False)(plan.context, plan.prefill_chunk)
    wider = _with_host_slots(_with_more_slots(least, room=memory.gpu - least.gpu_bytes), memory)
    return plan if wider.reads_files > plan.reads_files else wider


def _resident_plan(smallest: _Planner, gpu: int, contexts: list[int]) -> Plan | None:
    """Returns the first plan that has every expert on the GPU, if any fits."""
    for context in contexts:
        for chunk in _RESIDENT_CHUNKS:
            plan = smallest(context, chunk).caching(1)
            if plan.gpu_bytes <= gpu:
                return plan
    return None


def _with_mtp(plan: Plan, weights: Weights, memory: Memory) -> Plan:
    """Adds the MTP layer where it fits. Under offloading its experts share the cache with the others."""
    if plan.resident:
        with_mtp = replace(plan, mtp_bytes=footprint.mtp_bytes(weights, plan.context))
        return with_mtp if with_mtp.gpu_bytes <= memory.gpu else plan
    least = _smallest_plans(weights, plan.sequences, mtp=True)(plan.context, plan.prefill_chunk)
    if least.gpu_bytes > memory.gpu:
        return plan
    with_mtp = _with_host_slots(_with_more_slots(least, room=memory.gpu - least.gpu_bytes), memory)
    loses_slots = with_mtp.decode_experts < _LEAST_SLOTS_BESIDE_MTP * plan.decode_experts
    # Checking guesses multiplies the misses, which cannot pay where they come from the disk.
    lacks_ram = memory.ram < with_mtp.ram_to_spare_disk or with_mtp.reads_files > plan.reads_files
    return plan if loses_slots or lacks_ram else with_mtp


def _offloading_plan(architecture: Architecture, smallest: _Planner, memory: Memory, contexts: list[int]) -> Plan:
    most_bytes = _CONTEXT_FRACTION * memory.gpu
    cheap = [context for context in contexts if footprint.context_bytes(architecture, context) <= most_bytes]
    plans = []
    for context in cheap or contexts[-1:]:
        plans += [_with_host_slots(plan, memory) for plan in _plans_that_fill(smallest, memory.gpu, context)]
    if not plans:
        raise DoesNotFit(_refusal(smallest, memory.gpu, contexts[-1]))
    # A shorter context or chunk leaves RAM fewer experts to hold, and keeping off the disk is worth either.
    for plan in sorted(plans, key=lambda plan: -min(plan.prefill_chunk, _GOOD_CHUNK)):
        if not plan.reads_files:
            return plan
    return plans[0]


def _smallest_plans(weights: Weights, sequences: int, mtp: bool) -> _Planner:
    """Returns a function that makes the plan with the smallest cache that can run, and no host slots."""
    a = weights.architecture
    layers_by_layout: dict[RecordLayout, list[int]] = {}
    for layer, name in expert_tensors(a, mtp).items():
        layers_by_layout.setdefault(weights.record_layout(name), []).append(layer)
    groups = [
        ExpertGroup(tuple(layers), layout, len(layers) * a.experts, a.experts_per_token, drafting=a.layers in layers)
        for layout, layers in layers_by_layout.items()
    ]
    dense_bytes = footprint.dense_bytes(weights)  # once, since it visits every tensor

    def smallest(context: int, chunk: int) -> Plan:
        return Plan(
            context=context,
            prefill_chunk=chunk,
            dense_bytes=dense_bytes,
            state_bytes=footprint.context_bytes(a, context)
            + sequences * footprint.recurrent_bytes(a)
            + footprint.graph_bytes(a),
            block_bytes=footprint.block_bytes(a, min(chunk, context)),
            pass_bytes=footprint.pass_bytes(a, min(chunk, context), mtp),
            embedding_bytes=pinned_size(weights.size("embedding")),
            groups=tuple(groups),
            sequences=sequences,
            mtp_bytes=footprint.mtp_bytes(weights, context, experts=False) if mtp else 0,
        ).caching(0)

    return smallest


def _plans_that_fill(smallest: _Planner, gpu: int, context: int) -> Iterator[Plan]:
    """Yields plans whose caches take the rest of the GPU, from the longest worthwhile chunk down."""
    least = smallest(context, _LEAST_CHUNK)
    most_working_bytes = least.working_bytes + _WORKING_FRACTION * (gpu - least.gpu_bytes)
    for chunk in _OFFLOADING_CHUNKS:
        plan = smallest(context, chunk)
        if plan.working_bytes <= most_working_bytes:
            yield _with_more_slots(plan, room=gpu - plan.gpu_bytes)


def _with_more_slots(plan: Plan, room: int) -> Plan:
    """Spends `room` bytes of the GPU on caching the same fraction of each group's uncached experts.

    The group with the most uncached experts also gets the blocks' buffers between prefills, if it can fill them.
    """
    uncached_bytes = sum((group.experts - group.cached) * group.layout.record_bytes for group in plan.groups)
    groups = []
    for group in plan.groups:
        added = (group.experts - group.cached) * room // uncached_bytes
        groups.append(replace(group, cached=group.cached + added))
    neediest = max(groups, key=lambda group: group.experts - group.cached)
    lent = plan.block_bytes // neediest.layout.record_bytes
    if neediest.cached + lent <= neediest.experts:
        groups[groups.index(neediest)] = replace(neediest, lent=lent)
    return replace(plan, groups=tuple(groups))


def _with_host_slots(plan: Plan, memory: Memory) -> Plan:
    """Pins the host slots that keep the plan off the disk, and more if RAM allows. If RAM is too small, pins none."""
    if memory.ram < plan.ram_to_spare_disk:
        return plan  # the system's file cache follows the usage, which pinned experts would not
    needed = plan.needed_pin_bytes
    room = needed + (memory.ram - plan.ram_to_spare_disk) * _SYSTEM_PART // (_SYSTEM_PART + 1)

    # An expert without a host slot must be written back when it is evicted, so more of them are a little faster.
    everything = sum(group.pinned_bytes(group.experts) for group in plan.groups)
    budget = everything
    if everything > 0.9 * room:
        budget = min(everything, (needed + room) // 2)
    if memory.pinnable is not None:
        budget = min(budget, max(0, memory.pinnable - plan.embedding_bytes))

    # Each group gets the same fraction of what it needs, and then of what more it could use.
    groups = []
    for group in plan.groups:
        least = group.pinned_bytes(group.needed_pins)
        most = group.pinned_bytes(group.experts)
        if budget < needed:
            size = least * budget // needed
        else:
            size = least + (most - least) * (budget - needed) // max(everything - needed, 1)
        chunks = size // group.chunk_bytes
        groups.append(replace(group, pinned=min(group.experts, chunks * group.per_chunk)))
    return replace(plan, groups=tuple(groups))


def _refusal(smallest: _Planner, gpu: int, context: int) -> str:
    """Says how much GPU memory `context` needs, and what would fit."""
    needed = decimal(smallest(context, _LEAST_CHUNK).gpu_bytes, precision=2)
    cause = (
        f"With a context of {context:,} tokens the model needs at least {needed} of GPU memory, "
        f"and there is {decimal(gpu, precision=2)}."
    )
    for shorter in _SUGGESTED_CONTEXTS:
        if shorter < context and smallest(shorter, _LEAST_CHUNK).gpu_bytes <= gpu:
            return f"{cause} --context {shorter} would fit."
    shortest = _SUGGESTED_CONTEXTS[-1]
    least = decimal(smallest(shortest, _LEAST_CHUNK).gpu_bytes, precision=2)
    return f"{cause} Even --context {shortest} needs {least}, so use --device cpu."
