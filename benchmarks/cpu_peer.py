"""CPU speed beside llama.cpp's, in alternation and with the same threads.

    python benchmarks/cpu_peer.py MODEL GGUF [GGUF ...] --llama-bench PATH [--json FILE]

MODEL and the GGUF files must come from one checkpoint; docs/performance.md says how to make them.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch


def ling_edge(model: Path, prompt: int, new: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch) / "results.json"
        options = ["--device", "cpu", "--prompt-tokens", str(prompt), "--new-tokens", str(new), "--json", str(results)]
        subprocess.check_output([sys.executable, "-m", "ling_edge.cli", "bench", str(model), *options])
        speed = json.loads(results.read_text())
    return {
        "prefill": speed["prefill_tokens_per_second"],
        "decode": speed["decode_tokens_per_second"],
        "decode_limit": speed["memory_bytes_per_second"] / speed["weight_bytes_per_token"],
    }


def llama_cpp(program: Path, gguf: Path, prompt: int, new: int) -> dict[str, float]:
    """It decodes from an empty context, where ling-edge decodes after the prompt: that favours llama.cpp."""
    options = ["-p", str(prompt), "-n", str(new), "-t", str(torch.get_num_threads()), "-r", "1", "-o", "json"]
    prefill, decode = json.loads(subprocess.check_output([str(program), "-m", str(gguf), *options]))
    return {"prefill": prefill["avg_ts"], "decode": decode["avg_ts"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("gguf", type=Path, nargs="+")
    parser.add_argument("--llama-bench", type=Path, required=True)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()

    sizes, rounds = (options.prompt_tokens, options.new_tokens), []
    for _ in range(options.rounds):
        peers = {gguf.name: llama_cpp(options.llama_bench, gguf, *sizes) for gguf in options.gguf}
        rounds.append({"ling-edge": ling_edge(options.model, *sizes)} | peers)
    rows = {name: {key: median(r[name][key] for r in rounds) for key in row} for name, row in rounds[0].items()}
    ours = rows["ling-edge"]
    print(f"{'tokens/s':24} {'prefill':>8} {'decode':>8}   ling-edge is")
    for name, row in rows.items():
        row |= {f"{phase}_ratio": ours[phase] / row[phase] for phase in ("prefill", "decode")}
        ratios = f"{row['prefill_ratio']:.2f}x, {row['decode_ratio']:.2f}x"
        print(f"{name:24} {row['prefill']:8.1f} {row['decode']:8.1f}   {ratios}")
    print(f"Memory bandwidth limits ling-edge's decode to {ours['decode_limit']:.1f} tokens/s.")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
