"""Turns a release into a model folder, holding one of its tensors at a time."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from ling_edge.chat.files import CHAT_FILES, ChatFiles
from ling_edge.format.manifest import Manifest
from ling_edge.format.schemes import Matrix, Scheme
from ling_edge.format.tensors import Kind, Stored, stored_files
from ling_edge.progress import Progress, no_progress
from ling_edge.quant.checkpoint import Checkpoint
from ling_edge.quant.output import leftovers, require_space, writing_model
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.rounding import round_matrix
from ling_edge.quant.source import Source
from ling_edge.quant.writer import Streamed, write_safetensors

_ROWS_AT_ONCE = 1024
# The folder holds no remote code, and its quantization is the manifest's to describe.
_DROPPED_SETTINGS = ("auto_map", "quantization_config")


def quantize(source: Source, out: Path, recipe: Recipe, progress: Progress = no_progress) -> Manifest:
    reclaimable = sum(path.stat().st_size for path in leftovers(out))
    require_space(source.download, (out, recipe.weight_bytes(source.architecture) - reclaimable))
    checkpoint = Checkpoint(source.fetch(progress))
    ChatFiles(checkpoint.folder, checkpoint.config)  # a bad tokenizer is better found before the work than after
    files = stored_files(checkpoint.architecture)
    schemes = {s.name: scheme for contents in files.values() for s in contents if (scheme := recipe.scheme(s))}
    manifest = Manifest(source.label, checkpoint.release, checkpoint.architecture.mtp_layers, schemes)
    done, total = 0, recipe.weight_bytes(checkpoint.architecture)

    def counted(pieces: Iterator[Tensor]) -> Iterator[Tensor]:
        nonlocal done
        for piece in pieces:
            yield piece
            done += piece.nbytes
            progress("Quantizing", done, total)

    def stream(stored: Stored) -> Streamed:
        scheme = recipe.scheme(stored)
        return Streamed(stored.name, *stored.on_disk(scheme), counted(_pieces(checkpoint, stored, scheme)))

    with writing_model(out, manifest, total):
        config = {key: value for key, value in checkpoint.config.items() if key not in _DROPPED_SETTINGS}
        (out / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        for name in CHAT_FILES:
            if (checkpoint.folder / name).exists():
                shutil.copyfile(checkpoint.folder / name, out / name)
        for file, contents in files.items():
            write_safetensors(out / file, [stream(stored) for stored in contents])
    return manifest


def _pieces(checkpoint: Checkpoint, stored: Stored, scheme: Scheme | None) -> Iterator[Tensor]:
    if scheme is None or stored.kind is Kind.EXACT:
        # These parts need not fill whole tiles, so they are joined before they are packed.
        parts = [checkpoint.weights(name) for name in stored.parts]
        weights = torch.cat(parts) if len(parts) > 1 else parts[0]
        weights = stored.arrange(weights) if stored.arrange else weights
        yield round_matrix(weights, scheme).tiles if scheme else weights.to(stored.on_disk(None)[0])
    elif stored.kind is Kind.DENSE:
        for name in stored.parts:
            yield from _tiles(checkpoint, name, scheme)
    else:
        layout, names = stored.record_layout(scheme), list(stored.parts)
        for first in range(0, len(names), 3):
            for name in names[first : first + 3]:
                yield from _tiles(checkpoint, name, scheme)
            yield torch.zeros(layout.record_bytes - layout.used_bytes, dtype=torch.uint8)


def _tiles(checkpoint: Checkpoint, name: str, scheme: Scheme) -> Iterator[Tensor]:
    if carried := checkpoint.codes(name, scheme):
        yield Matrix.pack(*carried).tiles
    else:
        for rows in checkpoint.weights(name).split(_ROWS_AT_ONCE):
            yield round_matrix(rows, scheme).tiles
