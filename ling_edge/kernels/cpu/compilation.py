from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

Floats, Ints, Bytes = NDArray[np.float32], NDArray[np.int32], NDArray[np.uint8]


def kernel(arguments: str, parallel: bool = True) -> Any:
    """Compiles at import for exactly these Numba argument types, so a new shape or stride never compiles again."""
    # Only `prange` loops get threads: Numba would otherwise start them for every small array expression too.
    only_prange = dict.fromkeys(("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil"), False)
    return njit(f"void({arguments})", parallel=parallel and only_prange, cache=True, nogil=True, error_model="numpy")
