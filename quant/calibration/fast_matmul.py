"""Faster routes to torch's float matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# torch's default for float32 is MKL, which leaves AVX-512 unused on AMD's processors and takes twice as long there.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_NATIVE_BF16 = _ONEDNN and hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("avx512_bf16")


def multiplied_in_float32(operand: Tensor) -> bool:
    return operand.is_cpu and not (operand.dtype == torch.bfloat16 and _NATIVE_BF16)


def widened(operand: Tensor) -> Tensor:
    return operand.float().to_mkldnn() if _ONEDNN and not operand.is_mkldnn else operand.float()


class FastCpuMatmul(TorchFunctionMode):
    """Changes which routine multiplies, and so only the order of float32 sums.

    Without instructions for bfloat16, torch's products in it are many times slower than in float32. Those instructions
    sum in float32 and round the result, so doing that by hand is the same arithmetic.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and multiplied_in_float32(args[0]):
            return func(widened(args[0]), widened(args[1])).to_dense().to(args[0].dtype)  # Ling has no biases
        if func is F.scaled_dot_product_attention and multiplied_in_float32(args[0]):
            return func(*(operand.float() for operand in args), **kwargs).to(args[0].dtype)
        return func(*args, **kwargs or {})


@contextmanager
def reduced_precision_matmul() -> Iterator[None]:
    """Operands may be rounded to tf32 or bfloat16, and sums stay in float32: tensor cores, or oneDNN on a CPU."""
    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = gpu.fp32_precision, cpu.fp32_precision
    gpu.fp32_precision = "tf32"
    cpu.fp32_precision = "bf16"
    try:
        yield
    finally:
        gpu.fp32_precision, cpu.fp32_precision = before
