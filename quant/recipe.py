"""Which scheme each tensor gets, and what the result weighs."""

import math
from dataclasses import dataclass

from ling_edge.format.architecture import Architecture
from ling_edge.format.schemes import BF16, INT4, INT8, Scheme
from ling_edge.format.tensors import Kind, Stored, stored_files


@dataclass(frozen=True)
class Recipe:
    experts: Scheme = INT4
    dense: Scheme = INT8

    def scheme(self, stored: Stored) -> Scheme | None:
        return {Kind.EXPERTS: self.experts, Kind.DENSE: self.dense, Kind.EXACT: BF16}.get(stored.kind)

    def weight_bytes(self, architecture: Architecture) -> int:
        tensors = (stored for file in stored_files(architecture).values() for stored in file)
        layouts = (stored.on_disk(self.scheme(stored)) for stored in tensors)
        return sum(dtype.itemsize * math.prod(shape) for dtype, shape in layouts)
