"""What the CPU kernels' int8 activations add to the KL of the rounded weights, on Granite's real activations.

    python -m benchmarks.kernel_accuracy [--max-tokens N]

Experts get the default calibrated int4, and attention and the head int8. The same packed weights then run once in
float32 and once through the kernels.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.granite import HiddenStates, open_granite
from ling_edge.format.schemes import INT8, ROTATED, Matrix
from ling_edge.kernels.cpu.backend import CpuBackend
from ling_edge.quant.calibration.fast_matmul import FastCpuMatmul
from ling_edge.quant.calibration.hessians import CalibrationInputs
from ling_edge.quant.evaluation import intervals
from ling_edge.quant.evaluation.passages import Text
from ling_edge.quant.evaluation.trace import compare_logits
from ling_edge.quant.rounding.experts import round_experts
from ling_edge.quant.rounding.matrices import round_matrix

TARGET = 1.10
_BACKEND = CpuBackend()


class ThroughKernels:
    """This stands in for a weight in torch's `linear`, and multiplies on the CPU kernels."""

    worst_outlier = 0.0  # in mean magnitudes of its row

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.shape = (matrix.rows, matrix.columns)

    @classmethod
    def __torch_function__(cls, function: object, kinds: object, arguments: Any, options: object = None) -> Tensor:
        x, weight = arguments[:2]
        cls.worst_outlier = max(cls.worst_outlier, float((x.abs().amax(-1) / x.abs().mean(-1)).max()))
        return _BACKEND.linear(x.flatten(0, -2).contiguous(), weight.matrix).unflatten(0, x.shape[:-1])


FORMS: tuple[Callable[[Matrix], Any], ...] = Matrix.dequantize, ThroughKernels


def _replace_weight(module: nn.Module, weight: object) -> None:
    del module.weight
    module.weight = weight


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--max-tokens", type=int, default=8192)
    parser.add_argument("--calibration-tokens", type=int)
    options = parser.parse_args()
    model, sequences, passages = open_granite(Text.read(None), options.max_tokens, options.calibration_tokens)
    trunk = model.model
    held_out = [passage.inputs for passage in passages]
    calibration, reference, *quantized = (
        HiddenStates(trunk, each) for each in (sequences, held_out, held_out, held_out)
    )
    for module in trunk.layers:
        stacks = module.float().block_sparse_moe.experts
        experts = list(zip(stacks.gate_up_proj, stacks.down_proj, strict=True))
        with FastCpuMatmul():
            routed = calibration.attend_and_route(module)
            calibration.add_experts(module, experts, *routed)
            rounded = list(round_experts(experts, ROTATED, CalibrationInputs(*routed, len(experts), np.inf), False))
        reference.add_experts(module, experts, *reference.attend_and_route(module))
        dense = {part: round_matrix(part.weight, INT8) for part in module.self_attn.children()}
        for hidden_states, form in zip(quantized, FORMS, strict=True):
            for part, matrix in dense.items():
                _replace_weight(part, form(matrix))
            hidden_states.add_experts(
                module, [tuple(map(form, pair)) for pair in rounded], *hidden_states.attend_and_route(module)
            )
        module.to("meta")
    head = model.lm_head.float().weight
    norm = trunk.norm.float()
    scores = []
    heads = [head, *(form(round_matrix(head, INT8)) for form in FORMS)]
    for rows in torch.arange(len(reference.x)).split(128):
        expected, *found = (
            nn.functional.linear(norm(hidden_states.x[rows]), weight) / model.config.logits_scaling
            for hidden_states, weight in zip((reference, *quantized), heads, strict=True)
        )
        scores.append(torch.stack([compare_logits(logits, expected, expected.argmax(1))[0] for logits in found]))
    plain, kernels = torch.cat(scores, dim=1).double().numpy()
    ratio, interval = intervals.ratio(kernels, plain, np.repeat(range(len(held_out)), [*map(len, held_out)]), True)
    print(f"KL over {len(plain):,} tokens: {plain.mean():.5f} in float32, {kernels.mean():.5f} through the kernels")
    print(f"That is {ratio:.3f} times as much (95%: {np.round(interval or [], 3)}); the target is under {TARGET:.2f}")
    print(f"The largest activation was {ThroughKernels.worst_outlier:.0f} times its row's mean magnitude")


if __name__ == "__main__":
    with torch.no_grad():
        main()
