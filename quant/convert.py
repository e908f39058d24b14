"""Turns a release into a model folder, holding at most one of its layers at a time."""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from ling_edge.chat.files import CHAT_FILES, ChatFiles
from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import Architecture
from ling_edge.format.experts import PAGE
from ling_edge.format.integrity import checksum, damaged_files
from ling_edge.format.manifest import MANIFEST, Coverage, Manifest
from ling_edge.format.schemes import FP8
from ling_edge.format.tensors import Stored, stored_files, stored_tensors
from ling_edge.progress import Notify, Progress, no_notices, no_progress
from ling_edge.quant.allocation.budget import PROBE_TOKENS, affordable_layers, choose_layers
from ling_edge.quant.calibration.corpus import Document
from ling_edge.quant.calibration.layerwise import HiddenStates, Layer
from ling_edge.quant.calibration.text import draw_sequences, read_calibration, token_budget
from ling_edge.quant.output.card import write_card
from ling_edge.quant.output.folder import JOURNAL, MODEL, SHARDS, clear_lock, copy_chat_files, remove_leftovers, writing
from ling_edge.quant.output.journal import Journal
from ling_edge.quant.output.writer import LazyTensor, write_safetensors
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.rounding.experts import SEARCHED
from ling_edge.quant.rounding.packer import Packer
from ling_edge.quant.sources.checkpoint import Checkpoint
from ling_edge.quant.sources.shard_streaming import open_checkpoint
from ling_edge.quant.sources.source import Source
from ling_edge.runtime.devices import check_device, open_backend

if TYPE_CHECKING:
    from ling_edge.quant.evaluation.accuracy import ReferenceCompanion

# The folder holds no remote code, and its quantization is the manifest's to describe.
_DROPPED_SETTINGS = ("auto_map", "quantization_config")
_SCANT = 1 / 8  # of the token budget
_REFERENCE_TOKENS = 80_000  # at most: what the default text's traces weigh, in float32 streams


def quantize(
    source: Source,
    out: Path,
    recipe: Recipe,
    progress: Progress = no_progress,
    *,
    device: str = "auto",
    notify: Notify = no_notices,
    keep_reference: bool = False,
) -> Manifest:
    """With `keep_reference`, what `eval` needs of shards that have to be dropped is saved on the way."""
    # Whatever can be refused is refused before the download.
    check_device(device)
    architecture = source.architecture
    fingerprint = recipe.fingerprint(source.contents)
    if (out / MANIFEST).is_file() and (finished := Manifest.read(out)).fingerprint == fingerprint:
        if damaged := next(damaged_files(out, finished.checksums, progress), None):
            raise LingEdgeError(f"{out} holds this model, but {' is '.join(damaged)}. Delete it to quantize again.")
        notify(f"{out} already holds this model.")
        clear_lock(out)
        return finished
    recipe = replace(recipe, from_int4=source.is_int4)
    reads_text = recipe.calibrates or recipe.upgrades
    pieces = read_calibration(recipe.calibration, token_budget(architecture.experts), notify) if reads_text else []
    size = _planned_bytes(recipe, architecture)
    with writing(out, MODEL) as seal:
        journal = Journal.read(out, source, recipe)
        remove_leftovers(out, MODEL, [*journal.checksums, JOURNAL, SHARDS] if journal.checksums else [])
        if journal.checksums:
            notify(f"Going on from where the last run stopped, with {len(journal.checksums)} files finished.")
        size -= sum(path.stat().st_size for path in out.glob("*.safetensors"))
        # A journal lies beside its successor for a moment.
        tokens = token_budget(architecture.experts) * recipe.calibrates
        tokens += _REFERENCE_TOKENS * bool(keep_reference and source.missing_shards)
        size += 2 * 4 * architecture.hidden * tokens
        with open_checkpoint(
            source, out / SHARDS, (out, size), (out / SHARDS).exists(), notify, progress
        ) as checkpoint:
            recipe = replace(recipe, from_int4=checkpoint.release == "int4")
            conversion = _Conversion(checkpoint, recipe, journal, pieces, device, notify, progress)
            if keep_reference and checkpoint.streams_shards:
                conversion.take_along(source.revision, device)
            conversion.write(out)
        manifest = conversion.manifest(source.label, out)
        write_card(out, manifest, None)
        seal(manifest.to_json())
    return manifest


class _Conversion:
    def __init__(
        self,
        checkpoint: Checkpoint,
        recipe: Recipe,
        journal: Journal,
        pieces: list[Document],
        device: str,
        notify: Notify,
        progress: Progress,
    ) -> None:
        self._checkpoint = checkpoint
        self._journal = journal
        self._progress = progress
        a = checkpoint.architecture
        self._files = ChatFiles(checkpoint.folder, checkpoint.config)
        draw = partial(draw_sequences, pieces, self._files, context=a.context)
        budget = token_budget(a.experts)
        fp8_count = affordable_layers(recipe, a, _other_bytes(checkpoint))
        self._some_int4 = fp8_count < a.layers - a.dense_layers
        self._hidden_states = hidden_states = (
            HiddenStates.embed(checkpoint, draw(budget)) if recipe.calibrates and self._some_int4 else None
        )
        if hidden_states and len(hidden_states.x) < _SCANT * budget:
            notify(
                f"The calibration text has only {len(hidden_states.x):,} of the {budget:,} tokens that could be used. "
                "A longer one, or the default, would give a more accurate model."
            )
        searching = device if recipe.rounding in ("calibrated", "fast") or recipe.upgrades else "cpu"
        self._backend = open_backend(searching, _gpu_bytes(recipe, a, hidden_states), notify, progress)
        packer = Packer(checkpoint, recipe, self._backend.device)
        if fp8_count and journal.fp8_layers is None:
            journal.fp8_layers = sorted(choose_layers(packer, self._backend, draw(PROBE_TOKENS), fp8_count, progress))
        elif recipe.max_bytes is not None and not fp8_count:
            cause = "fp8 cannot improve on an int4 release" if recipe.from_int4 else "--max-size leaves no room for fp8"
            notify(f"Every layer's experts stay int4: {cause}.")
        self._recipe = replace(recipe, fp8_layers=frozenset(journal.fp8_layers or recipe.fp8_layers))
        self._packer = replace(packer, recipe=self._recipe, count=self._count)
        self._done = 0
        self._total = self._recipe.weight_bytes(a)
        self._resumable = {"calibration": hidden_states.x} if hidden_states else {}  # from layer to layer
        self._companion: ReferenceCompanion | None = None

    def take_along(self, revision: str, device: str) -> None:
        from ling_edge.quant.evaluation.accuracy import ReferenceCompanion  # takes seconds to import

        companion = ReferenceCompanion(self._checkpoint, self._files, revision, device, self._progress)
        if not self._journal.checksums or companion.tensors.keys() <= set(self._journal.tensors):
            self._companion = companion
            self._resumable = self._resumable | companion.tensors

    def write(self, out: Path) -> None:
        checkpoint = self._checkpoint
        journal = self._journal
        config = {key: value for key, value in checkpoint.config.items() if key not in _DROPPED_SETTINGS}
        (out / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        copy_chat_files(checkpoint.folder, out)
        journal.restore(out, self._resumable)
        for file, contents in stored_files(checkpoint.architecture).items():
            if file in journal.checksums:
                self._total -= sum(stored.size(self._recipe.scheme(stored)) for stored in contents)
                continue
            index = contents[0].layer
            in_trunk = index is not None and index < checkpoint.architecture.layers
            journal.checksums[file] = write_safetensors(
                out / file, self._tensors(contents, index if in_trunk else None)
            )
            if self._companion and in_trunk:
                self._companion.advance()
            journal.write(out, self._resumable)
        if self._companion:
            self._companion.save()

    def manifest(self, label: str, out: Path) -> Manifest:
        recipe = self._recipe
        a = self._checkpoint.architecture
        journal = self._journal
        text = recipe.calibration.name if recipe.calibration else "default"
        small = {name: checksum(out / name) for name in ("config.json", *CHAT_FILES) if (out / name).exists()}
        return Manifest(
            source=label,
            release=self._checkpoint.release,
            mtp_layers=a.mtp_layers,
            schemes=recipe.schemes(a),
            method=recipe.rounding if self._some_int4 else None,
            calibration=Coverage(text, len(self._hidden_states.x), journal.routed) if self._hidden_states else None,
            checksums=journal.checksums | small,
            fingerprint=journal.sources[0],
        )

    def _tensors(self, contents: list[Stored], index: int | None) -> list[LazyTensor]:
        """`index` is that of a layer through which the text passes."""
        hidden_states = self._hidden_states

        def lazy(stored: Stored, pieces: Iterable[Tensor]) -> LazyTensor:
            return LazyTensor(stored.name, *stored.on_disk(self._recipe.scheme(stored)), map(Tensor.cpu, pieces))

        if hidden_states is None or index is None:
            return [lazy(stored, self._packer.pieces(stored)) for stored in contents]
        layer = Layer(self._packer, self._backend, index)
        layer.attend(hidden_states)
        calibration_inputs = (
            layer.calibration_inputs(hidden_states)
            if layer.experts and self._recipe.scheme(layer.experts) in SEARCHED
            else None
        )
        if layer.experts and calibration_inputs:
            self._journal.routed[layer.experts.name] = calibration_inputs.counts
        layer.round_experts(calibration_inputs)
        if index + 1 < self._checkpoint.architecture.layers:
            layer.feed_forward(hidden_states)
        return [lazy(stored, layer.tensors[stored.name].split(64)) for stored in contents]

    def _count(self, size: int) -> None:
        self._done += size
        self._progress("Calibrating and quantizing" if self._hidden_states else "Quantizing", self._done, self._total)


def _planned_bytes(recipe: Recipe, architecture: Architecture) -> int:
    first = architecture.dense_layers
    upgraded = frozenset(range(first, first + affordable_layers(recipe, architecture, 0)))
    return replace(recipe, fp8_layers=upgraded).weight_bytes(architecture)


def _other_bytes(checkpoint: Checkpoint) -> int:
    """At most, beside the weights: copied files, headers, and the config, card and manifest with its counts."""
    architecture = checkpoint.architecture
    copied = (checkpoint.folder / name for name in CHAT_FILES)
    per_layer = PAGE + 2048 + 12 * architecture.experts
    return sum(path.stat().st_size for path in copied if path.exists()) + per_layer * (
        len(stored_files(architecture)) + 2
    )


def _gpu_bytes(recipe: Recipe, architecture: Architecture, hidden_states: HiddenStates | None) -> int:
    """Beside a backend's working memory: a layer, the experts' inputs, and a batch of experts being rounded."""
    widest = replace(recipe, experts=FP8, max_bytes=None, calibration=None) if recipe.upgrades else recipe
    layer = sum(s.size(widest.scheme(s)) for s in stored_tensors(architecture) if s.layer == architecture.layers - 1)
    return layer + (hidden_states.x.nbytes // 2 if hidden_states else 0) + 1_500_000_000
