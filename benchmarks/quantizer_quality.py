"""ling-edge's quantizers beside llama.cpp's, on the real experts of Granite 3.1 1B-A400M.

    python -m benchmarks.quantizer_quality [--text FILE] [--json FILE] [--methods NAME ...]

Only the routed experts are quantized. Everything runs in float32, one layer at a time, and each method has its own
hidden states of the held-out text. All that calibrate read the same tokens, on the unquantized model.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ling_edge
from benchmarks.granite import MODEL, Expert, HiddenStates, open_granite
from benchmarks.peer import WORK, Peer
from ling_edge.format.schemes import FP8, INT4, ROTATED, SHIFTED, Matrix, Scheme
from ling_edge.quant.calibration.fast_matmul import FastCpuMatmul
from ling_edge.quant.calibration.hessians import CalibrationInputs
from ling_edge.quant.evaluation import intervals
from ling_edge.quant.evaluation.passages import Passage, Text
from ling_edge.quant.evaluation.trace import compare_logits
from ling_edge.quant.rounding.experts import round_experts

OURS = "calibrated"
PEER = "Q4_K"
BARE_PEER = "Q4_K-no-imatrix"
# A method, its baseline, and the most that their ratio may be.
TARGETS = ((OURS, PEER, 0.80), ("fast", BARE_PEER, 1.0), ("fp8", PEER, 0.25))

Rounded = tuple[Tensor, int]  # the weights that the stored bytes stand for, and how many bytes


class Layer:
    """This holds one layer's experts, and has a method for each way to round them."""

    def __init__(self, module: nn.Module, calibration: HiddenStates, peer: Peer) -> None:
        stacks = module.block_sparse_moe.experts
        self._peer = peer
        self.experts: list[Expert] = list(zip(stacks.gate_up_proj, stacks.down_proj, strict=True))
        routed = calibration.attend_and_route(module)
        self._calibration_inputs = CalibrationInputs(*routed, len(self.experts), math.inf)
        self._importances = calibration.add_experts(module, self.experts, *routed)

    def ours(self, scheme: Scheme, calibrated: bool = False, portable: bool = False) -> Iterator[Rounded]:
        for pair in round_experts(self.experts, scheme, self._calibration_inputs if calibrated else None, portable):
            yield from map(_stored, pair)

    def plain(self) -> Iterator[Rounded]:
        """Puts each group's largest magnitude at level 7, as the official int4 release does."""
        for weights in (matrix for expert in self.experts for matrix in expert):
            groups = weights.unflatten(1, (-1, INT4.group))
            scales = (groups.abs().amax(2, keepdim=True) / 7).clamp_min(1e-30).bfloat16()
            codes = ((groups / scales).round().clamp(-7, 7) + INT4.zero).to(torch.uint8)
            yield _stored(Matrix.pack(INT4, codes.flatten(1), scales[..., 0]))

    def theirs(self, kind: str, imatrix: bool = True) -> Iterator[Rounded]:
        matrices = [matrix for expert in self.experts for matrix in expert]
        importances = [each if imatrix else None for pair in self._importances for each in pair]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            yield from pool.map(self._peer.ggml.round, matrices, [kind] * len(matrices), importances)


def _stored(matrix: Matrix) -> Rounded:
    return matrix.dequantize(), matrix.tiles.nbytes


METHODS: dict[str, Callable[[Layer], Iterator[Rounded]]] = {
    OURS: partial(Layer.ours, scheme=ROTATED, calibrated=True),
    "fast": partial(Layer.ours, scheme=ROTATED),
    "portable": partial(Layer.ours, scheme=INT4, calibrated=True, portable=True),
    "fp8": partial(Layer.ours, scheme=FP8),
    "quanto": partial(Layer.ours, scheme=SHIFTED),
    "plain": Layer.plain,
    PEER: partial(Layer.theirs, kind="q4_K"),
    BARE_PEER: partial(Layer.theirs, kind="q4_K", imatrix=False),
    "IQ4_XS": partial(Layer.theirs, kind="iq4_xs"),
}


def measure(
    model: nn.Module, methods: list[str], sequences: list[list[int]], passages: list[Passage], peer: Peer
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Returns each method's KL and top-1 agreement [2, tokens], and its bits per weight."""
    trunk = model.model
    sizes = dict.fromkeys(methods, 0)
    count = 0
    calibration = HiddenStates(trunk, sequences)
    reference, *others = (
        HiddenStates(trunk, [passage.inputs for passage in passages]) for _ in range(1 + len(methods))
    )
    by_method = dict(zip(methods, others, strict=True))
    for number, module in enumerate(trunk.layers):
        print(f"Layer {number + 1} of {len(trunk.layers)}", end="\r", flush=True)
        layer = Layer(module.float(), calibration, peer)
        reference.add_experts(module, layer.experts, *reference.attend_and_route(module))
        count += sum(matrix.numel() for expert in layer.experts for matrix in expert)
        for name, hidden_states in by_method.items():
            matrices, stored = zip(*METHODS[name](layer), strict=True)
            sizes[name] += sum(stored)
            experts = list(zip(matrices[0::2], matrices[1::2], strict=True))
            hidden_states.add_experts(module, experts, *hidden_states.attend_and_route(module))
        module.to("meta")
    head = model.lm_head.float()
    norm = trunk.norm.float()
    scores = {name: list[Tensor]() for name in methods}
    for rows in torch.arange(len(reference.x)).split(128):
        expected, *found = (head(norm(s.x[rows])) / model.config.logits_scaling for s in (reference, *others))
        for name, logits in zip(methods, found, strict=True):
            scores[name].append(compare_logits(logits, expected, expected.argmax(1))[:2])
    bits = {name: 8 * size / count for name, size in sizes.items()}
    return {name: torch.cat(parts, dim=1) for name, parts in scores.items()}, bits


def summarise(scores: dict[str, Tensor], bits: dict[str, float], passages: list[Passage]) -> dict[str, Any]:
    sequences = np.repeat(np.arange(len(passages)), [len(passage.inputs) for passage in passages])
    domains = np.array([passage.domain for passage in passages])[sequences]
    kl = {name: values[0].double().numpy() for name, values in scores.items()}
    rows = {}
    for name, values in kl.items():
        rows[name] = {"bits_per_weight": bits[name], "kl": values.mean(), "top1": scores[name][1].mean().item()}
        rows[name]["kl_by_domain"] = {domain: values[domains == domain].mean() for domain in dict.fromkeys(domains)}
        if PEER in kl:
            rows[name]["kl_ratio"], rows[name]["kl_ratio_interval"] = intervals.ratio(values, kl[PEER], sequences, True)
            theirs = {domain: kl[PEER][domains == domain].mean() for domain in dict.fromkeys(domains)}
            rows[name]["kl_ratio_by_domain"] = {d: rows[name]["kl_by_domain"][d] / theirs[d] for d in theirs}
    headline = {key: value for key, value in rows.get(OURS, {}).items() if key.startswith("kl_ratio")}
    return headline | {"model": MODEL, "tokens": len(sequences), "methods": rows}


def show(results: dict[str, Any]) -> None:
    rows = results["methods"]
    by_domain = "kl_ratio_by_domain" if PEER in rows else "kl_by_domain"
    domains = "".join(f"{domain[:9]:>10}" for domain in next(iter(rows.values()))[by_domain])
    print(f"{'':16} {'bits':>5} {'KL':>7} {'top-1':>6} {f'over {PEER} (95%)':>19}{domains}")
    for name, row in rows.items():
        interval = "({:.2f}-{:.2f})".format(*row["kl_ratio_interval"]) if row.get("kl_ratio_interval") else ""
        ratio = f"{row['kl_ratio']:.3f} {interval}" if PEER in rows else ""
        cells = "".join(f"{value:10.3g}" for value in row[by_domain].values())
        print(f"{name:16} {row['bits_per_weight']:5.2f} {row['kl']:7.4f} {row['top1']:6.1%} {ratio:>19}{cells}")
    for name, baseline, most in TARGETS:
        if name in rows and baseline in rows:
            ratio = rows[name]["kl"] / rows[baseline]["kl"]
            verdict = "met" if ratio <= most else "MISSED"
            print(f"{name} over {baseline}: {ratio:.2f}, against at most {most:.2f}: {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="held-out text or JSONL, in place of eval's default")
    parser.add_argument("--max-tokens", type=int, default=16384, help="of the held-out text")
    parser.add_argument("--calibration-tokens", type=int, help="5900 gives an expert as many as one of flash's gets")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), metavar="NAME")
    parser.add_argument("--work", type=Path, default=WORK, help="where llama.cpp is built")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    methods = list(dict.fromkeys(options.methods))

    text = Text.read(options.text, print)
    model, sequences, passages = open_granite(text, options.max_tokens, options.calibration_tokens)
    with torch.no_grad(), FastCpuMatmul():
        results = summarise(*measure(model, methods, sequences, passages, Peer(options.work)), passages)
    results |= {"text": text.name, "calibration_tokens": sum(map(len, sequences))}
    print(f"{results['tokens']:,} held-out tokens ({text.name}); {results['calibration_tokens']:,} to calibrate.")
    show(results)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    try:
        main()
    except (ling_edge.LingEdgeError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None
