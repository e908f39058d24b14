"""Speed and memory through transformers' `generate`, beside `bench`'s loop and transformers' own model in bf16.

    python -m benchmarks.transformers_api [--model tiny] [--work DIR] [ROW ...]

It runs on the CPU with random weights, each row in a process of its own. All rows sample with tiny's settings. The row
`processors` adds a logits processor that changes nothing, and so needs all logits at every step.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.filesize import decimal
from torch import Tensor

import ling_edge
from benchmarks.support.cpu_files import CHECKPOINTS, Files
from benchmarks.support.peer import WORK, Peer
from ling_edge.progress import no_progress
from ling_edge.runtime.speed import peak_ram_bytes, timed_run

ROWS = ("bench", "generate", "processors", "bf16")
_SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 20, "top_p": 0.95}


class Load(NamedTuple):
    """A load is the work that a row times, after one short run to warm up."""

    prompt_tokens: int
    steps: int
    rounds: int


_ENGINE_LOAD = Load(prompt_tokens=512, steps=96, rounds=3)
_BF16_LOAD = Load(prompt_tokens=64, steps=8, rounds=1)  # it is many times slower
Run = Callable[[int, int, int], tuple[float, float]]
"""Takes the prompt's tokens, the decode steps and a seed, and returns the speeds of prefill and decode."""


class _Clock:
    """This streamer notes when the prompt and then each new token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _through_generate(model: Any, **options: Any) -> Run:
    def run(prompt_tokens: int, steps: int, seed: int) -> tuple[float, float]:
        torch.manual_seed(seed)
        prompt = torch.randint(model.config.pad_token_id, (1, prompt_tokens))
        clock = _Clock()
        settings = _SAMPLING | options | {"min_new_tokens": steps + 1, "max_new_tokens": steps + 1}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock, **settings)
        started, first, *later = clock.times
        return prompt_tokens / (first - started), len(later) / (later[-1] - first)

    return run


def _bench(folder: Path) -> Run:
    engine = ling_edge.load(folder, "cpu", drafts=False).engine

    def run(prompt_tokens: int, steps: int, seed: int) -> tuple[float, float]:
        usage = timed_run(engine, prompt_tokens, steps, seed, no_progress)
        return usage.prefill_speed, usage.decode_speed

    return run


def _wrapper(folder: Path, **options: Any) -> Run:
    from transformers import AutoModelForCausalLM

    import ling_edge.transformers  # noqa: F401

    return _through_generate(AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", drafts=False), **options)


def _bf16(checkpoint: Path) -> Run:
    from transformers import AutoModelForCausalLM

    from ling_edge.quant.evaluation.reference import transformers_config
    from ling_edge.quant.sources.checkpoint import Checkpoint

    config = transformers_config(Checkpoint(checkpoint))  # since transformers rejects tiny's own
    config._experts_implementation = None  # its default, rather than the one that the reference needs
    model = AutoModelForCausalLM.from_pretrained(checkpoint, config=config, dtype="auto", trust_remote_code=False)
    return _through_generate(model)


def measure(row: str, path: Path, load: Load) -> tuple[float, float, int]:
    """Returns the median speeds of prefill and decode, and this process's peak RAM."""
    if row == "bench":
        run = _bench(path)
    elif row == "bf16":
        run = _bf16(path)
    else:
        run = _wrapper(path, logits_processor=[lambda _, scores: scores] if row == "processors" else None)
    run(load.prompt_tokens // 2, 2, 0)
    prefill, decode = zip(*(run(load.prompt_tokens, load.steps, 1 + seed) for seed in range(load.rounds)), strict=True)
    return statistics.median(prefill), statistics.median(decode), peak_ram_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", choices=ROWS, metavar="ROW", help=f"of {', '.join(ROWS)}; all by default")
    parser.add_argument("--model", choices=CHECKPOINTS, default="tiny")
    parser.add_argument("--work", type=Path, default=WORK, help="where the checkpoint and its conversion are kept")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    files = Files(options.work, Peer(options.work))
    print("| Row | Prompt tokens | Prefill, tokens/s | Decode steps | Decode, tokens/s | Peak RAM |")
    print("|---|---|---|---|---|---|")
    for row in options.rows or ROWS:
        is_bf16 = row == "bf16"
        path = files.checkpoint(options.model) if is_bf16 else files.folder(options.model, "int4", "int6")
        load = _BF16_LOAD if is_bf16 else _ENGINE_LOAD
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            prefill, decode, peak = process.submit(measure, row, path, load).result()
        cells = row, load.prompt_tokens, f"{prefill:.1f}", load.steps, f"{decode:.1f}", decimal(peak)
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
