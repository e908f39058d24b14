"""How far a conversion has got. It is replaced whole after each file, so a run that is stopped can go on from there."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ling_edge.atomic import replacing
from ling_edge.errors import LingEdgeError
from ling_edge.format.integrity import checksum
from ling_edge.quant.output.folder import JOURNAL
from ling_edge.quant.output.reuse import find_fingerprint
from ling_edge.quant.output.writer import LazyTensor, write_safetensors
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import Source


@dataclass
class Journal:
    """A journal records an unfinished conversion, with the hidden states after its last finished layer."""

    options: str  # the recipe's fingerprint, without a source
    sources: list[str] = field(default_factory=list)  # its fingerprints with the source, the manifest's one first
    checksums: dict[str, str] = field(default_factory=dict)  # of the finished files
    routed: dict[str, list[int]] = field(default_factory=dict)  # the tokens that reached each expert, by tensor
    fp8_layers: list[int] | None = None
    sequences: list[list[int]] | None = None  # the tokens of the calibration text
    reference: str | None = None  # the digest of the small files, if the reference has run alongside
    tensors: list[str] = field(default_factory=list)  # the names of the hidden states

    @classmethod
    def load(cls, out: Path) -> "Journal | None":
        """Returns the folder's journal, unchecked, or None if it has no readable one."""
        try:
            with safe_open(out / JOURNAL, "pt") as file:
                return cls(**json.loads(file.metadata()["journal"]))
        except (OSError, SafetensorError, ValueError, KeyError, TypeError):
            return None

    @classmethod
    def read(cls, out: Path, source: Source, recipe: Recipe) -> "Journal":
        """Returns an empty one, unless the same command wrote it from the same weights and its files are whole."""
        empty = cls(recipe.fingerprint(""))
        found = cls.load(out)
        if found is None:
            return empty
        if found.options != empty.options:
            raise LingEdgeError(f"{out} holds half a model with other options. Give those again, or delete it.")
        if not find_fingerprint(found.sources, source, recipe):
            return empty
        for name, expected in found.checksums.items():
            if not (out / name).is_file() or checksum(out / name) != expected:
                return empty
        return found

    def restore(self, out: Path, tensors: dict[str, Tensor]) -> None:
        """Fills `tensors` with the values that they had after the last finished file."""
        if not self.checksums:
            return
        with safe_open(out / JOURNAL, "pt", backend="pread") as file:
            for name, tensor in tensors.items():
                saved = file.get_tensor(name) if name in self.tensors else None
                if saved is None or saved.shape != tensor.shape:
                    raise LingEdgeError(f"{out} was begun by another version of ling-edge. Use that, or delete it.")
                tensor.copy_(saved)

    def write(self, out: Path, tensors: dict[str, Tensor]) -> None:
        self.tensors = list(tensors)
        lazy = [
            LazyTensor(name, tensor.dtype, tuple(tensor.shape), map(Tensor.cpu, [tensor]))
            for name, tensor in tensors.items()
        ]
        with replacing(out / JOURNAL) as partial:
            write_safetensors(partial, lazy, {"journal": json.dumps(vars(self))})
