"""The only use of optimum-quanto. Its model wrapper skips Ling's experts, so only its primitives serve."""

import torch
from optimum.quanto import AbsmaxOptimizer, qfloat8_e4m3fn, quantize_weight
from torch import Tensor


def round_fp8(groups: Tensor) -> tuple[Tensor, Tensor]:
    """From float32 [groups, size] to e4m3 bytes and a scale for each group."""
    scales = AbsmaxOptimizer()(groups, qfloat8_e4m3fn, axis=0).clamp_min(torch.finfo(torch.float32).tiny)
    rounded = quantize_weight(groups, qfloat8_e4m3fn, axis=0, scale=scales, optimized=False)
    return rounded._data.view(torch.uint8), scales
