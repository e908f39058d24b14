import zlib
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from ling_edge.kernels.cpu.vector import njit

Floats = NDArray[np.float32]
Ints = NDArray[np.integer]
Bytes = NDArray[np.uint8]

THREADS = min(torch.get_num_threads(), numba.get_num_threads())  # torch counts physical cores
numba.set_num_threads(THREADS)
torch.set_num_threads(THREADS)  # the two can share one OpenMP pool, which Numba resizes as it starts


# Numba's cache watches only a kernel's own file, not the files that it inlines, so their digest goes into its name.
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
# Only `prange` loops get threads: Numba would otherwise start them for every small array expression too.
_ONLY_PRANGE = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil")


def kernel(arguments: str, parallel: bool = True) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compiles at import for exactly these Numba argument types, so a new shape or stride never compiles again."""

    def compile_kernel(function: Callable[..., None]) -> Callable[..., None]:
        function.__qualname__ += f"_{_DIGEST:x}"
        threads = parallel and dict.fromkeys(_ONLY_PRANGE, False)
        return njit(f"void({arguments})", parallel=threads, cache=True, nogil=True, error_model="numpy")(function)

    return compile_kernel
