"""From sm_90 on, a decode kernel starts while the one before it still runs, and fetches its weights meanwhile.

This is CUDA's programmatic dependent launch (PDL), which the kernels' OVERLAP argument turns on.
Decode kernels last a few microseconds each, so starting up and the first read from memory are much of their time.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_PREFETCH = tl.constexpr(
    "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; "
    "@first cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.jit
def prefetch(start: tl.tensor, BYTES: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    """Starts to fetch bytes into the L2 cache. The address and the size are multiples of 16."""
    if OVERLAP:
        address = start.to(tl.int64)
        size = tl.full((), BYTES, tl.int32)
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", (address, size), tl.int32, is_pure=False, pack=1)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """Every block must call this before it writes anything, or reads what the previous kernel wrote.

    The next kernel is let in only afterwards, so all kernels but the previous one have always finished.
    """
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
