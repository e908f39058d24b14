from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.integer]
Bytes = NDArray[np.uint8]

THREADS = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)  # torch counts physical cores
numba.set_num_threads(THREADS)
torch.set_num_threads(THREADS)  # the two can share one OpenMP pool, which Numba resizes as it starts


def kernel(arguments: str, parallel: bool = True) -> Any:
    """Compiles at import for exactly these Numba argument types, so a new shape or stride never compiles again."""
    # Only `prange` loops get threads: Numba would otherwise start them for every small array expression too.
    only_prange = dict.fromkeys(("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil"), False)
    return numba.njit(
        f"void({arguments})", parallel=parallel and only_prange, cache=True, nogil=True, error_model="numpy"
    )
