"""Host memory for the next snapshots. Fresh pages can take longer to fault in than a short turn takes to read."""

import _thread
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SPARE_STATES = 2


class Spares:
    """A small pool of buffers for recurrent states, whose pages a background thread has touched already.

    The caller never locks or waits, as it would with futures or `threading.Thread`: Ctrl-C can leave a lock held.
    """

    def __init__(self, floats: int) -> None:
        self._floats = floats
        self._ready: deque[NDArray[np.float32]] = deque()
        self._filling = _thread.allocate_lock()

    def refill(self) -> None:
        """Fills the pool in the background. It is meant for the pause between turns."""
        with suppress(RuntimeError):  # the interpreter is shutting down
            _thread.start_new_thread(self._fill, ())

    def take(self) -> Tensor:
        buffer = self._ready.pop() if self._ready else np.empty(self._floats, np.float32)
        return torch.from_numpy(buffer)

    def _fill(self) -> None:
        if self._filling.acquire(blocking=False):
            with suppress(MemoryError):  # then it is `take` that fails, where a caller hears of it
                for _ in range(SPARE_STATES - len(self._ready)):
                    self._ready.append(np.full(self._floats, 0, np.float32))
            self._filling.release()
