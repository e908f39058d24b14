"""Rounds one layer's routed experts, several at a time. It knows nothing of Ling but the SwiGLU."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Protocol

import torch
from torch import Tensor

from ling_edge.format.schemes import INT4, ROTATED, Matrix, Scheme
from ling_edge.host_memory import trim_heap
from ling_edge.quant.rounding.gptq import cost_factor, round_int4
from ling_edge.quant.rounding.matrices import round_matrix

SEARCHED = (ROTATED, INT4)  # the schemes that calibration improves
_TRIM_EXPERTS = 16  # each leaves a hole the size of its Hessian, 26 MB in flash
_BATCH_WEIGHTS = {"cpu": 2**21, "cuda": 2**25}  # of down matrices; a GPU wants few, large launches


class ExpertHessians(Protocol):
    """Tells what an error in each of a layer's experts costs. Calibration supplies one."""

    def hessians(self, expert: int, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the Hessians of the expert's gate_up and down matrices."""


def round_experts(
    experts: Iterable[tuple[Tensor, Tensor]],
    scheme: Scheme,
    calibration: ExpertHessians | None = None,
    portable: bool = False,
) -> Iterator[tuple[Matrix, Matrix]]:
    """From each expert's gate_up [2 W, D] and down [D, W], in order. The work is done on their device."""
    numbered = enumerate(experts)
    for first, (gate_up, down) in numbered:
        if scheme not in SEARCHED:
            yield round_matrix(gate_up, scheme, portable), round_matrix(down, scheme, portable)
            continue
        more = (pair for _, pair in islice(numbered, _BATCH_WEIGHTS[down.device.type] // down.numel()))
        gate_ups, downs = (torch.stack(side).float() for side in zip((gate_up, down), *more, strict=True))
        factors = _factors(calibration, first, gate_ups, scheme) if calibration else (None, None)
        rounded = [round_int4(w, scheme, f, not portable) for w, f in zip((gate_ups, downs), factors, strict=True)]
        del gate_ups, downs, factors  # before the next batch is read
        if calibration and first % _TRIM_EXPERTS < len(rounded[0]):
            trim_heap()
        yield from zip(*rounded, strict=True)


def _factors(calibration: ExpertHessians, first: int, gate_ups: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    count, rows, hidden = gate_ups.shape
    factors = gate_ups.new_empty(count, hidden, hidden), gate_ups.new_empty(count, rows // 2, rows // 2)
    for place, gate_up in enumerate(gate_ups):
        for factor, hessian in zip(factors, calibration.hessians(first + place, gate_up), strict=True):
            factor[place] = cost_factor(hessian, scheme)
    return factors
