"""ling-edge's quantizers beside llama.cpp's, on the real experts of Granite 3.1 1B-A400M.

    python -m benchmarks.quantizer_quality [--bits B ...] [--methods NAME ...] [--text FILE] [--json FILE]

Only the routed experts are quantized. Everything runs in float32, one layer at a time, and each method has its own
hidden states of the held-out text. All that calibrate read the same tokens, on the unquantized model. Each of our
methods is run beside its peer, and `kl_ratio` is the first one's KL over its peer's.

Beside the names in the output, there are such methods as 3-bit-flash-tokens, which reads only as many tokens an expert
as flash gets, and 3-bit-from-int4 and 3-bit-from-fp8, which round twice.
"""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import ling_edge
from benchmarks.support.expert_methods import DEFAULT, METHODS, PEERS, Layer, name_for
from benchmarks.support.granite import MODEL, HiddenStates, open_granite
from benchmarks.support.peer import VERSION, WORK, Peer
from ling_edge.atomic import replacing
from ling_edge.quant.calibration.fast_matmul import FastCpuMatmul
from ling_edge.quant.evaluation import intervals
from ling_edge.quant.evaluation.passages import Passage, Text
from ling_edge.quant.evaluation.trace import compare_logits

INT4_METHODS = [DEFAULT, "fast", "portable", "fp8", "quanto", "plain", "IQ4_XS"]


class Scores(NamedTuple):
    """These are one method's results."""

    kl: Tensor  # by token
    top1: Tensor
    bits: Tensor  # for each weight


def measure(
    model: nn.Module, methods: list[str], sequences: list[list[int]], passages: list[Passage], peer: Peer
) -> dict[str, Scores]:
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
        with FastCpuMatmul():
            layer = Layer(module.float(), calibration, peer)
            reference.add_experts(module, layer.experts, *reference.attend_and_route(module))
        count += sum(matrix.numel() for expert in layer.experts for matrix in expert)
        for name, hidden_states in by_method.items():
            matrices, stored = zip(*METHODS[name].round(layer), strict=True)
            sizes[name] += sum(stored)
            experts = list(zip(matrices[0::2], matrices[1::2], strict=True))
            with FastCpuMatmul():
                hidden_states.add_experts(module, experts, *hidden_states.attend_and_route(module))
        module.to("meta")
    head = model.lm_head.float()
    norm = trunk.norm.float()
    scores = {name: list[Tensor]() for name in methods}
    for rows in torch.arange(len(reference.x)).split(512):
        with FastCpuMatmul():
            expected = head(norm(reference.x[rows])) / model.config.logits_scaling
            for name, hidden_states in by_method.items():
                logits = head(norm(hidden_states.x[rows])) / model.config.logits_scaling
                scores[name].append(compare_logits(logits, expected, expected.argmax(1))[:2])
    return {
        name: Scores(*map(Tensor.clone, torch.cat(parts, dim=1)), torch.tensor(8 * sizes[name] / count))
        for name, parts in scores.items()
    }


def measure_or_recall(
    model: nn.Module, methods: list[str], sequences: list[list[int]], passages: list[Passage], work: Path
) -> dict[str, Scores]:
    """llama.cpp's scores are kept for the next run on the same tokens, since its small types are slow to search."""
    tokens = repr((MODEL, VERSION, sequences, [passage.inputs for passage in passages]))
    folder = work / f"peer-scores-{hashlib.sha256(tokens.encode()).hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{name}.safetensors" for name in methods if not METHODS[name].peer}
    scores = {name: Scores(**load_file(path)) for name, path in paths.items() if path.exists()}
    missing = [name for name in methods if name not in scores]
    if missing:
        scores |= measure(model, missing, sequences, passages, Peer(work))
    for name in paths.keys() & missing:
        with replacing(paths[name]) as partial:
            save_file(scores[name]._asdict(), partial)
    return {name: scores[name] for name in methods}


def summarise(scores: dict[str, Scores], passages: list[Passage]) -> dict[str, Any]:
    sequences = np.repeat(np.arange(len(passages)), [len(passage.inputs) for passage in passages])
    domains = np.array([passage.domain for passage in passages])[sequences]
    kl = {name: each.kl.double().numpy() for name, each in scores.items()}
    by_domain = {name: {d: values[domains == d].mean() for d in dict.fromkeys(domains)} for name, values in kl.items()}
    rows = {}
    for name, values in kl.items():
        row = {"bits_per_weight": scores[name].bits.item(), "kl": values.mean()}
        row |= {"top1": scores[name].top1.mean().item(), "kl_by_domain": by_domain[name]}
        if peer := METHODS[name].peer:
            row["peer"] = peer
            row["kl_ratio"], row["kl_ratio_interval"] = intervals.ratio(values, kl[peer], sequences, True)
            row["kl_ratio_by_domain"] = {d: by_domain[name][d] / theirs for d, theirs in by_domain[peer].items()}
        rows[name] = row
    first = next(iter(rows.values()))
    headline = {key: value for key, value in first.items() if key.startswith(("kl_ratio", "peer"))}
    return headline | {"model": MODEL, "tokens": len(sequences), "methods": rows}


def show(results: dict[str, Any]) -> None:
    rows = results["methods"]
    domains = "".join(f"{domain[:9]:>10}" for domain in next(iter(rows.values()))["kl_by_domain"])
    print(f"{'':24} {'bits':>5} {'KL':>7} {'top-1':>6} {'over the peer (95%)':>20}{domains}")
    for name, row in rows.items():
        line = f"{name:24} {row['bits_per_weight']:5.2f} {row['kl']:7.4f} {row['top1']:6.1%}"
        if "peer" in row:
            interval = "({:.2f}-{:.2f})".format(*row["kl_ratio_interval"]) if row["kl_ratio_interval"] else ""
            line += f" {row['kl_ratio']:8.3f} {interval:11}"
            line += "".join(f"{value:10.2f}" for value in row["kl_ratio_by_domain"].values())
        print(line)
    for name, row in rows.items():
        if most := METHODS[name].target:
            verdict = "met" if row["kl_ratio"] <= most else "MISSED"
            print(f"{name} over {row['peer']}: {row['kl_ratio']:.2f}, against at most {most:.2f}: {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bits", nargs="+", type=float, choices=PEERS, default=[], metavar="B", help="2 to 4.5")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=[], metavar="NAME")
    parser.add_argument("--text", type=Path, help="held-out text or JSONL, in place of eval's default")
    parser.add_argument("--max-tokens", type=int, default=16384, help="of the held-out text")
    parser.add_argument("--calibration-tokens", type=int, help="16384 gives an expert as many as one of flash's gets")
    parser.add_argument("--work", type=Path, default=WORK, help="where llama.cpp is built, and its scores are kept")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    asked = [*map(name_for, options.bits), *options.methods] or INT4_METHODS
    methods = list(dict.fromkeys([*asked, *(METHODS[name].peer or name for name in asked)]))

    text = Text.read(options.text, print)
    model, sequences, passages = open_granite(text, options.max_tokens, options.calibration_tokens)
    with torch.no_grad():
        results = summarise(measure_or_recall(model, methods, sequences, passages, options.work), passages)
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
