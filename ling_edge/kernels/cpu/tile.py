"""The register tile of the matrix product, a few tokens by a few vectors of rows, emitted as LLVM IR.

It is unrolled here, in Python, because its accumulators must stay in registers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ling_edge.format import schemes
from ling_edge.format.architecture import WIDTH_STEP
from ling_edge.format.schemes import BF16, ROTATED, SCHEMES, SHIFTED, TILE, Scheme
from ling_edge.kernels.cpu.isa import INT16, ISA, dot_pairs
from ling_edge.kernels.cpu.vector import FLOAT, INT8, INT32, broadcast, call, call_lanewise, constant, intrinsic

TILE_ROWS = ISA.lanes * ISA.vectors
# Integer schemes take activations in runs of 32: their int8 codes, a float32 scale, and for each of 4 and 8 bits
# the int32 that cancels the zero code. ROTATED takes instead the sum of each 16 codes, as two int16.
RUN, RUN_WORDS = 32, 11
SCALE_WORD, INT4_START_WORD, INT8_START_WORD = 8, 9, 10
SUMS_WORD = 9

_INT64 = ir.IntType(64)
_LINE = 4 * TILE  # bytes: one word of each row of a tile
_PREFETCH_BYTES = 2048
_WORDS, _FLOATS = ir.VectorType(INT32, ISA.lanes), ir.VectorType(FLOAT, ISA.lanes)
_HALF_BIASES = 0x80008000

Cells = dict[tuple[int, int], ir.Value]  # by token and vector of rows


class _Emitter:
    def __init__(
        self,
        builder: ir.IRBuilder,
        scheme: Scheme,
        tiles: ir.Value,
        ahead: ir.Value,
        columns: ir.Value,
        inputs: list[ir.Value],
    ) -> None:
        self.builder, self.scheme, self.columns, self.inputs = builder, scheme, columns, inputs
        self.code_bytes = builder.mul(columns, _INT64(scheme.code_bytes(1)))
        tile_bytes = self.side_offset(len(scheme.sides))
        self.tiles = [self.at(tiles, tile_bytes, row // TILE) for row in range(0, TILE_ROWS, ISA.lanes)]
        self.ahead = ahead
        self.cells = list(product(range(len(inputs)), range(ISA.vectors)))  # (token, vector of rows)

    def side_offset(self, side: int) -> ir.Value:
        """It grows evenly with the columns, from what the sides that cover a whole row take."""
        one, two = (self.scheme.side_offset(side, steps * WIDTH_STEP) for steps in (1, 2))
        steps = self.builder.udiv(self.columns, _INT64(WIDTH_STEP))
        return self.builder.add(self.builder.mul(steps, _INT64(two - one)), _INT64(2 * one - two))

    def at(self, pointer: ir.Value, index: ir.Value, stride: int) -> ir.Value:
        return self.builder.gep(pointer, [self.builder.mul(index, _INT64(stride))])

    def read(self, pointer: ir.Value, offset: int, kind: ir.Type) -> ir.Value:
        address = self.builder.bitcast(self.builder.gep(pointer, [_INT64(offset)]), kind.as_pointer())
        return self.builder.load(address, align=2)

    def prefetch(self, pointer: ir.Value) -> None:
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))

    def spread(self, pointer: ir.Value, word: int, kind: ir.Type) -> ir.Value:
        return broadcast(self.builder, self.read(pointer, 4 * word, kind), ISA.lanes)

    def accumulators(self) -> Cells:
        return {cell: cgutils.alloca_once_value(self.builder, _FLOATS(None)) for cell in self.cells}

    def add_product(self, accumulator: ir.Value, left: ir.Value, right: ir.Value) -> None:
        self.builder.store(
            call_lanewise(self.builder, "fmuladd", left, right, self.builder.load(accumulator)), accumulator
        )

    @contextmanager
    def loop(self, columns: ir.Value, step: int) -> Iterator[ir.Value]:
        with cgutils.for_range(self.builder, self.builder.udiv(columns, _INT64(step))) as loop:
            yield loop.index

    def words(self, line: ir.Value) -> list[ir.Value]:
        """One word of each row, per vector of rows."""
        builder, vectors = self.builder, []
        # Near the end of its codes, a tile prefetches the start of its successor's.
        coming = builder.add(builder.mul(line, _INT64(_LINE)), _INT64(_PREFETCH_BYTES))
        wrapped = builder.add(builder.sub(coming, self.code_bytes), self.ahead)
        coming = builder.select(builder.icmp_signed("<", coming, self.code_bytes), coming, wrapped)
        for vector, tile in enumerate(self.tiles):
            start, lane = self.at(tile, line, _LINE), vector * ISA.lanes % TILE
            if lane == 0:
                self.prefetch(builder.gep(tile, [coming]))
            vectors.append(self.read(start, 4 * lane, _WORDS))
        return vectors

    def side(self, side: int, group: ir.Value) -> list[ir.Value]:
        """One group's entries, per vector of rows: floats, or int16 as they are."""
        builder, dtype, vectors = self.builder, self.scheme.sides[side].dtype, []
        element = FLOAT if dtype.itemsize == 4 else INT16
        for vector, tile in enumerate(self.tiles):
            start = self.at(builder.gep(tile, [self.side_offset(side)]), group, TILE * dtype.itemsize)
            self.prefetch(builder.gep(start, [self.ahead]))
            values = self.read(start, dtype.itemsize * (vector * ISA.lanes % TILE), ir.VectorType(element, ISA.lanes))
            if dtype is torch.bfloat16:
                values = builder.bitcast(builder.shl(builder.zext(values, _WORDS), _word(16)), _FLOATS)
            vectors.append(values)
        return vectors

    def add_dots(self, sums: Cells, run: ir.Value, inputs: list[ir.Value], first: int, end: int) -> None:
        """Adds the products of codes and activations over those columns of a run."""
        builder, bits = self.builder, self.scheme.bits
        planes, per_word = 8 // bits, 32 // bits
        for line in range(first // per_word, end // per_word):
            words = self.words(builder.add(builder.mul(run, _INT64(RUN // per_word)), _INT64(line)))
            for plane in range(planes):
                codes = words
                if bits == 4:
                    codes = [builder.and_(builder.lshr(w, _word(4 * plane)), _word(0x0F0F0F0F)) for w in words]
                for token, vector in self.cells:
                    four = self.spread(inputs[token], line * planes + plane, INT32)
                    sums[token, vector] = ISA.dot(builder, sums[token, vector], codes[vector], four, bits)

    def product(self) -> Cells:
        if self.scheme is ROTATED:
            return self.rotated_product()
        return self.integer_product() if self.scheme.zero else self.float_product()

    def integer_product(self) -> Cells:
        builder, scheme, totals = self.builder, self.scheme, self.accumulators()
        with self.loop(self.columns, RUN) as run:
            inputs = [self.at(row, run, 4 * RUN_WORDS) for row in self.inputs]
            word = INT4_START_WORD if scheme.bits == 4 else INT8_START_WORD
            starts = {(token, vector): self.spread(inputs[token], word, INT32) for token, vector in self.cells}
            self.add_dots(sums := dict(starts), run, inputs, 0, RUN)
            group = builder.udiv(run, _INT64(scheme.group // RUN))
            scales, *shifts = (self.side(side, group) for side in range(len(scheme.sides)))
            for token, vector in self.cells:
                terms = [(sums[token, vector], scales[vector])]
                if scheme is SHIFTED:  # the start is -8 times the activations' sum, so this swaps zero for shift
                    eighth = builder.fmul(shifts[0][vector], constant(FLOAT, 1 / scheme.zero, ISA.lanes))
                    terms.append((starts[token, vector], builder.fsub(eighth, scales[vector])))
                for whole, factor in terms:
                    scale = builder.fmul(factor, self.spread(inputs[token], SCALE_WORD, FLOAT))
                    self.add_product(totals[token, vector], builder.sitofp(whole, _FLOATS), scale)
        return totals

    def rotated_product(self) -> Cells:
        """A group's sum fits 16 bits, so a run's two share a lane, and one instruction applies both of their steps."""
        builder, totals, size = self.builder, self.accumulators(), schemes.HADAMARD
        with self.loop(self.columns, RUN) as run:
            inputs = [self.at(row, run, 4 * RUN_WORDS) for row in self.inputs]
            sums = dict.fromkeys(self.cells, _word(_HALF_BIASES))  # so that neither half borrows from the other
            self.add_dots(sums, run, inputs, 0, size)
            sums = {cell: _swap_halves(builder, value) for cell, value in sums.items()}
            self.add_dots(sums, run, inputs, size, RUN)
            grids = [_rotated_grid(builder, pairs) for pairs in self.side(0, run)]
            for token, vector in self.cells:
                (steps, offsets), both = grids[vector], builder.xor(sums[token, vector], _word(_HALF_BIASES))
                shifted = dot_pairs(builder, self.spread(inputs[token], SUMS_WORD, INT32), offsets)
                whole = builder.sitofp(builder.add(dot_pairs(builder, both, steps), shifted), _FLOATS)
                self.add_product(totals[token, vector], whole, self.spread(inputs[token], SCALE_WORD, FLOAT))
        part = constant(FLOAT, 1 / schemes.ZERO_PARTS, ISA.lanes)
        factors = [builder.fmul(factor, part) for factor in self.side(1, _INT64(0))]
        for (_, vector), total in totals.items():
            builder.store(builder.fmul(builder.load(total), factors[vector]), total)
        return totals

    def float_product(self) -> Cells:
        if self.scheme is BF16:
            return self.float_sums(_INT64(0), self.columns)
        totals, size = self.accumulators(), self.scheme.group
        with self.loop(self.columns, size) as group:
            sums, scales = (
                self.float_sums(self.builder.mul(group, _INT64(size // 4)), _INT64(size)),
                self.side(0, group),
            )
            for cell in self.cells:
                self.add_product(totals[cell], self.builder.load(sums[cell]), scales[cell[1]])
        return totals

    def float_sums(self, first_line: ir.Value, columns: ir.Value) -> Cells:
        sums, per_word = self.accumulators(), 32 // self.scheme.bits
        with self.loop(columns, per_word) as index:
            line = self.builder.add(first_line, index)
            words, inputs = self.words(line), [self.at(row, line, 4 * per_word) for row in self.inputs]
            for place in range(per_word):
                values = [self.decode(word, place) for word in words]
                for token, vector in self.cells:
                    self.add_product(sums[token, vector], values[vector], self.spread(inputs[token], place, FLOAT))
        return sums

    def decode(self, words: ir.Value, place: int) -> ir.Value:
        builder, bits = self.builder, self.scheme.bits
        top = builder.shl(words, _word(32 - bits * (place + 1)))
        if self.scheme is BF16:
            return builder.bitcast(builder.and_(top, _word(0xFFFF0000)), _FLOATS)
        # e4m3's exponent and mantissa drop into float32's; the factor makes up the difference in exponent bias.
        small = builder.bitcast(builder.and_(builder.ashr(top, _word(4)), _word(0x87F00000)), _FLOATS)
        return builder.fmul(small, constant(FLOAT, 2.0**120, ISA.lanes))


def _word(value: int) -> ir.Constant:
    return constant(INT32, value, ISA.lanes)


def _swap_halves(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
    return builder.or_(builder.shl(words, _word(16)), builder.lshr(words, _word(16)))


def _rotated_grid(builder: ir.IRBuilder, pairs: ir.Value) -> tuple[ir.Value, ir.Value]:
    """What multiplies two groups' sums of products (the first in the upper half), and their sums of activations."""
    count = 2 * ISA.lanes

    def half(value: int) -> ir.Constant:
        return constant(INT16, value, count)

    fields = builder.zext(builder.bitcast(pairs, ir.VectorType(INT8, count)), ir.VectorType(INT16, count))
    steps = builder.add(builder.and_(fields, half(15)), half(schemes.LEAST_STEP))
    zeros = builder.add(
        builder.mul(builder.lshr(fields, half(4)), half(-schemes.ZERO_STRIDE)), half(-schemes.FIRST_ZERO)
    )
    scaled = builder.bitcast(builder.mul(steps, half(schemes.ZERO_PARTS)), _WORDS)
    return _swap_halves(builder, scaled), builder.bitcast(builder.mul(steps, zeros), _WORDS)


@intrinsic
def multiply_tile(
    typing: Any, scheme: Any, tiles: Any, ahead: Any, columns: Any, inputs: Any, outputs: Any, waiting: Any, row: Any
) -> Any:
    """Multiplies TILE_ROWS rows by as many of the `waiting` tokens as fit the registers, and returns how many.

    `scheme` indexes SCHEMES. `tiles` is the address of the rows, and `row` the first one's number. The rows
    to come next lie `ahead` bytes further on. `inputs` and `outputs` are the addresses of two lists
    that hold each token's addresses.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        chosen, tiles, ahead, columns, inputs, outputs, waiting, row = arguments
        octets = INT8.as_pointer()

        def address(addresses: ir.Value, token: int) -> ir.Value:
            entry = builder.gep(builder.inttoptr(addresses, _INT64.as_pointer()), [_INT64(token)])
            return builder.inttoptr(builder.load(entry), octets)

        done, end = cgutils.alloca_once_value(builder, waiting), builder.append_basic_block("tile.end")
        for (number, scheme), count in product(enumerate(SCHEMES), ISA.token_counts):
            fits = builder.icmp_signed(">=", waiting, _INT64(count))
            with builder.if_then(builder.and_(fits, builder.icmp_signed("==", chosen, _INT64(number)))):
                rows = [address(inputs, token) for token in range(count)]
                emitter = _Emitter(builder, scheme, builder.inttoptr(tiles, octets), ahead, columns, rows)
                totals = emitter.product()
                for (token, vector), total in totals.items():
                    target = emitter.at(address(outputs, token), builder.add(row, _INT64(vector * ISA.lanes)), 4)
                    builder.store(builder.load(total), builder.bitcast(target, _FLOATS.as_pointer()), align=4)
                builder.store(_INT64(count), done)
                builder.branch(end)
        builder.branch(end)
        builder.position_at_end(end)
        return builder.load(done)

    return types.int64(*[types.int64] * 8), emit
