"""The shapes and schemes of a model that need not be downloaded or quantized yet."""

from dataclasses import replace
from pathlib import Path

from ling_edge.errors import LingEdgeError
from ling_edge.format.manifest import MANIFEST, Manifest
from ling_edge.format.schemes import INT4, Scheme
from ling_edge.format.weights import Weights
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.checkpoint import read_config, source_architecture
from ling_edge.quant.sources.gguf import refuse_gguf
from ling_edge.quant.sources.source import locate


def outline(name: str, experts: Scheme | None = None) -> tuple[str, Weights]:
    """Returns a label, and weights with no tensors. `name` is a model, a checkpoint or just its config."""
    path = Path(name).expanduser()
    refuse_gguf(path)
    manifest = None
    from_int4 = False  # a bare config has no tensors to go by, and the two kinds of int4 differ by 1% in size
    if path.is_file() or (path.suffix == ".json" and not path.exists()):
        label = path.name
        config = read_config(path)
    else:
        source = locate(name)
        label = source.label
        config = source.config
        if source.converted:
            source.fetch_file(MANIFEST)
            manifest = Manifest.read(source.folder)
        else:
            from_int4 = source.lists_int4
    architecture = source_architecture(config)
    if manifest is None:
        recipe = Recipe(experts or INT4, from_int4=from_int4)
        return label, Weights(architecture, recipe.schemes(architecture))
    if experts:
        raise LingEdgeError(f"{label} is quantized already, so --experts cannot change it. Drop that option.")
    return label, Weights(replace(architecture, mtp_layers=manifest.mtp_layers), manifest.schemes)
