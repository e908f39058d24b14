"""How far a conversion has got. It is replaced whole after each file, so a run that is stopped can go on from there."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ling_edge.atomic import replacing
from ling_edge.errors import LingEdgeError
from ling_edge.format.integrity import checksum
from ling_edge.quant.output.folder import JOURNAL
from ling_edge.quant.output.writer import LazyTensor, write_safetensors
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import Source


@dataclass
class Journal:
    options: str  # the recipe's fingerprint
    sources: list[str]  # with the source's contents, and with its revision, which is all that is known offline
    checksums: dict[str, str] = field(default_factory=dict)  # of the finished files
    routed: dict[str, list[int]] = field(default_factory=dict)
    fp8_layers: list[int] | None = None
    tensors: list[str] = field(default_factory=list)  # the text on its way through the layers

    @classmethod
    def read(cls, out: Path, source: Source, recipe: Recipe) -> "Journal":
        """An empty one, unless the same command wrote it from the same source and its files are whole."""
        empty = cls(recipe.fingerprint(""), [recipe.fingerprint(each) for each in (source.contents, source.revision)])
        with suppress(OSError, SafetensorError, ValueError, KeyError, TypeError):
            with safe_open(out / JOURNAL, "pt") as file:
                found = cls(**json.loads(file.metadata()["journal"]))
            if found.options != empty.options:
                raise LingEdgeError(f"{out} holds half a model with other options. Give those again, or delete it.")
            same = set(found.sources) & set(empty.sources)
            if same and all(checksum(out / name) == expected for name, expected in found.checksums.items()):
                return found
        return empty

    def restore(self, out: Path, tensors: dict[str, Tensor]) -> None:
        if self.checksums:
            with safe_open(out / JOURNAL, "pt", backend="pread") as file:
                for name, tensor in tensors.items():
                    tensor.copy_(file.get_tensor(name))

    def write(self, out: Path, tensors: dict[str, Tensor]) -> None:
        self.tensors = list(tensors)
        lazy = [LazyTensor(name, t.dtype, tuple(t.shape), map(Tensor.cpu, [t])) for name, t in tensors.items()]
        with replacing(out / JOURNAL) as partial:
            write_safetensors(partial, lazy, {"journal": json.dumps(asdict(self))})
