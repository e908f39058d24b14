"""CPU speed beside llama.cpp's, in alternation, with the same threads, on the same random checkpoint.

    pip install -e ".[bench]"
    python benchmarks/cpu_peer.py [--json FILE] [CASE ... | all]

The first run builds llama.cpp, which needs CMake and a C++ compiler, and writes 40 GB into --work. `all` writes 90 GB.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import ling_edge
from benchmarks.support.cpu_files import Files
from benchmarks.support.peer import AVX2, WORK, Peer
from ling_edge.kernels.cpu.codegen.isa import ISA
from ling_edge.kernels.cpu.execution.scheduler import THREADS
from ling_edge.quant.evaluation.trace import compare_logits

COMMAND = [sys.executable, "-m", "ling_edge.cli"]
NEW_TOKENS = 64
# A narrow model's limit. The nearest thing to unrounded weights that both engines run is fp8 experts against float32.
KL_LIMIT = 0.005


class Case(NamedTuple):
    """A case is one model and prompt length, with the ratios that it should reach."""

    targets: dict[str, float]  # of the phases that it times, against the first GGUF
    prompt: int = 512
    model: str = "tiny"
    experts: str = "int4"
    dense: str = "int6"
    ggufs: tuple[str, ...] = ("Q4_K_M",)  # which llama.cpp runs faster than Q4_0
    deep: bool = False  # llama.cpp too decodes after the prompt. Otherwise it starts from nothing, which favours it.
    avx2: bool = False


CASES = {
    "tiny": Case({"prefill": 4.5, "decode": 1.9}),
    "16": Case({"prefill": 2.5}, 16),
    "64": Case({"prefill": 2.5}, 64),
    "4096": Case({"prefill": 2.5}, 4096),
    "16K": Case({"decode": 2.0}, 16384, deep=True),
    "flash": Case({"prefill": 3.5, "decode": 1.7}, model="flash"),
    "fp8": Case({"prefill": 2.0, "decode": 1.3}, experts="fp8", dense="int8", ggufs=("Q8_0",)),
    "avx2": Case({"prefill": 2.0, "decode": 1.3}, avx2=True),
}


def bench(folder: Path, case: Case) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch) / "results.json"
        options = ["--device", "cpu", "--prompt-tokens", case.prompt, "--new-tokens", NEW_TOKENS, "--json", results]
        environment = os.environ | (AVX2 if case.avx2 else {})
        subprocess.run(
            [*COMMAND, "bench", folder, *map(str, options)], env=environment, check=True, capture_output=True
        )
        speed = json.loads(results.read_text())
    return {
        "prefill": speed["prefill_tokens_per_second"],
        "decode": speed["decode_tokens_per_second"],
        "bandwidth": speed["memory_bytes_per_second"],
        "bandwidth_share": speed["decode_bytes_per_second"] / speed["memory_bytes_per_second"],
        "head_share_read": speed["head_share_read"],
        "ram_beyond_model": speed["peak_ram_bytes"] - sum(file.stat().st_size for file in folder.iterdir()),
    }


def race(case: Case, files: Files, peer: Peer, count: int) -> dict[str, Any]:
    folder = files.folder(case.model, case.experts, case.dense)
    ggufs = {kind: files.gguf(case.model, kind) for kind in case.ggufs}
    prompt = case.prompt if "prefill" in case.targets else 0
    new = NEW_TOKENS if "decode" in case.targets else 0
    depth = case.prompt if case.deep else 0
    rounds = []
    for _ in range(count if case.prompt <= 512 else 1):
        figures = {}
        for kind, gguf in ggufs.items():
            speeds = peer.speeds(gguf, prompt, new, depth, THREADS, case.avx2)
            figures[kind] = dict(zip(case.targets, speeds, strict=True))
        figures["ling-edge"] = bench(folder, case)
        rounds.append(figures)
    rows = {name: {key: median(each[name][key] for each in rounds) for key in row} for name, row in rounds[0].items()}
    ours = rows["ling-edge"]
    for phase, target in case.targets.items():
        theirs = (f"{kind} {rows[kind][phase]:.1f} ({ours[phase] / rows[kind][phase]:.2f}x)" for kind in ggufs)
        print(f"  {phase:8} {ours[phase]:6.1f} tokens/s; llama.cpp {', '.join(theirs)}; target {target}x")
    print(f"  decode reads weights at {ours['bandwidth_share']:.0%} of {ours['bandwidth'] / 1e9:.0f} GB/s", end="; ")
    print(f"{ours['head_share_read']:.0%} of the head is read", end="; ")
    print(f"peak RAM is the model's size {ours['ram_beyond_model'] / 1e9:+.2f} GB")
    return {f"{phase}_ratio": ours[phase] / rows[case.ggufs[0]][phase] for phase in case.targets} | rows


def compare(files: Files, peer: Peer) -> dict[str, Any]:
    """A deep random model magnifies any rounding, so there llama.cpp's two formats give the scale."""

    def kl(logits: torch.Tensor, expected: torch.Tensor) -> float:
        return float(compare_logits(logits, expected, expected.argmax(1))[0].mean())

    tokens = torch.randint(2000, (128,), generator=torch.Generator().manual_seed(0)).tolist()
    found = {}
    for model in ("shrunk-tiny", "shrunk-flash"):
        ours = ling_edge.load(files.folder(model, "fp8", "bf16"), "cpu").logits(tokens)
        found[model] = kl(ours, peer.logits(files.gguf(model, "F32"), tokens))
    expected = peer.logits(files.gguf("tiny", "Q8_0"), tokens)
    found["tiny"] = kl(ling_edge.load(files.folder("tiny", "int4"), "cpu").logits(tokens), expected)
    found["tiny, llama.cpp's Q4_0"] = scale = kl(peer.logits(files.gguf("tiny", "Q4_0"), tokens), expected)
    agree = max(found["shrunk-tiny"], found["shrunk-flash"]) < KL_LIMIT and found["tiny"] < 1.5 * scale
    print("  KL from llama.cpp:", "; ".join(f"{name} {value:.2g}" for name, value in found.items()))
    return {"kl": found, "agree": agree}


def first_token(folder: Path) -> dict[str, float]:
    command = [*COMMAND, "chat", folder, "--device", "cpu", "--prompt", "Hello", "--no-think"]
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as chat:
            assert chat.stdout and chat.stdout.read(1)
            seconds.append(time.perf_counter() - started)
            chat.kill()
    print(f"  {median(seconds[1:]):.1f} s from the command to the first token; target 3 s")
    return {"seconds": median(seconds[1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    every = [*CASES, "start", "logits"]
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(every)}; by default tiny and logits")
    parser.add_argument("--work", type=Path, default=WORK)
    parser.add_argument("--rounds", type=int, default=3, help="for prompts of up to 512 tokens")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    names = every if options.cases == ["all"] else options.cases or ["tiny", "logits"]
    if unknown := set(names) - set(every):
        parser.error(f"there is no case {min(unknown)}")
    work = options.work.resolve()
    peer = Peer(work)
    results = {}
    files = Files(work, peer)
    print(f"{THREADS} threads, {ISA.name}")
    for name in sorted(names, key=every.index):  # the logits come last, as they load both engines into this process
        print(name, flush=True)
        if name in CASES:
            results[name] = race(CASES[name], files, peer, options.rounds)
        elif name == "logits":
            results[name] = compare(files, peer)
        else:
            results[name] = first_token(files.folder("tiny", "int4", "int6"))
        if options.json:
            headline = {key: value for key, value in results.get("tiny", {}).items() if key.endswith("_ratio")}
            options.json.write_text(json.dumps(headline | {"threads": THREADS, "cases": results}, indent=2))
    if not results.get("logits", {"agree": True})["agree"]:
        raise SystemExit("The two engines' logits disagree.")


if __name__ == "__main__":
    main()
