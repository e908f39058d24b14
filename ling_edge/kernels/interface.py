"""What the model asks of a backend.

Shapes: T tokens, D hidden size, H heads, W = 128 H, E experts, R routes per token, C cache capacity.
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
CACHE_STEP = 256  # a latent cache's capacity is a multiple of this
LEAST_DRAW_WIDTH = 32
CACHE_WIDTH = LATENT + ROPE
ATTENTION_SCALE = (HEAD + ROPE) ** -0.5
UNIT_EPSILON = 1e-6  # under the root when KDA normalises queries and keys


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix  # gate rows, then up rows
    down: Matrix
    limit: float  # the SwiGLU clamp


@dataclass(frozen=True)
class Router:
    matrix: Matrix
    bias: Tensor  # [E], for selection only
    groups: int
    groups_per_token: int
    experts_per_token: int
    scale: float


class ExpertBatch(NamedTuple):
    """The experts from `first` up to `end`, of which all that have a route are in the pool."""

    slots: Tensor
    first: int
    end: int


class ExpertSupply(Protocol):
    """Keeps a pool that is too small for all of the experts. Both methods take the routes [T, R]."""

    def fetch(self, experts: Tensor) -> None:
        """For a decode step: afterwards the bank's slots hold them all."""

    def batches(self, experts: Tensor) -> Iterator[ExpertBatch]:
        """For a prefill: each is valid until the next is taken."""


@dataclass(frozen=True)
class ExpertBank:
    pool: Tensor  # uint8 [slots, record bytes]
    slots: Tensor  # int32 [E]: where in the pool each expert lies
    layout: RecordLayout
    limit: float
    supply: ExpertSupply | None = None  # only the CUDA backend takes one


class Routes(NamedTuple):
    bank: ExpertBank
    experts: Tensor  # int32 [T, R], best first
    weights: Tensor  # [T, R]
    inputs: Tensor | None = None  # [T, D]: norm(x) as the experts take it, if the backend readies that while routing


@dataclass(frozen=True)
class KdaWeights:
    convolution: Tensor  # [4, 3 W], oldest tap first
    decay_rate: Tensor  # [H]
    decay_bias: Tensor  # [W]
    decay_floor: float
    norm: Norm


class KdaState(NamedTuple):
    window: Tensor  # [3, 3 W]: the last inputs of the convolution, oldest first
    memory: Tensor  # [H, 128 keys, 128 values]


@dataclass(frozen=True)
class MlaWeights:
    latent_norm: Norm
    key_up: Matrix  # [512 H, 128]: takes each head's query into latent space
    value_up: Matrix  # [128 H, 512]


class LatentCache(NamedTuple):
    entries: Tensor  # [C, 576]: a normalised latent, then the rotated key
    rotations: Tensor  # [C, 32, 2]: cosine and sine
    position: Tensor  # int32 [1]: where the first of the T tokens goes


class SamplingBuffers(NamedTuple):
    """How to sample. It is all in buffers on the device, so that a recorded graph can."""

    bias: Tensor  # [vocabulary], added to the logits; minus infinity forbids a token
    settings: Tensor  # float64: temperature, top-p and top-k
    uniforms: Tensor  # float64, by the drawn token's position
    width: int  # the candidates that are sorted, at least top-k


def streams(device: torch.device) -> Any:
    """torch's streams and events for a device. The CPU's do nothing."""
    return torch.cuda if device.type == "cuda" else torch.cpu


class Backend(Protocol):
    device: torch.device
    cache_dtype: torch.dtype
    prefill_chunk: int

    def defer(self, work: Callable[[], Tensor], /) -> Tensor:
        """The operations of `work` may be put off until it has returned."""

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """What does the operations of `work` again, on the same tensors. They are not done now."""

    def enqueue(self, work: Callable[[], object]) -> None:
        """For torch's own operations on a backend's tensors, so that `batch` and `record` keep them in their place."""

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        """[T, D]: the rows of a bf16 table in host memory, pinned for a GPU, that int64 [T] on the device name."""

    def draw(self, logits: Tensor, buffers: SamplingBuffers, position: Tensor) -> Tensor:
        """The int64 token [1] for `position` [1] from logits [vocabulary], or -1 if they are not finite."""

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        extra: Matrix | None = None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """norm(x) through the rows of `matrix` and then those of `extra`, plus the residual."""

    def score(self, x: Tensor, head: Matrix, norm: Norm, buffers: SamplingBuffers) -> Tensor:
        """As `linear`, but the logits of tokens that `how` cannot draw may be rough."""

    def route(self, x: Tensor, norm: Norm, router: Router, bank: ExpertBank) -> Routes:
        """Chooses and weighs experts for norm(x), in float32."""

    def feed_forward(self, x: Tensor, norm: Norm, mlp: Mlp, routes: Routes | None) -> Tensor:
        """x + mlp(norm(x)) + the routed experts of norm(x), summed in a fixed order."""

    def kda(self, projected: Tensor, weights: KdaWeights, state: KdaState, advance: bool) -> Tensor:
        """From q, k, v, f, g and beta [T, 5 W + H] to the gated output [T, W]. The state changes only on `advance`."""

    def append(self, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> None:
        """The part of `attend` that writes the cache."""

    def attend(self, query: Tensor, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> Tensor:
        """From queries [T, 192 H] and latent, key and gates [T, 576 + H] to the gated output [T, W].

        Writes the T entries into the cache, and leaves its position alone.
        """
