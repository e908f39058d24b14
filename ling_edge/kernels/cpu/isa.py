"""The one instruction that differs between processors: the dot product of four bytes in each 32-bit lane."""

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir
from numba.core.registry import cpu_target

from ling_edge.kernels.cpu.vector import INT8, INT32, call, constant, shuffle

INT16 = ir.IntType(16)
Dot = Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value, int], ir.Value]
"""(builder, sums, unsigned bytes, signed bytes, bits in an unsigned byte) -> sums, all as vectors of int32."""


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # 32-bit lanes that `dot` takes
    vectors: int  # of rows, in the register tile
    token_counts: tuple[int, ...]  # the register tile's other side; each count is a compiled variant
    dot: Dot


def _vnni(builder: ir.IRBuilder, sums: ir.Value, unsigned: ir.Value, signed: ir.Value, bits: int) -> ir.Value:
    # LLVM upgrades this all-int32 signature by itself in the releases that take bytes.
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, unsigned, signed)


def _avx2(builder: ir.IRBuilder, sums: ir.Value, unsigned: ir.Value, signed: ir.Value, bits: int) -> ir.Value:
    octets, halves = ir.VectorType(INT8, 32), ir.VectorType(INT16, 16)
    if bits <= 4:
        operands = (builder.bitcast(operand, octets) for operand in (unsigned, signed))
        pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", halves, *operands)
        return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, pairs, constant(INT16, 1, 16)))
    # Two products of whole bytes would saturate 16 bits, so even and odd bytes are widened first.
    unsigned, signed, eight = builder.bitcast(unsigned, halves), builder.bitcast(signed, halves), constant(INT16, 8, 16)
    for left, right in ((unsigned, signed), (builder.shl(unsigned, eight), builder.shl(signed, eight))):
        widened = builder.lshr(left, eight), builder.ashr(right, eight)
        sums = builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, *widened))
    return sums


def _portable(builder: ir.IRBuilder, sums: ir.Value, unsigned: ir.Value, signed: ir.Value, bits: int) -> ir.Value:
    count = 4 * sums.type.count
    octets, wide = ir.VectorType(INT8, count), ir.VectorType(INT32, count)
    left, right = builder.bitcast(unsigned, octets), builder.bitcast(signed, octets)
    products = builder.mul(builder.zext(left, wide), builder.sext(right, wide))
    for byte in range(4):
        sums = builder.add(sums, shuffle(builder, products, list(range(byte, count, 4))))
    return sums


def dot_pairs(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """The dot product of the two signed halves of each 32-bit lane. LLVM finds each processor's instruction for it."""
    count = 2 * left.type.count
    halves, wide = ir.VectorType(INT16, count), ir.VectorType(INT32, count)
    products = builder.mul(*(builder.sext(builder.bitcast(operand, halves), wide) for operand in (left, right)))
    return builder.add(*(shuffle(builder, products, list(range(half, count, 2))) for half in range(2)))


def _choose() -> Isa:
    """By the features that Numba compiles for, which NUMBA_CPU_FEATURES can narrow."""
    features = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
    if {"+avx512vnni", "+avx512bw"} <= features:
        return Isa("AVX-512 VNNI", 16, 4, (4, 2, 1), _vnni)
    if "+avxvnni" in features:
        return Isa("AVX-VNNI", 8, 2, (4, 2, 1), _vnni)
    if "+avx2" in features:
        return Isa("AVX2", 8, 2, (4, 2, 1), _avx2)
    return Isa("portable", 4, 4, (2, 1), _portable)


ISA = _choose()
