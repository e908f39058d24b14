"""Scores the vocabulary with the upper four bits of an int8 head, then exactly wherever a draw could land.

The head is a quarter of the bytes that a token of tiny reads.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ling_edge.format.schemes import INT8, SHIFTED, TILE, Matrix
from ling_edge.kernels.cpu.codegen.compilation import Floats, Ints, kernel, scratch
from ling_edge.kernels.cpu.codegen.vector import largest, load
from ling_edge.kernels.cpu.execution.program import run_alone
from ling_edge.kernels.cpu.operand import inverse_rms
from ling_edge.kernels.cpu.sampling import best_scores
from ling_edge.kernels.cpu.tile import TILE_ROWS
from ling_edge.kernels.interface import LEAST_DRAW_WIDTH

_LEAST_ROWS = 16384
# What the lower bits add to a score is a sum of many small independent terms. To be missed, a token must lose this many
# of their deviations to the last candidate, which happens less than once in a million near-ties.
_DEVIATIONS = 7
_LOW_BITS_DEVIATION = (255 / 12) ** 0.5


class CoarseHead(NamedTuple):
    matrix: Matrix
    margins: Tensor  # for each TILE_ROWS rows, and an input of length 1


def suits(head: Matrix) -> bool:
    return head.scheme is INT8 and head.rows >= _LEAST_ROWS


def saved_bytes(head: Matrix) -> int:
    """At most: the rows that are scored again are few, and not counted."""
    return suits(head) * len(head.tiles) * (INT8.tile_bytes(head.columns) - SHIFTED.tile_bytes(head.columns))


def coarsen(head: Matrix) -> CoarseHead:
    shape = SHIFTED.packed_shape(head.rows, head.columns)
    words = SHIFTED.code_bytes(head.columns) // 4
    tiles = torch.from_numpy(np.empty(shape, np.uint8))  # numpy asks for huge pages
    run_alone(_upper_nibbles(len(tiles), head.tiles.view(torch.int32), tiles.view(torch.int32)[:, :words]))
    scales = head.tiles[:, INT8.code_bytes(head.columns) :].view(torch.bfloat16)  # [tiles, groups x 16 rows]
    tiles[:, 4 * words :].view(torch.bfloat16).copy_(torch.cat([16 * scales, (INT8.zero - 7.5) * scales], dim=1))
    sizes = scales.float().unflatten(1, (-1, TILE)).square().mean(1).sqrt().view(-1, TILE_ROWS).amax(1)
    return CoarseHead(Matrix(tiles, SHIFTED, head.rows, head.columns), _DEVIATIONS * _LOW_BITS_DEVIATION * sizes)


@kernel("i4[:, :], i4[:, :]")
def _upper_nibbles(tile: int, octets: Ints, nibbles: Ints) -> None:
    for line in range(0, nibbles.shape[1], TILE):
        first = octets[tile, 2 * line :]
        second = octets[tile, 2 * line + TILE :]
        out = nibbles[tile, line:]
        for row in range(TILE):
            out[row] = first[row] >> 4 & 0x0F0F0F0F | second[row] & ~0x0F0F0F0F


@kernel("f4[:], f4[:], f8, f4[:], f4[:], f8[:], f4[:], i8[:, :], i8[:], i8[:]")
def choose(
    task: int,
    x: Floats,
    weight: Floats,
    epsilon: float,
    logits: Floats,
    bias: Floats,
    settings: Floats,
    margins: Floats,
    jobs: Ints,
    order: Ints,
    count: Ints,
) -> None:
    """A job of the matrix product for each block of rows that may hold one of the top-k."""
    best = scratch(np.float64, 1, LEAST_DRAW_WIDTH)[0]
    tokens = scratch(np.int64, 1, LEAST_DRAW_WIDTH)[0]
    top_k = np.int64(settings[2])
    squares = 0.0
    made = 0
    for column in range(len(x)):
        squares += np.float64(x[column] * weight[column]) ** 2
    length = np.sqrt(squares) * inverse_rms(x, epsilon)
    for block in range(len(margins) if best_scores(logits, bias, best[:top_k], tokens) else 0):
        first = block * TILE_ROWS
        peak = np.float32(np.inf)  # for the head's padding, which the bias does not cover
        if first + TILE_ROWS <= len(bias):
            peak = largest(load(logits, first, TILE_ROWS) + load(bias, first, TILE_ROWS))
        if peak + margins[block] * length > best[top_k - 1]:
            jobs[made, 0] = block
            jobs[made, 1] = made
            jobs[made, 2] = made + 1
            order[made] = block
            made = made + 1
    count[0] = made
