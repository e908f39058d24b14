"""What sequences cost in RAM on the CPU, where a page takes RAM once it is written, and whether that much is free."""

from ling_edge import host_memory
from ling_edge.engine.cache.pages import SPARE_PAGES
from ling_edge.engine.cache.spares import SPARE_STATES
from ling_edge.format.architecture import ROPE, Architecture
from ling_edge.kernels.interface import CACHE_WIDTH, PAGE
from ling_edge.model.pool import recurrent_sizes
from ling_edge.offload import footprint

LEAST_TOKENS = 2048  # these are never refused: they take less RAM than the estimates can be wrong by
_FLOAT = 4  # bytes


def token_bytes(architecture: Architecture, mtp: bool) -> int:
    """The RAM that each token takes in the latent caches and in the table of rotations."""
    return _FLOAT * ((architecture.mla_layers + mtp) * CACHE_WIDTH + ROPE)


def working_bytes(architecture: Architecture, chunk: int) -> int:
    """The buffers of a prefill chunk, and the recurrent states that the prefix cache's budget does not cover."""
    states = footprint.LEAST_SLOTS + SPARE_STATES
    state_bytes = _FLOAT * sum(recurrent_sizes(architecture, mtp=True).values())
    return footprint.working_bytes(architecture, chunk) + states * state_bytes


class RamGuard:
    """Tells how many pages the RAM that is free at this moment can hold.

    The mapped weights count as free, since the system can read them again. Any thread may ask.
    """

    def __init__(self, architecture: Architecture, mtp: bool, chunk: int) -> None:
        self._page_bytes = PAGE * token_bytes(architecture, mtp)
        self._working_bytes = working_bytes(architecture, chunk)
        self._written = 0  # pages

    def note_written(self, pages: int) -> None:
        self._written = max(self._written, pages)

    def allows(self, pages: int) -> bool:
        """Says whether that many can be in the pool, beside a pass that has its buffers already."""
        return pages <= self._surely_held() or pages <= self._written + host_memory.available_ram() // self._page_bytes

    def longest(self) -> int:
        """Returns the most tokens of one sequence, beside the buffers of a pass."""
        free = host_memory.available_ram() - self._working_bytes
        return PAGE * (max(self._written + free // self._page_bytes, self._surely_held()) - SPARE_PAGES)

    def spare_bytes(self, pages: int) -> int:
        """Returns the RAM that would stay free with that many pages."""
        needed = max(pages - self._written, 0) * self._page_bytes + self._working_bytes
        return max(host_memory.available_ram() - needed, 0)

    def _surely_held(self) -> int:
        return max(self._written, LEAST_TOKENS // PAGE + SPARE_PAGES)
