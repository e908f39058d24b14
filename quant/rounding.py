"""Rounds float weights to a scheme, without calibration text."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ling_edge.format.schemes import BF16, FP8, INT4, INT8, Matrix, Scheme
from ling_edge.kernels.cpu.compilation import Floats, kernel
from ling_edge.kernels.cpu.vector import fma, load, maximum, minimum, rounded, splat, store

# Codes run from -8 to 7. Each trial puts a group's extreme weight at one of these levels: mostly on the longer,
# negative side, which the sign of the scale allows whichever sign the weight has.
_TRIAL_LEVELS = np.concatenate([np.linspace(-9.0, -6.6, 13), [6.6, 7.0, 7.4]]).astype(np.float32)
_TRIALS, _GROUP = len(_TRIAL_LEVELS), INT4.group
_SMALLEST_SCALE = 1e-30


def round_matrix(weights: Tensor, scheme: Scheme) -> Matrix:
    if scheme is BF16:
        return Matrix.pack(scheme, weights.bfloat16())
    groups = weights.float().reshape(-1, scheme.group)
    if scheme is FP8:
        from ling_edge.quant.quanto import round_fp8  # takes seconds to import

        codes, scales = round_fp8(groups)
    else:
        scales = (_int4_scales(groups) if scheme is INT4 else groups.abs().amax(1) / (INT8.zero - 1)).bfloat16()
        steps = torch.where(scales.abs() > _SMALLEST_SCALE, scales.float(), torch.inf)
        levels = (groups / steps[:, None]).round_().clamp_(-scheme.zero, scheme.zero - 1)
        codes = levels.add_(scheme.zero).to(torch.uint8)
    return Matrix.pack(scheme, codes.view(weights.shape), scales.view(len(weights), -1))


def _int4_scales(groups: Tensor) -> Tensor:
    scales = torch.empty(len(groups))
    _search_scales(groups.contiguous().numpy(), _TRIAL_LEVELS, scales.numpy())
    return scales


@kernel("f4[:, ::1], f4[::1], f4[::1]")
def _search_scales(groups: Floats, trial_levels: Floats, scales: Floats) -> None:
    """The least-squares scale of whichever trial's codes fit best. The trials lie in the lanes of a vector."""
    for batch in prange((len(groups) + 255) // 256):
        fits, merits = np.empty(_TRIALS, np.float32), np.empty(_TRIALS, np.float32)
        for group in range(batch * 256, min(batch * 256 + 256, len(groups))):
            low = high = np.float32(_SMALLEST_SCALE)
            for column in range(_GROUP):
                low, high = min(low, groups[group, column]), max(high, groups[group, column])
            inverses = load(trial_levels, 0, _TRIALS) / (high if high > -low else low)
            agreement, energy = splat(0, _TRIALS), splat(_SMALLEST_SCALE, _TRIALS)
            for column in range(_GROUP):
                levels = minimum(maximum(rounded(inverses * groups[group, column]), -8), 7)
                agreement, energy = fma(levels, groups[group, column], agreement), fma(levels, levels, energy)
            store(fits, 0, agreement / energy)
            store(merits, 0, agreement / energy * agreement)
            best = 0
            for trial in range(1, _TRIALS):
                best = trial if merits[trial] > merits[best] else best
            scales[group] = fits[best]
