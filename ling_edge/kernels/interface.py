"""What the model asks of a backend.

Shapes: T tokens, D hidden size, H heads, W = 128 H, E experts, R routes per token, N slots for sequences.
Activations are float32, with contiguous rows that may be slices of wider ones.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ling_edge.format.architecture import HEAD, LATENT, ROPE
from ling_edge.format.experts import RecordLayout
from ling_edge.format.schemes import Matrix

DECODE_TOKENS = 8  # up to this many, a token's result does not depend on how many are passed with it
LOGIT_ROWS = 128  # scored at a time: 80 MB at Ling's vocabulary. It divides every prefill chunk.
PAGE = 64  # tokens in a page of a latent cache
LEAST_DRAW_WIDTH = 32  # the fewest candidates that sampling sorts
CACHE_WIDTH = LATENT + ROPE
ATTENTION_SCALE = (HEAD + ROPE) ** -0.5
UNIT_EPSILON = 1e-6  # under the root when KDA normalises queries and keys


class Norm(NamedTuple):
    """Holds the parameters of an RMS norm."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Mlp:
    """Holds a SwiGLU MLP: a dense one, a shared expert or a routed expert."""

    gate_up: Matrix  # gate rows, then up rows
    down: Matrix
    limit: float  # the SwiGLU clamp


@dataclass(frozen=True)
class Router:
    """Holds an MoE layer's gate, which picks the best groups of experts and then the best experts in those."""

    matrix: Matrix
    bias: Tensor  # [E], for selection only
    groups: int
    groups_per_token: int
    experts_per_token: int
    scale: float


class ExpertBatch(NamedTuple):
    """Covers a layer's experts from `first` up to `end`. Those that the table gives no slot are not the GPU's."""

    slots: Tensor  # int32 [E]: the slot table for this batch
    first: int
    end: int


class ExpertSupply(Protocol):
    """Fills a pool that is too small for all of the experts. It may have the CPU compute some of them instead."""

    def fetch(self, routes: "Routes") -> None:
        """Brings a decode step's experts into the pool, and updates the bank's slot table.

        A route that the CPU takes gets a weight of zero, and its expert no slot.
        """

    def add_shared(self, out: Tensor) -> None:
        """Adds the weighted results of the routes that the CPU took in the last `fetch` to out [T, D]."""

    def batches(self, x: Tensor, norm: Norm, experts: Tensor, routed: Tensor) -> Iterator[ExpertBatch]:
        """Brings a prefill's experts [T, R] into the pool in batches. Each is valid until the next is taken.

        For the routes that the CPU takes, it writes the experts' results for norm(x) into `routed` [T R, D].
        """


@dataclass(frozen=True)
class ExpertBank:
    """Says where a layer's routed experts are: a pool of records, and the slot table that finds them in it."""

    pool: Tensor  # uint8 [slots, record bytes]
    slots: Tensor  # int32 [E]: where in the pool each expert lies
    layout: RecordLayout
    limit: float  # the SwiGLU clamp
    supply: ExpertSupply | None = None  # only the CUDA backend takes one


class Routes(NamedTuple):
    """Holds the experts that the router chose for each token, and their weights."""

    bank: ExpertBank
    experts: Tensor  # int32 [T, R], best first
    weights: Tensor  # [T, R]
    inputs: Tensor | None = None  # norm(x) as the experts take it, if the backend readies that while routing


@dataclass(frozen=True)
class KdaWeights:
    """Holds the parameters of a KDA layer, apart from its projections."""

    convolution: Tensor  # [4, 3 W], oldest tap first
    decay_rate: Tensor  # [H]
    decay_bias: Tensor  # [W]
    decay_floor: float
    norm: Norm


class KdaState(NamedTuple):
    """Holds the recurrent state of one KDA layer. That of a whole pool has a first axis [N] more."""

    window: Tensor  # [3, 3 W]: the last inputs of the convolution, oldest first
    memory: Tensor  # [H, 128 keys, 128 values]


@dataclass(frozen=True)
class MlaWeights:
    """Holds the parameters that MLA needs to attend over latents."""

    latent_norm: Norm
    key_up: Matrix  # [512 H, 128]: takes each head's query into latent space
    value_up: Matrix  # [128 H, 512]


class LatentCache(NamedTuple):
    """Holds the paged KV cache of one MLA layer, and says where a pass's T tokens belong in it.

    In a prefill S is 1, and the tokens follow each other. In a decode pass S is T, and each has a place of its own.
    """

    entries: Tensor  # [PAGE * pages, 576]: a normalised latent, then the rotated key
    rotations: Tensor  # [positions, 32, 2]: cosine and sine
    page_table: Tensor  # int32 [N, pages of a sequence]: the pages of each slot's sequence, in order
    slots: Tensor  # int32 [S]
    positions: Tensor  # int32 [S]


class Run(NamedTuple):
    """A run is the rows of a decode pass that belong to one sequence. A table int32 [T, 4] holds a pass's runs."""

    slot: int
    first: int
    length: int  # 0 in the table's unused rows, which come last
    advance: bool  # whether the recurrent state takes the rows in


class SamplingBuffers(NamedTuple):
    """Holds one sequence's sampling settings in buffers on the device."""

    bias: Tensor  # [vocabulary], added to the logits; minus infinity forbids a token
    settings: Tensor  # float64: temperature, top-p and top-k
    uniforms: Tensor  # float64, one for each token of the reply
    width: int  # the candidates that are sorted, at least top-k


def streams(device: torch.device) -> Any:
    """Returns torch's module of streams and events for a device. The CPU's do nothing."""
    return torch.cuda if device.type == "cuda" else torch.cpu


class Backend(Protocol):
    """Supplies the few coarse operations that the model is written in. `ReferenceBackend` specifies each."""

    device: torch.device
    cache_dtype: torch.dtype
    prefill_chunk: int

    def defer[Result](self, work: Callable[[], Result], /) -> Result:
        """Returns the result of `work`. Its operations may be deferred, and run together once it has returned."""

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """Records `work` without running it, and returns a function that replays it on the same tensors."""

    def enqueue(self, work: Callable[[], object]) -> None:
        """Runs torch's own operations on a backend's tensors, in their place among deferred or recorded ones."""

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        """Returns the rows [T, D] for int64 tokens [T] on the device. The bf16 table is in RAM, pinned for a GPU."""

    def draw(self, logits: Tensor, buffers: SamplingBuffers, index: int) -> Tensor:
        """Samples a reply's int64 token [1] at `index` from logits [vocabulary], or -1 if they are not finite."""

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        extra: Matrix | None = None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Multiplies norm(x) by the rows of `matrix` and then those of `extra`, and adds the residual."""

    def score(self, x: Tensor, head: Matrix, norm: Norm, buffers: SamplingBuffers) -> Tensor:
        """Returns the logits, as `linear` would. Those of tokens that `buffers` cannot draw may be approximate."""

    def route(self, x: Tensor, norm: Norm, router: Router, bank: ExpertBank) -> Routes:
        """Chooses and weighs experts for norm(x), in float32."""

    def feed_forward(self, x: Tensor, norm: Norm, mlp: Mlp, routes: Routes | None) -> Tensor:
        """Returns x + mlp(norm(x)) + the routed experts of norm(x), summed in a fixed order."""

    def kda(self, projected: Tensor, weights: KdaWeights, state: KdaState) -> Tensor:
        """Turns one sequence's q, k, v, f, g and beta [T, 5 W + H] into the gated output [T, W]."""

    def kda_step(self, projected: Tensor, weights: KdaWeights, pool: KdaState, runs: Tensor) -> Tensor:
        """Does the same for each `Run` of a decode pass. The output of a row that is in no run means nothing."""

    def append(self, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> None:
        """Writes the T entries into the cache as `attend` does, without attending."""

    def attend(self, query: Tensor, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> Tensor:
        """Turns queries [T, 192 H] and latent, key and gates [T, 576 + H] into the gated output [T, W].

        It writes the T entries into the cache, and leaves the cache's positions alone.
        """
