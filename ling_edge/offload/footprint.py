"""The GPU memory that a model needs beside its routed experts. Tests hold these to what is really allocated."""

from ling_edge.format.architecture import HEAD, LATENT, ROPE, TAPS, Architecture
from ling_edge.format.tensors import Kind
from ling_edge.format.weights import Weights
from ling_edge.kernels.interface import CACHE_STEP, CACHE_WIDTH, LOGIT_ROWS

RUNTIME_BYTES = 700_000_000  # CUDA's context, the compiled kernels and the graphs' own buffers
_ALLOCATOR = 1.03  # torch rounds its blocks up
_FRAGMENTS = 1.15  # and buffers that come and go leave gaps


def dense_bytes(weights: Weights) -> int:
    dense = (name for name in weights.running_tensors() if weights.stored[name].kind is not Kind.EXPERTS)
    return round(_ALLOCATOR * sum(map(weights.size, dense)))


def context_bytes(a: Architecture, context: int) -> int:
    """A token has an fp16 entry in each latent cache, its rotation, and the random number that samples it."""
    return round(_ALLOCATOR * (context + CACHE_STEP) * (2 * CACHE_WIDTH * a.mla_layers + 4 * ROPE + 8))


def mtp_bytes(weights: Weights, context: int) -> int:
    """Its weights, experts included, and its latent cache."""
    stored = sum(map(weights.size, weights.mtp_tensors()))
    return round(_ALLOCATOR * (stored + 2 * CACHE_WIDTH * (context + CACHE_STEP))) if stored else 0


def recurrent_bytes(a: Architecture) -> int:
    """KDA's state four times over: the live one and three snapshots on their way to the host."""
    return 4 * 4 * a.kda_layers * a.heads * HEAD * (HEAD + 3 * (TAPS - 1))


def draft_bytes(a: Architecture) -> int:
    """The graphs that check drafts keep their logits and KDA's inputs: two graphs each for 1, 2, 4 and 8 tokens."""
    return 2 * 15 * 4 * (a.vocabulary + a.kda_layers * 5 * a.heads * HEAD)


def working_bytes(a: Architecture, chunk: int) -> int:
    """The buffers that are alive at once in the hungriest block of a prefill, or in scoring its tokens."""
    kda = a.heads * (10 * HEAD + 32)
    mla = a.heads * (2 * HEAD + ROPE + 1 + 7 * LATENT // 2) + CACHE_WIDTH + (a.query_rank or 0)
    experts = a.experts_per_token * (5 * a.expert_width // 2 + a.hidden + 8) + 2 * a.shared_width
    floats = chunk * (max(kda, mla, experts, 5 * a.dense_width // 2) + 4 * a.hidden + 128)
    return round(_FRAGMENTS * 4 * max(floats, 2 * (chunk * a.hidden + LOGIT_ROWS * a.vocabulary)))
