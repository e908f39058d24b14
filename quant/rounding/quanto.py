"""The only use of optimum-quanto. Its model wrapper skips Ling's experts, so only its primitives serve."""

import torch
from optimum.quanto import AbsmaxOptimizer, MaxOptimizer, qfloat8_e4m3fn, qint4, quantize_weight
from torch import Tensor

from ling_edge.format.schemes import FP8, SHIFTED, Matrix

_TINY = torch.finfo(torch.float32).tiny


def round_fp8(weights: Tensor, by_row: bool) -> Matrix:
    rows, columns = weights.shape
    groups = weights.float().reshape(-1, columns if by_row else FP8.group)
    scales = AbsmaxOptimizer()(groups, qfloat8_e4m3fn, axis=0).clamp_min(_TINY)
    codes = quantize_weight(groups, qfloat8_e4m3fn, axis=0, scale=scales, optimized=False)._data.view(torch.uint8)
    return Matrix.pack(FP8, codes.view(rows, columns), scales.view(rows, -1).expand(rows, columns // FP8.group))


def round_int4(weights: Tensor) -> Matrix:
    """Rounds as quanto does a bf16 model: the range of each 128 weights in 15 steps, with a bf16 scale and shift."""
    weights = weights.bfloat16().contiguous()
    scales, shifts = MaxOptimizer()(weights, qint4, axis=0, group_size=SHIFTED.group)
    scales = torch.maximum(scales, shifts.abs() / 4096).clamp_min(_TINY)  # a constant group would divide by zero
    # This is the operator under `quantize_weight`, whose own result unpacks only through a C++ extension.
    codes = torch.ops.quanto.quantize_affine(weights, qint4.bits, 0, SHIFTED.group, scales, shifts)
    return Matrix.pack(SHIFTED, codes.view(weights.shape), scales.view(len(weights), -1), shifts.view(len(weights), -1))
