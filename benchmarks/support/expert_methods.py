"""The ways to round one layer of Granite's experts, ours and llama.cpp's, by name."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.support.granite import Expert, HiddenStates
from benchmarks.support.peer import Peer
from ling_edge.format.schemes import FP8, INT4, ROTATED, SHIFTED, TRELLISES, Matrix, Scheme
from ling_edge.quant.calibration.hessians import CalibrationInputs, Hessians
from ling_edge.quant.rounding.experts import round_experts
from ling_edge.quant.rounding.matrices import round_matrix

DEFAULT = "calibrated"
# Flash sends 8 of 512 experts each of 262,144 tokens. Granite sends 8 of 32, so this many give its experts as many.
FLASH_TOKENS = 16384

Rounded = tuple[Tensor, int]  # the weights that the stored bytes stand for, and how many bytes


class _SharedInputs(CalibrationInputs):
    """These inputs keep each expert's Hessians, which are the same at every size and take most of the time."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._kept: dict[int, Hessians] = {}

    def hessians(self, expert: int, gate_up: Tensor) -> Hessians:
        if expert not in self._kept:
            self._kept[expert] = super().hessians(expert, gate_up)
        return self._kept[expert]


class Layer:
    """This holds one layer's experts, and has a method for each way to round them."""

    def __init__(self, module: nn.Module, calibration: HiddenStates, peer: Peer) -> None:
        stacks = module.block_sparse_moe.experts
        self._peer = peer
        self.experts: list[Expert] = list(zip(stacks.gate_up_proj, stacks.down_proj, strict=True))
        self._routed = calibration.attend_and_route(module)
        self.importances = calibration.add_experts(module, self.experts, *self._routed)
        self._inputs: dict[tuple[int | None, str | None], CalibrationInputs] = {}

    def calibrated(
        self, scheme: Scheme, portable: bool = False, tokens: int | None = None, release: str | None = None
    ) -> Iterator[tuple[Matrix, Matrix]]:
        """It reads only the first `tokens` of the text, and starts from the weights as a `release` holds them."""
        if (tokens, release) not in self._inputs:
            routed = (part[:tokens] for part in self._routed)
            self._inputs[tokens, release] = _SharedInputs(*routed, len(self.experts), math.inf)
        experts = self.experts
        if release:
            experts = [tuple(RELEASES[release](matrix).dequantize() for matrix in expert) for expert in experts]
        return round_experts(experts, scheme, self._inputs[tokens, release], portable)

    def uncalibrated(self, scheme: Scheme) -> Iterator[tuple[Matrix, Matrix]]:
        return round_experts(self.experts, scheme)

    def as_int4_release(self) -> Iterator[tuple[Matrix, Matrix]]:
        return ((_as_int4_release(gate_up), _as_int4_release(down)) for gate_up, down in self.experts)

    def theirs(self, kind: str, imatrix: bool = True) -> Iterator[Rounded]:
        matrices = [matrix for expert in self.experts for matrix in expert]
        importances = [each if imatrix else None for pair in self.importances for each in pair]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            yield from pool.map(self._peer.ggml.round, matrices, [kind] * len(matrices), importances)


def _as_int4_release(weights: Tensor) -> Matrix:
    """Puts each group's largest magnitude at level 7, as the official int4 release does."""
    groups = weights.unflatten(1, (-1, INT4.group))
    scales = (groups.abs().amax(2, keepdim=True) / 7).clamp_min(1e-30).bfloat16()
    codes = ((groups / scales).round().clamp(-7, 7) + INT4.zero).to(torch.uint8)
    return Matrix.pack(INT4, codes.flatten(1), scales[..., 0])


RELEASES = {"int4": _as_int4_release, "fp8": partial(round_matrix, scheme=FP8)}


class Method(NamedTuple):
    """A method rounds a layer. Ours have a peer, and some the most that their KL may be over the peer's."""

    round: Callable[[Layer], Iterator[Rounded]]
    peer: str | None = None
    target: float | None = None


def _ours(rounding: Callable, peer: str = "Q4_K", target: float | None = None, **options: object) -> Method:
    def read_back(layer: Layer) -> Iterator[Rounded]:
        for pair in rounding(layer, **options):
            yield from ((matrix.dequantize(), matrix.tiles.nbytes) for matrix in pair)

    return Method(read_back, peer, target)


def name_for(bits: float) -> str:
    return f"{bits:g}-bit" if bits in TRELLISES else DEFAULT


# By our bits: llama.cpp's best type of about that size, and the target.
PEERS = {
    2: ("IQ2_XXS", 0.5),
    2.25: ("IQ2_XS", None),
    2.5: ("IQ2_S", 0.5),
    2.75: ("IQ2_S", None),
    3: ("IQ3_XXS", 0.5),
    3.25: ("IQ3_S", None),
    3.5: ("IQ3_S", 0.5),
    3.75: ("IQ4_XS", None),
    4: ("Q4_K", 0.8),
    4.25: ("IQ4_XS", None),
    4.5: ("Q4_K", 0.8),
}


def _all_methods() -> Iterator[tuple[str, Method]]:
    for bits, (peer, target) in PEERS.items():
        name = name_for(bits)
        scheme = TRELLISES.get(bits, ROTATED)
        yield name, _ours(Layer.calibrated, peer, target, scheme=scheme)
        yield f"{name}-flash-tokens", _ours(Layer.calibrated, peer, scheme=scheme, tokens=FLASH_TOKENS)
        for release in RELEASES:
            yield f"{name}-from-{release}", _ours(Layer.calibrated, peer, scheme=scheme, release=release)
        yield peer, Method(partial(Layer.theirs, kind=peer.lower().replace("_k", "_K")))
    yield "fast", _ours(Layer.uncalibrated, "Q4_K-no-imatrix", 1.0, scheme=ROTATED)
    yield "portable", _ours(Layer.calibrated, scheme=INT4, portable=True)
    yield "fp8", _ours(Layer.uncalibrated, target=0.25, scheme=FP8)
    yield "quanto", _ours(Layer.uncalibrated, scheme=SHIFTED)
    yield "plain", _ours(Layer.as_int4_release)
    yield "Q4_K-no-imatrix", Method(partial(Layer.theirs, kind="q4_K", imatrix=False))


METHODS = dict(_all_methods())
