"""Fits the context of a model on the CPU to the free RAM, from sizes alone."""

from dataclasses import dataclass

from rich.filesize import decimal

from ling_edge.engine.cache.ram import LEAST_TOKENS, token_bytes, working_bytes
from ling_edge.format.schemes import INT8
from ling_edge.format.tensors import Kind
from ling_edge.format.weights import Weights
from ling_edge.offload.plan import checked_context

LEAST_SNAPSHOT_BYTES = 1 << 28  # the prefix cache gets this much however little RAM is free
_PROCESS_BYTES = 300_000_000  # the compiled kernels, the tokenizer and Python's own objects
_CHUNK = 512  # tokens that the CPU reads in one pass
_USEFUL_CONTEXT = 32768  # up to this, the context is worth reading some experts from the disk for


@dataclass(frozen=True)
class CpuPlan:
    """How a model on the CPU divides the RAM between its weights, its context and everything else."""

    ram: int  # that is free
    context: int
    wanted_context: int  # the user's, or else the model's
    longest: int  # the tokens that RAM holds when the experts give way
    weight_bytes: int
    expert_bytes: int  # of those
    context_bytes: int  # once it is full
    working_bytes: int

    @property
    def ram_bytes(self) -> int:
        return self.weight_bytes + self.context_bytes + self.working_bytes

    @property
    def reads_files(self) -> bool:
        """Whether experts are read from the disk, at the latest when the context is full."""
        return self.ram_bytes > self.ram

    @property
    def notice(self) -> str | None:
        """Says so if the user gets less context than they would expect."""
        if self.context < self.wanted_context:
            return (
                f"With {decimal(self.ram)} of free RAM, the context is {self.context:,} tokens rather than the "
                f"model's {self.wanted_context:,}. --context chooses another."
            )
        if self.context > self.longest:
            return (
                f"{decimal(self.ram)} of free RAM holds about {self.longest:,} of the context's {self.context:,} "
                "tokens. A prompt that does not fit will be refused."
            )
        return None


def plan_cpu(weights: Weights, ram: int, context: int | None = None, drafts: bool = True) -> CpuPlan:
    """A `context` that is given is kept, since it costs nothing until it fills. The default is halved until it fits."""
    architecture = weights.architecture
    wanted = checked_context(architecture, context)
    mtp = drafts and architecture.mtp_layers > 0
    names = weights.running_tensors()
    if mtp:
        names += weights.mtp_tensors()
    weight_bytes = sum(map(weights.size, names))
    dense_bytes = sum(weights.size(name) for name in names if weights.stored[name].kind is not Kind.EXPERTS)
    shortlist_bytes = weights.size("head") if weights.schemes["head"] is INT8 else 0  # at most, for its coarse copy
    working = _PROCESS_BYTES + shortlist_bytes + LEAST_SNAPSHOT_BYTES + working_bytes(architecture, _CHUNK)
    per_token = token_bytes(architecture, mtp)
    room = ram - working
    # Every token reads the dense weights, so they stay in RAM, though they get no more than half of it.
    longest = max((room - min(dense_bytes, room // 2)) // per_token, LEAST_TOKENS)
    beside_all_weights = (room - weight_bytes) // per_token
    affordable = min(max(beside_all_weights, _USEFUL_CONTEXT), longest)
    chosen = wanted
    while context is None and chosen > affordable:
        chosen //= 2
    return CpuPlan(ram, chosen, wanted, longest, weight_bytes, weight_bytes - dense_bytes, chosen * per_token, working)
