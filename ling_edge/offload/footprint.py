"""The GPU memory that a model needs beside its routed experts. Tests hold these to what is really allocated."""

from ling_edge.format.architecture import HEAD, LATENT, ROPE, TAPS, Architecture
from ling_edge.format.tensors import Kind
from ling_edge.format.weights import Weights
from ling_edge.kernels.interface import CACHE_WIDTH, DECODE_TOKENS, LOGIT_ROWS, PAGE

RUNTIME_BYTES = 700_000_000  # CUDA's context, the compiled kernels and the graphs' own buffers
LEAST_SLOTS = 4  # for sequences; those that are free hold a prefill's snapshots on their way to the host
_SPARE_TOKENS = 4 * PAGE  # in the pool, beyond the context
_ALLOCATOR = 1.03  # torch rounds its blocks up
_FRAGMENTS = 1.15  # buffers that come and go leave gaps
_FLOAT_BYTES = 4
_ENTRY_BYTES = 2 * CACHE_WIDTH  # of a token in one latent cache, in fp16


def dense_bytes(weights: Weights) -> int:
    dense = (name for name in weights.running_tensors() if weights.stored[name].kind is not Kind.EXPERTS)
    return round(_ALLOCATOR * sum(map(weights.size, dense)))


def context_bytes(a: Architecture, context: int) -> int:
    """A token has an entry in each latent cache, its rotation, and the float64 random number that samples it."""
    token_bytes = _ENTRY_BYTES * a.mla_layers + _FLOAT_BYTES * ROPE + 8
    return round(_ALLOCATOR * (context + _SPARE_TOKENS) * token_bytes)


def mtp_bytes(weights: Weights, context: int, experts: bool = True) -> int:
    """The MTP layer takes its weights, with or without its routed experts, and a latent cache."""
    names = [name for name in weights.mtp_tensors() if experts or weights.stored[name].kind is not Kind.EXPERTS]
    stored = sum(map(weights.size, names))
    if not stored:
        return 0
    return round(_ALLOCATOR * (stored + _ENTRY_BYTES * (context + _SPARE_TOKENS)))


def recurrent_bytes(a: Architecture) -> int:
    """Counts KDA's state in one slot."""
    head_floats = HEAD * HEAD + 3 * (TAPS - 1) * HEAD  # its memory, and the convolution's last inputs
    return _FLOAT_BYTES * a.kda_layers * a.heads * head_floats


def graph_bytes(a: Architecture) -> int:
    """There is a graph for each size of a decode pass, and it keeps its logits and KDA's inputs."""
    tokens = sum(range(DECODE_TOKENS + 1))
    token_floats = a.vocabulary + a.kda_layers * 5 * a.heads * HEAD
    return _FLOAT_BYTES * tokens * token_floats


def block_bytes(a: Architecture, chunk: int) -> int:
    """Counts the buffers that are alive at once inside the hungriest block of a prefill."""
    # These four are floats for each token.
    kda = a.heads * (10 * HEAD + 32)
    mla = a.heads * (2 * HEAD + ROPE + 1 + 7 * LATENT // 2) + CACHE_WIDTH + (a.query_rank or 0)
    experts = a.experts_per_token * (5 * a.expert_width // 2 + a.hidden + 8) + 2 * a.shared_width
    mlp = 5 * a.dense_width // 2
    return round(_FRAGMENTS * _FLOAT_BYTES * chunk * max(kda, mla, experts, mlp))


def working_bytes(a: Architecture, chunk: int) -> int:
    return block_bytes(a, chunk) + pass_bytes(a, chunk)


def pass_bytes(a: Architecture, chunk: int, mtp: bool = False) -> int:
    """Counts what a prefill holds outside its blocks: the hidden states, and afterwards the scores of its tokens."""
    copies = 9 if mtp else 5  # of the hidden states; the MTP layer normalises two of them and joins those
    prefill_floats = chunk * (copies * a.hidden + 128)
    scoring_floats = 2 * (chunk * a.hidden + LOGIT_ROWS * a.vocabulary)
    scoring_state_bytes = recurrent_bytes(a) + context_bytes(a, chunk)  # it runs beside the pool's sequences
    scoring_bytes = _FRAGMENTS * _FLOAT_BYTES * scoring_floats + scoring_state_bytes
    return round(max(_FRAGMENTS * _FLOAT_BYTES * prefill_floats, scoring_bytes))
