"""Turns a release into a model folder, holding at most one of its layers at a time."""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from ling_edge.chat.files import CHAT_FILES, ChatFiles
from ling_edge.engine.devices import check_device, open_backend
from ling_edge.format.architecture import Architecture
from ling_edge.format.experts import PAGE
from ling_edge.format.manifest import Coverage, Manifest
from ling_edge.format.schemes import FP8
from ling_edge.format.tensors import Stored, stored_files, stored_tensors
from ling_edge.kernels.interface import Backend
from ling_edge.progress import Notify, Progress, no_notices, no_progress
from ling_edge.quant.budget import PROBE_TOKENS, affordable_layers, choose_layers
from ling_edge.quant.calibration_text import draw_sequences, read_calibration, token_budget
from ling_edge.quant.card import write_card
from ling_edge.quant.checkpoint import Checkpoint
from ling_edge.quant.experts import SEARCHED
from ling_edge.quant.layerwise import Layer, Stream
from ling_edge.quant.output import copy_chat_files, leftovers, require_space, writing_model
from ling_edge.quant.packer import Packer
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.source import Source
from ling_edge.quant.writer import Streamed, write_safetensors

# The folder holds no remote code, and its quantization is the manifest's to describe.
_DROPPED_SETTINGS = ("auto_map", "quantization_config")
_SCANT = 1 / 8  # of the token budget


def quantize(
    source: Source,
    out: Path,
    recipe: Recipe,
    progress: Progress = no_progress,
    *,
    device: str = "auto",
    notify: Notify = no_notices,
) -> Manifest:
    # Whatever can be refused is refused before the download.
    check_device(device)
    recipe, reclaimable = replace(recipe, from_int4=source.is_int4), sum(path.stat().st_size for path in leftovers(out))
    pieces = read_calibration(recipe.calibration) if recipe.calibrates or recipe.upgrades else []
    require_space(source.download, (out, _planned_bytes(recipe, source.architecture) - reclaimable))

    checkpoint = Checkpoint(source.fetch(progress))
    architecture, recipe = checkpoint.architecture, replace(recipe, from_int4=checkpoint.release == "int4")
    draw = partial(
        draw_sequences, pieces, ChatFiles(checkpoint.folder, checkpoint.config), context=architecture.context
    )
    fp8_count, budget = (
        affordable_layers(recipe, architecture, _other_bytes(checkpoint)),
        token_budget(architecture.experts),
    )
    some_int4 = fp8_count < architecture.layers - architecture.dense_layers
    stream = Stream.embed(checkpoint, draw(budget)) if recipe.calibrates and some_int4 else None
    if stream and len(stream.x) < _SCANT * budget:
        notify(
            f"The calibration text has only {len(stream.x):,} of the {budget:,} tokens that could be used. "
            "A longer one, or the default, would give a more accurate model."
        )
    searching = device if recipe.rounding in ("calibrated", "fast") or recipe.upgrades else "cpu"
    backend = open_backend(searching, _gpu_bytes(recipe, architecture, stream), notify, progress)
    packer = Packer(checkpoint, recipe, backend.device)
    if fp8_count:
        recipe = replace(recipe, fp8_layers=choose_layers(packer, backend, draw(PROBE_TOKENS), fp8_count, progress))
    elif recipe.max_bytes is not None:
        cause = "fp8 cannot improve on an int4 release" if recipe.from_int4 else "--max-size leaves no room for fp8"
        notify(f"Every layer's experts stay int4: {cause}.")

    done, total = 0, recipe.weight_bytes(architecture)

    def count(size: int) -> None:
        nonlocal done
        done += size
        progress("Calibrating and quantizing" if stream else "Quantizing", done, total)

    with writing_model(out, total) as seal:
        config = {key: value for key, value in checkpoint.config.items() if key not in _DROPPED_SETTINGS}
        (out / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        copy_chat_files(checkpoint.folder, out)
        routed = _write_weights(out, replace(packer, recipe=recipe, count=count), backend, stream)
        text = recipe.calibration.name if recipe.calibration else "default"
        coverage = Coverage(text, len(stream.x), routed) if stream else None
        origin = source.label, checkpoint.release, architecture.mtp_layers
        manifest = Manifest(*origin, recipe.schemes(architecture), recipe.rounding if some_int4 else None, coverage)
        write_card(out, manifest, None)
        seal(manifest.to_json())
    return manifest


def _write_weights(out: Path, packer: Packer, backend: Backend, stream: Stream | None) -> dict[str, list[int]]:
    """Returns the tokens that reached each expert. The text does not pass through MTP layers."""
    architecture, routed = packer.checkpoint.architecture, dict[str, list[int]]()

    def streamed(stored: Stored, pieces: Iterable[Tensor]) -> Streamed:
        return Streamed(stored.name, *stored.on_disk(packer.recipe.scheme(stored)), (piece.cpu() for piece in pieces))

    for file, contents in stored_files(architecture).items():
        index = contents[0].layer
        if stream is None or index is None or index >= architecture.layers:
            write_safetensors(out / file, [streamed(stored, packer.pieces(stored)) for stored in contents])
            continue
        layer = Layer(packer, backend, index)
        layer.attend(stream)
        traffic = layer.traffic(stream) if layer.experts and packer.recipe.scheme(layer.experts) in SEARCHED else None
        if layer.experts and traffic:
            routed[layer.experts.name] = traffic.counts
        layer.round_experts(traffic)
        if index + 1 < architecture.layers:
            layer.feed_forward(stream)
        write_safetensors(out / file, [streamed(stored, layer.tensors[stored.name].split(64)) for stored in contents])
        del layer, traffic  # before the next are made
    return routed


def _planned_bytes(recipe: Recipe, architecture: Architecture) -> int:
    first = architecture.dense_layers
    upgraded = frozenset(range(first, first + affordable_layers(recipe, architecture, 0)))
    return replace(recipe, fp8_layers=upgraded).weight_bytes(architecture)


def _other_bytes(checkpoint: Checkpoint) -> int:
    """At most, beside the weights: copied files, headers, and the config, card and manifest with its counts."""
    architecture, copied = checkpoint.architecture, (checkpoint.folder / name for name in CHAT_FILES)
    per_layer = PAGE + 2048 + 12 * architecture.experts
    return sum(path.stat().st_size for path in copied if path.exists()) + per_layer * (
        len(stored_files(architecture)) + 2
    )


def _gpu_bytes(recipe: Recipe, architecture: Architecture, stream: Stream | None) -> int:
    """Beside a backend's working memory: a layer, the experts' inputs, and a batch of experts being rounded."""
    widest = replace(recipe, experts=FP8, max_bytes=None, calibration=None) if recipe.upgrades else recipe
    layer = sum(s.size(widest.scheme(s)) for s in stored_tensors(architecture) if s.layer == architecture.layers - 1)
    return layer + (stream.x.nbytes // 2 if stream else 0) + 1_500_000_000
