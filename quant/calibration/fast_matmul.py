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
    """Returns the operand in float32, laid out for oneDNN where that is the faster library."""
    return operand.float().to_mkldnn() if _ONEDNN and not operand.is_mkldnn else operand.float()


class FastCpuMatmul(TorchFunctionMode):
    """This mode changes which routine multiplies on the CPU, and so only the order of float32 sums.

    Without instructions for bfloat16, torch's products in it are many times slower than in float32. Those instructions
    sum in float32 and round the result, so doing that by hand is the same arithmetic.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and multiplied_in_float32(args[0]):
            x, weight = args[:2]  # Ling has no biases
            return func(widened(x), widened(weight)).to_dense().to(x.dtype)
        if func is F.scaled_dot_product_attention and multiplied_in_float32(args[0]):
            operands = [operand.float() for operand in args]
            return func(*operands, **kwargs).to(args[0].dtype)
        return func(*args, **kwargs)


@contextmanager
def reduced_precision_matmul() -> Iterator[None]:
    """Lets tensor cores and oneDNN round operands to tf32 or bfloat16. Sums stay in float32."""
    gpu, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = gpu.fp32_precision, cpu.fp32_precision
    gpu.fp32_precision = "tf32"
    cpu.fp32_precision = "bf16"
    try:
        yield
    finally:
        gpu.fp32_precision, cpu.fp32_precision = before
