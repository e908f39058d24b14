"""Host memory for the next snapshots. Fresh pages can take longer to fault in than a short turn takes to read."""

from contextlib import suppress

from torch import Tensor

from ling_edge.model.pool import Pool, host_empty

SPARE_STATES = 2


class Spares:
    """A few buffers for recurrent states, whose pages were touched while the engine had nothing to do."""

    def __init__(self, pool: Pool) -> None:
        self._form = pool.states.shape[1:], pool.states.dtype
        self._ready: list[Tensor] = []

    def refill(self) -> None:
        with suppress(MemoryError):  # then it is `take` that fails, where a caller hears of it
            while len(self._ready) < SPARE_STATES:
                self._ready.append(host_empty(*self._form).zero_())

    def take(self) -> Tensor:
        return self._ready.pop() if self._ready else host_empty(*self._form)
