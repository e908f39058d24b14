"""Writes a portable model as a compressed-tensors checkpoint in the publisher's layout. No weight is rounded again."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ling_edge.chat.files import CHAT_FILES, ChatFiles
from ling_edge.chat.template_files import NAMED_TEMPLATES, PUBLISHED_TOOL_TEMPLATE
from ling_edge.disk_space import require_space
from ling_edge.errors import LingEdgeError
from ling_edge.format.folder import ModelFolder
from ling_edge.format.schemes import BF16, FP8, INT4
from ling_edge.format.tensors import Kind, Stored, stored_files
from ling_edge.format.verification import TOOL_TEMPLATE
from ling_edge.progress import Notify, Progress, no_notices, no_progress
from ling_edge.quant.export.encodings import ENCODINGS, Encoding, quantization_config
from ling_edge.quant.export.unpack import expert_matrices, plain_tensors
from ling_edge.quant.output.folder import Contents, leftovers, remove_leftovers, writing
from ling_edge.quant.output.writer import LazyTensor, write_safetensors
from ling_edge.quant.sources.config import acceptable_to_transformers
from ling_edge.quant.sources.shards import INDEX
from ling_edge.quant.sources.source import Source

# The engines would take whichever shards they found without an index, but nothing without a config.
_CHECKPOINT = Contents("config.json", rf"model-\d+-of-\d+\.safetensors|{re.escape(INDEX)}|{NAMED_TEMPLATES}")
_SHARD_BYTES = 5_000_000_000
_LISTING_BYTES = 300  # that one tensor adds to its shard's header and the index
_REMEDY = "Make a model with `ling-edge quantize --portable SOURCE MODEL`, and export that."


def export(
    source: Source,
    out: Path,
    progress: Progress = no_progress,
    shard_bytes: int = _SHARD_BYTES,
    notify: Notify = no_notices,
) -> dict[int, Encoding]:
    """Returns the encoding of each layer's routed experts."""
    if not source.converted:
        raise LingEdgeError(f"{source.label} is not a ling-edge model. {_REMEDY}")
    leftovers(out, _CHECKPOINT)
    require_space(source.download)
    folder = ModelFolder(source.fetch(progress))
    _require_portable_schemes(folder)  # before the files are read, which can take minutes
    folder.verify(notify, progress)
    ChatFiles(folder.path, folder.config)  # a bad tokenizer is better found before the work than after
    config = _publisher_config(folder)
    encodings = _encodings(folder, progress)
    config["quantization_config"] = quantization_config(encodings)
    shards = _sharded(_modules(folder, encodings), shard_bytes)
    weight_map = {tensor.name: file for file, tensors in shards.items() for tensor in tensors}
    total = sum(tensor.size for tensors in shards.values() for tensor in tensors)
    done = 0

    def counted(tensor: LazyTensor) -> Iterator[Tensor]:
        nonlocal done
        yield from tensor.pieces
        done += tensor.size
        progress("Exporting", done, total)

    with writing(out, _CHECKPOINT) as seal:
        remove_leftovers(out, _CHECKPOINT)
        require_space((out, total + _LISTING_BYTES * len(weight_map)))
        seal(json.dumps(config, indent=2))
        _copy_chat_files(folder.path, out)
        for file, tensors in shards.items():
            counting = [tensor._replace(pieces=counted(tensor)) for tensor in tensors]
            try:
                write_safetensors(out / file, counting, {"format": "pt"})
            finally:  # a source that was cut short makes the write itself fail
                folder.files.check()
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (out / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
    return encodings


def _copy_chat_files(model: Path, out: Path) -> None:
    for name in CHAT_FILES:
        if (model / name).exists():
            target = out / (PUBLISHED_TOOL_TEMPLATE if name == TOOL_TEMPLATE else name)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(model / name, target)


def _publisher_config(folder: ModelFolder) -> dict[str, Any]:
    if folder.config.get("architectures") != ["BailingMoeV3ForCausalLM"]:
        raise LingEdgeError(
            f"{folder.path / 'config.json'} was saved by transformers, which renames the settings that vLLM and SGLang "
            "read. Replace it with the config.json of the Ling 3.0 release that the model comes from, and "
            "then run `ling-edge verify --accept-edits` on the model."
        )
    config = {key: value for key, value in folder.config.items() if key != "auto_map"}
    config["num_nextn_predict_layers"] = folder.architecture.mtp_layers
    return acceptable_to_transformers(config, folder.architecture)


def _require_portable_schemes(folder: ModelFolder) -> None:
    for name, scheme in folder.manifest.schemes.items():
        portable = (INT4, FP8) if folder.stored[name].kind is Kind.EXPERTS else (BF16,)
        if scheme not in portable:
            raise _not_portable(folder, f"{name} is stored as {scheme.name}")


def _encodings(folder: ModelFolder, progress: Progress) -> dict[int, Encoding]:
    """Chooses an encoding for each layer, and refuses scales that none can hold.

    A layer cannot mix them, since the engines apply its first expert's to all.
    """
    layers = [stored for stored in folder.stored.values() if stored.kind is Kind.EXPERTS]
    encodings = {}
    for done, stored in enumerate(layers, 1):
        encoding = _fitting_encoding(folder, stored)
        if encoding is None:
            signed = folder.manifest.schemes[stored.name] is INT4
            fault = "negative scales" if signed else "fp8 scales that are neither by row nor by 128x128 block"
            raise _not_portable(folder, f"{stored.name} has {fault}")
        encodings[_layer(stored)] = encoding
        progress("Checking the scales", done, len(layers))
    return encodings


def _fitting_encoding(folder: ModelFolder, stored: Stored) -> Encoding | None:
    for encoding in ENCODINGS:
        if all(encoding.holds(matrix) for _, matrix in expert_matrices(folder, stored)):
            return encoding
    return None


def _not_portable(folder: ModelFolder, cause: str) -> LingEdgeError:
    return LingEdgeError(f"{folder.path} cannot be exported: {cause}. {_REMEDY}")


def _layer(stored: Stored) -> int:
    assert stored.layer is not None
    return stored.layer


def _modules(folder: ModelFolder, encodings: dict[int, Encoding]) -> Iterator[list[LazyTensor]]:
    """Yields, for each of the publisher's tensors, the tensors that stand for it."""
    for contents in stored_files(folder.architecture).values():
        yield from ([tensor] for tensor in plain_tensors(folder, contents))
        for stored in contents:
            if stored.kind is Kind.EXPERTS:
                for name, matrix in expert_matrices(folder, stored):
                    yield encodings[_layer(stored)].tensors(name, matrix)


def _sharded(modules: Iterable[list[LazyTensor]], limit: int) -> dict[str, list[LazyTensor]]:
    """Divides the tensors among files. Codes stay with their scales, for the tools that convert a file at a time."""
    shards: list[list[LazyTensor]] = []
    room = 0
    for tensors in modules:
        size = sum(tensor.size for tensor in tensors)
        if size > room:
            shards.append([])
            room = limit
        shards[-1] += tensors
        room -= size
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": shard for n, shard in enumerate(shards, 1)}
