"""The whole of Granite, quantized and run through the CPU kernels, beside llama.cpp running its own Q4_K_M.

    python -m benchmarks.whole_model [--bits B] [--max-tokens N] [--json FILE]

The experts are rounded once, and attention and the head in each dense scheme. The int8 model also runs in float32,
which shows what the kernels' int8 activations add. llama-quantize chooses and rounds the peer's types, with an
importance matrix from the same calibration tokens.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.support.expert_methods import PEERS, Layer
from benchmarks.support.granite import HiddenStates, download, open_granite
from benchmarks.support.peer import WORK, Peer
from ling_edge.format.head import with_mean
from ling_edge.format.schemes import INT5, INT6, INT8, ROTATED, TRELLISES, Matrix, Scheme
from ling_edge.kernels.cpu.backend import CpuBackend
from ling_edge.quant.calibration.fast_matmul import FastCpuMatmul
from ling_edge.quant.calibration.hessians import InputMoments
from ling_edge.quant.evaluation import intervals
from ling_edge.quant.evaluation.passages import Text
from ling_edge.quant.evaluation.trace import compare_logits
from ling_edge.quant.rounding.gptq import cost_factor
from ling_edge.quant.rounding.head import round_head
from ling_edge.quant.rounding.matrices import round_matrix

PEER = "Q4_K_M"
IN_FLOAT32 = "int8, in float32"
# A model, its baseline, and the most that their ratio may be with int4 experts.
TARGETS = (("int8", IN_FLOAT32, 1.1), ("int6", "int8", 1.15), ("int6", PEER, 0.5), ("int4-rotated", PEER, 1.0))
_GGUF_NAMES = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"}
_BACKEND = CpuBackend()


class ThroughKernels:
    """This stands in for a weight in torch's `linear`, and multiplies on the CPU kernels."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.shape = (matrix.rows, matrix.columns)

    @classmethod
    def __torch_function__(cls, function: object, kinds: object, arguments: Any, options: object = None) -> Tensor:
        x, weight = arguments[:2]
        return _BACKEND.linear(x.flatten(0, -2).contiguous(), weight.matrix).unflatten(0, x.shape[:-1])


# By name: the dense scheme, and what stands for a packed matrix in the model.
MODELS: dict[str, tuple[Scheme, Callable[[Matrix], Any]]] = {IN_FLOAT32: (INT8, Matrix.dequantize)}
MODELS |= {scheme.code: (scheme, ThroughKernels) for scheme in (INT8, INT6, INT5, ROTATED)}


class Inputs:
    """This gathers what each side's calibration needs of a dense matrix's inputs."""

    def __init__(self, module: nn.Module) -> None:
        self.moments = InputMoments()
        self.squares = torch.zeros(module.in_features)
        self.hook = module.register_forward_pre_hook(self._add)

    def _add(self, module: nn.Module, arguments: tuple[Tensor]) -> None:
        x = arguments[0].flatten(0, -2)
        self.moments.add(x)
        self.squares += x.square().sum(0)


def _replace_weight(module: nn.Module, weight: object) -> None:
    del module.weight
    module.weight = weight


def run_trunk(
    trunk: nn.Module, experts: Scheme, calibration: HiddenStates, held_out: dict[str, HiddenStates], peer: Peer
) -> dict[str, Tensor]:
    """Takes all hidden states through the layers, and returns llama.cpp's importance matrices by tensor name."""
    importances = {}
    for number, module in enumerate(trunk.layers):
        print(f"Layer {number + 1} of {len(trunk.layers)}", end="\r", flush=True)
        attention = dict(module.float().self_attn.named_children())
        inputs = dict.fromkeys(attention, Inputs(attention["q_proj"])) | {"o_proj": Inputs(attention["o_proj"])}
        with FastCpuMatmul():
            layer = Layer(module, calibration, peer)
            for each in inputs.values():
                each.hook.remove()
            held_out["bf16"].add_experts(module, layer.experts, *held_out["bf16"].attend_and_route(module))
        gate_ups, downs = map(torch.stack, zip(*layer.importances, strict=True))
        by_part = {_GGUF_NAMES[name]: each.squares[None] / len(calibration.x) for name, each in inputs.items()}
        by_part |= {"ffn_gate_exps": gate_ups, "ffn_up_exps": gate_ups, "ffn_down_exps": downs}
        importances |= {f"blk.{number}.{part}.weight": values for part, values in by_part.items()}

        rounded = list(layer.calibrated(experts))
        weights = {name: part.weight for name, part in attention.items()}
        for model, (dense, form) in MODELS.items():
            for name, part in attention.items():
                factor = cost_factor(inputs[name].moments.hessian(), dense)
                _replace_weight(part, form(round_matrix(weights[name], dense, factor=factor)))
            stand_ins = [tuple(map(form, pair)) for pair in rounded]
            held_out[model].add_experts(module, stand_ins, *held_out[model].attend_and_route(module))
        module.to("meta")
    return importances


def measure(
    model: nn.Module, experts: Scheme, sequences: list[list[int]], passages: list[list[int]], peer: Peer
) -> dict[str, np.ndarray]:
    """Returns each model's KL by token."""
    calibration = HiddenStates(model.model, sequences)
    held_out = {name: HiddenStates(model.model, passages) for name in ("bf16", *MODELS)}
    importances = run_trunk(model.model, experts, calibration, held_out, peer)
    norm = model.model.norm.float()
    head = model.lm_head.float().weight
    moments = InputMoments()
    moments.add(norm(calibration.x))
    heads = {name: form(round_head(head, dense, moments.hessian())) for name, (dense, form) in MODELS.items()}
    scores = {name: list[Tensor]() for name in (*MODELS, PEER)}
    with tempfile.TemporaryDirectory() as folder:
        gguf = peer.quantize_checkpoint(download(), Path(folder), PEER, importances)
        places = torch.arange(sum(map(len, passages))).split([*map(len, passages)])
        for passage, rows in zip(passages, places, strict=True):
            expected = norm(held_out["bf16"].x[rows]) @ head.T / model.config.logits_scaling
            found = {PEER: peer.logits(gguf, passage)}
            for name, (dense, _) in MODELS.items():
                products = nn.functional.linear(norm(held_out[name].x[rows]), heads[name])
                found[name] = with_mean(products, dense) / model.config.logits_scaling
            for name, logits in found.items():
                scores[name].append(compare_logits(logits, expected, expected.argmax(1))[0])
    return {name: torch.cat(parts).double().numpy() for name, parts in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bits", type=float, choices=PEERS, default=4.5, metavar="B", help="of the experts")
    parser.add_argument("--max-tokens", type=int, default=16384, help="of the held-out text")
    parser.add_argument("--calibration-tokens", type=int)
    parser.add_argument("--work", type=Path, default=WORK, help="where llama.cpp is built")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    model, sequences, passages = open_granite(Text.read(None), options.max_tokens, options.calibration_tokens)
    held_out = [passage.inputs for passage in passages]
    experts = TRELLISES.get(options.bits, ROTATED)
    kl = measure(model, experts, sequences, held_out, Peer(options.work))
    owners = np.repeat(range(len(held_out)), [*map(len, held_out)])
    print(f"KL over {len(owners):,} tokens, with {experts.code} experts")
    for name, values in kl.items():
        ratio, interval = intervals.ratio(values, kl[PEER], owners, True)
        print(f"{name:17} {values.mean():.5f}, {ratio:.3f} of {PEER}'s (95%: {np.round(interval or [], 3)})")
    for name, baseline, most in TARGETS:
        ratio, interval = intervals.ratio(kl[name], kl[baseline], owners, True)
        line = f"{name} over {baseline}: {ratio:.3f} (95%: {np.round(interval or [], 3)})"
        if experts is ROTATED:
            line += f", against at most {most:.2f}: {'met' if ratio <= most else 'MISSED'}"
        print(line)
    if options.json:
        options.json.write_text(json.dumps({name: values.mean() for name, values in kl.items()}, indent=2))


if __name__ == "__main__":
    with torch.no_grad():
        main()
