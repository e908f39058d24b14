"""The model's fixed sizes, wrapped so that Triton kernels may read them as globals."""

import triton.language as tl

from ling_edge.format import architecture, schemes, trellis
from ling_edge.kernels import interface

TILE = tl.constexpr(schemes.TILE)
HADAMARD = tl.constexpr(schemes.HADAMARD)
WIDE_HADAMARD = tl.constexpr(schemes.WIDE_HADAMARD)
LEAST_STEP = tl.constexpr(schemes.LEAST_STEP)
FIRST_ZERO = tl.constexpr(schemes.FIRST_ZERO / schemes.ZERO_PARTS)
ZERO_STRIDE = tl.constexpr(schemes.ZERO_STRIDE / schemes.ZERO_PARTS)
TAIL_BITS = tl.constexpr(trellis.TAIL_BITS)
FACTOR_BITS = tl.constexpr(trellis.FACTOR_BITS)
LEAST_EXPONENT = tl.constexpr(trellis.LEAST_EXPONENT)
HEAD = tl.constexpr(architecture.HEAD)
ROPE = tl.constexpr(architecture.ROPE)
LATENT = tl.constexpr(architecture.LATENT)
TAPS = tl.constexpr(architecture.TAPS)
CACHE_WIDTH = tl.constexpr(interface.CACHE_WIDTH)
ATTENTION_SCALE = tl.constexpr(interface.ATTENTION_SCALE)
UNIT_EPSILON = tl.constexpr(interface.UNIT_EPSILON)
PAGE = tl.constexpr(interface.PAGE)
DECODE_TOKENS = tl.constexpr(interface.DECODE_TOKENS)
