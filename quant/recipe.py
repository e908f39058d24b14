"""What the user asked for, which scheme each tensor then gets, and what the result weighs."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import Architecture
from ling_edge.format.integrity import remembered_checksums
from ling_edge.format.manifest import FORMAT_VERSION
from ling_edge.format.schemes import BF16, FP8, INT4, INT8, ROTATED, SHIFTED, Scheme
from ling_edge.format.tensors import Kind, Stored, stored_tensors
from ling_edge.progress import no_progress

Method = Literal["calibrated", "fast", "quanto"]


@dataclass(frozen=True)
class Recipe:
    """A recipe holds the options of a conversion, from which the scheme of every tensor follows."""

    experts: Scheme = INT4  # or FP8. Which int4 it is follows from the rest.
    dense: Scheme = INT8
    method: Method = "calibrated"
    portable: bool = False
    calibration: Path | None = None
    max_bytes: int | None = None
    # The converter settles these two.
    from_int4: bool = False  # the source's own codes and scales are kept
    fp8_layers: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        if self.portable and self.dense is not BF16:
            raise LingEdgeError("--portable keeps the dense matrices in bf16, as other engines need. Drop --dense.")
        if self.portable and self.method == "quanto" and self.experts is INT4:
            raise LingEdgeError("quanto's int4 has shifts, which --portable cannot hold. Choose another --method.")
        if self.max_bytes is not None and self.experts is FP8:
            raise LingEdgeError("--max-size chooses between fp8 and int4 for each layer. Drop --experts fp8.")
        if self.calibration and not (self.calibrates or self.upgrades):
            raise LingEdgeError(f"--calibration would have no effect, since {self._why_no_text()}. Drop it.")

    def _why_no_text(self) -> str:
        if self.experts is FP8:
            return "fp8 experts need no text"
        if self.from_int4:
            return "the int4 release keeps its own codes"
        return f"the {self.method} method reads no text"

    @property
    def rounding(self) -> Method | None:
        """The method, if there are int4 experts for it to round."""
        return self.method if self.experts is INT4 and not self.from_int4 else None

    @property
    def calibrates(self) -> bool:
        return self.rounding == "calibrated"

    @property
    def upgrades(self) -> bool:
        """Whether some layers may get fp8. That cannot bring back what an int4 release has lost."""
        return self.max_bytes is not None and not self.from_int4

    def fingerprint(self, source: str) -> str:
        """Returns a digest of these options and a source's identity. It names a conversion wherever that is kept."""
        text = None
        if self.calibration:
            text = self.calibration.name, _text_checksum(self.calibration)
        asked = FORMAT_VERSION, self.experts.name, self.dense.name, self.method, self.portable, self.max_bytes, text
        return hashlib.sha256(repr((source, asked)).encode()).hexdigest()

    def scheme(self, stored: Stored) -> Scheme | None:
        if stored.kind is not Kind.EXPERTS:
            return {Kind.DENSE: self.dense, Kind.EXACT: BF16}.get(stored.kind)
        if self.experts is FP8 or stored.layer in self.fp8_layers:
            return FP8
        if self.portable or self.from_int4:
            return INT4
        return SHIFTED if self.method == "quanto" else ROTATED

    def schemes(self, architecture: Architecture) -> dict[str, Scheme]:
        """Returns the scheme of every packed tensor, by name."""
        schemes = {stored.name: self.scheme(stored) for stored in stored_tensors(architecture)}
        return {name: scheme for name, scheme in schemes.items() if scheme}

    def weight_bytes(self, architecture: Architecture) -> int:
        return sum(stored.size(self.scheme(stored)) for stored in stored_tensors(architecture))


def _text_checksum(path: Path) -> str | Literal[False]:
    """A pipe has none, since it can be read only once."""
    return path.is_file() and remembered_checksums([path], no_progress)[path]
