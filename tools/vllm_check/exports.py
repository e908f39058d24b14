"""Makes a small export of each kind, from random checkpoints."""

import tempfile
from pathlib import Path

from ling_edge.format.schemes import BF16, FP8, INT4
from ling_edge.quant.convert import quantize
from ling_edge.quant.export.checkpoint import export
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import locate
from tools.make_checkpoint import make_checkpoint

# The model, its release and the recipe. Tiny has a q-LoRA, and flash has clamps and an MTP layer.
KINDS = {
    "tiny-int4": ("tiny", "bf16", Recipe(INT4, method="fast", portable=True)),
    "tiny-fp8-by-row": ("tiny", "bf16", Recipe(FP8, method="fast", portable=True)),
    "flash-int4": ("flash", "int4", Recipe(INT4, BF16, "fast")),
    "flash-fp8-by-block": ("flash", "fp8", Recipe(FP8, BF16, "fast")),
    "flash-mixed": ("flash", "bf16", Recipe(INT4, method="fast", portable=True, layer_experts=((4, FP8),))),
}


def make_export(kind: str, out: Path) -> Path:
    model, release, recipe = KINDS[kind]
    with tempfile.TemporaryDirectory() as scratch:
        source = make_checkpoint(Path(scratch, "source"), model, shrink=True, release=release)
        folder = Path(scratch, "model")
        quantize(locate(source), folder, recipe, device="cpu")
        export(locate(folder), out)
    return out
