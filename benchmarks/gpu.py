"""Everything to run on a GPU machine: correctness first, then the speed table, on full-size random packed weights.

    python -m benchmarks.gpu [ROW ...] [--json FILE]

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

import torch

from benchmarks import gpu_kernels, gpu_models
from benchmarks.gpu_models import Bench, Figures
from ling_edge.errors import LingEdgeError
from ling_edge.runtime.devices import cuda_obstacle
from ling_edge.runtime.hardware import describe, link_bandwidth, read_bandwidth

TESTS = ("kernels/test_kernels.py", "engine/test_sampling.py", "engine/test_speculation.py", "offload", "model")


def correctness(bench: Bench) -> Figures:
    files = [str(Path(__file__).parents[1] / "tests" / name) for name in TESTS]
    selection = "not (cpu or reference or wide or doctor)"
    return {"passed": subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", selection, *files]).returncode == 0}


ROWS: dict[str, tuple[Callable[[Bench], Figures], str]] = {  # and each one's target, on an H100
    "correctness": (correctness, "passed"),
    "tiny": (partial(gpu_models.resident, model="tiny"), "decode 900"),
    "flash": (partial(gpu_models.resident, model="flash"), "decode 380"),
    "flash-32": (partial(gpu_models.offloaded, gpu=32e9), "decode 0.85 of the bound; prefill 6,200"),
    "flash-24-64": (partial(gpu_models.offloaded, gpu=24e9, ram=64e9), "decode 0.80 of the bound"),
    "flash-16": (partial(gpu_models.offloaded, gpu=16e9), "decode 0.85 of the bound"),
    "moe": (gpu_kernels.moe, "0.70 of the bandwidth"),
    "kda": (gpu_kernels.kda, "2 and 1.2 times flash-linear-attention"),
    "transformers": (gpu_models.baseline, "none: it is tiny's baseline"),
}


def run(bench: Bench, names: list[str], json_file: Path | None) -> bool:
    """Returns whether every row ran and passed."""
    speeds = {"memory_bytes_per_second": bench.bandwidth, "link_bytes_per_second": bench.link}
    for name in (name for name in ROWS if name in names):
        row, target = ROWS[name]
        started = time.perf_counter()
        try:
            figures = row(bench)
        except LingEdgeError as error:
            figures = {"skipped": str(error)}
        except Exception as error:
            traceback.print_exc()
            figures = {"passed": False, "error": repr(error)}
        bench.rows[name] = figures | {"target": target, "seconds": time.perf_counter() - started}
        cells = (
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
            for key, value in bench.rows[name].items()
        )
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; all by default")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if problem := cuda_obstacle() or next((f"there is no row {row}" for row in options.rows if row not in ROWS), None):
        parser.error(problem)
    device = torch.device("cuda")
    hardware = dict(describe(gpu=True))
    print("\n".join(f"{name}: {value}" for name, value in hardware.items()))
    bench = Bench(device, read_bandwidth(device), link_bandwidth(device) or float("nan"), hardware)
    sys.exit(not run(bench, options.rows or list(ROWS), options.json))


if __name__ == "__main__":
    main()
