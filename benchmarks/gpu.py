"""GPU speed of tiny and flash at full size, on random packed weights, through the engine that `chat` uses.

    python -m benchmarks.gpu [tiny] [flash] [--experts int4|fp8] [--json FILE]

Flash takes 73 GB of GPU memory.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import torch

from ling_edge.engine.engine import Engine
from ling_edge.engine.speed import measure
from ling_edge.format.schemes import BY_CODE
from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.model.ling import Ling
from ling_edge.progress import no_progress
from ling_edge.quant.recipe import Recipe
from tools.configs import build_config
from tools.random_model import RandomModel

PROMPTS = (64, 512, 8192, 32768)
NEW_TOKENS = 256


def run(model: str, recipe: Recipe) -> list[dict[str, object]]:
    folder, rows = RandomModel(build_config(model), recipe, "cuda"), []
    engine = Engine(Ling(folder, CudaBackend(torch.device("cuda"))))
    bias = torch.zeros(folder.architecture.vocabulary, device="cuda")
    for prompt in PROMPTS:
        speed = measure(engine, folder, bias, prompt, NEW_TOKENS, no_progress)
        limit = speed.memory_bytes_per_second / speed.weight_bytes_per_token
        print(
            f"{model:6} prompt {prompt:6}: prefill {speed.prefill_tokens_per_second:8.0f}, "
            f"decode {speed.decode_tokens_per_second:5.0f} tokens/s (bandwidth allows {limit:.0f}), "
            f"peak {speed.peak_gpu_bytes / 1e9:.1f} GB",
            flush=True,
        )
        rows.append({"model": model} | asdict(speed))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["tiny"])
    parser.add_argument("--experts", choices=["int4", "fp8"], default="int4")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    print(torch.cuda.get_device_name())
    rows = [row for model in options.models for row in run(model, Recipe(BY_CODE[options.experts]))]
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
