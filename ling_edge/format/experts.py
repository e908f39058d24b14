"""One routed expert is one page-aligned record: the tiles of its gate and up rows, then those of down."""

import math
from dataclasses import dataclass

from torch import Tensor

from ling_edge.format.schemes import Matrix, Scheme

PAGE = 16384  # a multiple of every platform's page size


@dataclass(frozen=True)
class RecordLayout:
    """The place of each matrix in the record of one routed expert."""

    scheme: Scheme
    hidden: int
    width: int

    @property
    def down_offset(self) -> int:
        return math.prod(self.scheme.packed_shape(2 * self.width, self.hidden))

    @property
    def used_bytes(self) -> int:
        return self.down_offset + math.prod(self.scheme.packed_shape(self.hidden, self.width))

    @property
    def record_bytes(self) -> int:
        return self.used_bytes + -self.used_bytes % PAGE

    def matrices(self, record: Tensor) -> tuple[Matrix, Matrix]:
        """Returns views of gate_up and down in a record, uint8 [record_bytes]."""
        gate_up = record[: self.down_offset].view(-1, self.scheme.tile_bytes(self.hidden))
        down = record[self.down_offset : self.used_bytes].view(-1, self.scheme.tile_bytes(self.width))
        return (
            Matrix(gate_up, self.scheme, 2 * self.width, self.hidden),
            Matrix(down, self.scheme, self.hidden, self.width),
        )
