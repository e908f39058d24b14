"""Everything to run on a GPU machine: correctness first, then the speed table, on full-size random packed weights.

    python -m benchmarks.gpu [ROW ...] [--every-share] [--json FILE]

Rows are printed and saved as they finish, and one that fails or does not fit leaves the rest to run. Offloaded rows
replay synthetic routes, and need up to 75 GB of RAM. The kda row's peer is `pip install fla-core`.
"""

import argparse
import gc
import json
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.gpu import kernels, models
from benchmarks.gpu.models import Bench, Figures
from benchmarks.gpu.offload import offloaded
from ling_edge.format.schemes import TRELLISES
from ling_edge.offload.plan import DoesNotFit
from ling_edge.runtime.devices import cuda_obstacle
from ling_edge.runtime.hardware import describe, link_bandwidth, read_bandwidth

TESTS = (
    "kernels/test_kernels.py",
    "kernels/test_cuda_rotation.py",
    "engine/test_sampling.py",
    "engine/test_speculation.py",
    "engine/test_batching.py",
    "offload",
    "model",
    "runtime",
)


class Row(NamedTuple):
    """A row of the table is one measurement, and what it should give on an H100."""

    measure: Callable[[Bench], Figures]
    target: str


def correctness(bench: Bench) -> Figures:
    """Runs the GPU's tests, the slow matrices included."""
    paths = [str(Path(__file__).parents[2] / "tests" / name) for name in TESTS]
    selection = ["-m", "", "-k", "not (cpu or reference or wide or doctor)"]
    result = subprocess.run([sys.executable, "-m", "pytest", "-q", *selection, *paths])
    return {"passed": result.returncode == 0}


ROWS = {
    "correctness": Row(correctness, "passed"),
    "tiny": Row(partial(models.resident, model="tiny"), "decode 900"),
    "flash": Row(partial(models.resident, model="flash"), "decode 450"),
    "flash-3-bits": Row(partial(models.resident, model="flash", experts=TRELLISES[3]), "decode 450"),
    "3-bits-24-56": Row(partial(offloaded, bits=3, gpu=24e9, ram=56e9), "decode 250; prefill of 8K 7,500"),
    "3-bits-12-56": Row(partial(offloaded, bits=3, gpu=12e9, ram=56e9), "decode 130"),
    "2.5-bits-32": Row(partial(offloaded, bits=2.5, gpu=32e9, drafts=True), "decode 400, and 540 with drafts"),
    "int4-32": Row(partial(offloaded, bits=4.5, gpu=32e9), "decode 220"),
    "2-bits-12-files": Row(partial(offloaded, bits=2, gpu=12e9, ram=16e9), "none: nothing is pinned"),
    "moe": Row(kernels.moe, "0.70 of the bandwidth"),
    "dense": Row(kernels.dense, "0.70 of the bandwidth"),
    "kda": Row(kernels.kda, "2 and 1.2 times flash-linear-attention"),
    "transformers": Row(models.baseline, "none: it is tiny's baseline"),
}


def run(bench: Bench, names: list[str], json_file: Path | None) -> bool:
    """Measures the named rows in the table's order, and returns whether every one ran and passed."""
    speeds = {"memory_bytes_per_second": bench.bandwidth, "link_bytes_per_second": bench.link}
    for name, row in ROWS.items():
        if name not in names:
            continue
        figures = _measure(row, bench)
        bench.rows[name] = figures
        cells = [_cell(key, value) for key, value in figures.items()]
        print(f"{name}: {', '.join(cells)}", flush=True)
        if json_file:
            json_file.write_text(json.dumps(speeds | {"hardware": bench.hardware, "rows": bench.rows}, indent=2))
        gc.collect()
        if bench.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        if name == "correctness" and not figures.get("passed"):
            break
    return all(figures.get("passed", True) for figures in bench.rows.values())


def _measure(row: Row, bench: Bench) -> Figures:
    started = time.perf_counter()
    try:
        figures = row.measure(bench)
    except DoesNotFit as error:
        figures = {"skipped": str(error)}
    except Exception as error:
        traceback.print_exc()
        figures = {"passed": False, "error": repr(error)}
    return figures | {"target": row.target, "seconds": time.perf_counter() - started}


def _cell(key: str, value: object) -> str:
    return f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; all by default")
    parser.add_argument("--every-share", action="store_true", help="also decode at each fixed share of the CPU")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if obstacle := cuda_obstacle():
        parser.error(obstacle)
    for name in options.rows:
        if name not in ROWS:
            parser.error(f"there is no row {name}")
    device = torch.device("cuda")
    hardware = dict(describe(gpu=True))
    print("\n".join(f"{name}: {value}" for name, value in hardware.items()))
    bench = Bench(device, read_bandwidth(device), link_bandwidth(device) or float("nan"), hardware)
    bench.every_share = options.every_share
    passed = run(bench, options.rows or list(ROWS), options.json)
    sys.exit(0 if passed else 1)
