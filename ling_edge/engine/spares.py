"""Host memory for the next snapshots. Fresh pages can take longer to fault in than a short turn takes to read."""

import _thread
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_COUNT = 2


class Spares:
    """The caller never locks or waits, as it would with futures or `threading.Thread`: Ctrl-C can leave a lock held."""

    def __init__(self, floats: int) -> None:
        self._floats = floats
        self._ready: deque[NDArray[np.float32]] = deque()
        self._filling = _thread.allocate_lock()

    def refill(self) -> None:
        """In the background, between turns."""
        with suppress(RuntimeError):  # the interpreter is shutting down
            _thread.start_new_thread(self._fill, ())

    def take(self) -> Tensor:
        return torch.from_numpy(self._ready.pop() if self._ready else np.empty(self._floats, np.float32))

    def _fill(self) -> None:
        if self._filling.acquire(blocking=False):
            with suppress(MemoryError):  # then it is `take` that fails, where a caller hears of it
                for _ in range(_COUNT - len(self._ready)):
                    self._ready.append(np.full(self._floats, 0, np.float32))
            self._filling.release()
