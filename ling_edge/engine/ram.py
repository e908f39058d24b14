"""What a sequence costs in RAM on the CPU, where the caches grow with it, and whether that much is still free."""

from ling_edge import host_memory
from ling_edge.engine.prefill import MOST_MARKS
from ling_edge.engine.spares import SPARE_STATES
from ling_edge.format.architecture import ROPE, Architecture
from ling_edge.kernels.interface import CACHE_STEP, CACHE_WIDTH, DECODE_TOKENS
from ling_edge.model.state import State, recurrent_sizes
from ling_edge.offload import footprint

LEAST_TOKENS = 2048  # these are never refused: they take less RAM than the estimates can be wrong by
_FLOAT = 4  # bytes
_ENTRY_BYTES = CACHE_WIDTH * _FLOAT  # of one token in one latent cache
# While the caches grow, one of them exists twice, and the table of rotations takes up to six times its size to build.
_GROWTH_BYTES = _ENTRY_BYTES + 6 * ROPE * _FLOAT
_LOOKAHEAD = CACHE_STEP + DECODE_TOKENS  # a reply is looked at once in CACHE_STEP tokens, and a draft runs further


def token_bytes(architecture: Architecture, mtp: bool) -> int:
    """The RAM that each token keeps in the latent caches."""
    return (architecture.mla_layers + mtp) * _ENTRY_BYTES


def peak_token_bytes(architecture: Architecture, mtp: bool) -> int:
    """The RAM that each token takes at the moment when the caches grow."""
    return token_bytes(architecture, mtp) + _GROWTH_BYTES


def working_bytes(architecture: Architecture, chunk: int) -> int:
    """The buffers of a prefill chunk, and the recurrent states that the prefix cache's budget does not cover."""
    states = 1 + MOST_MARKS + SPARE_STATES
    state_bytes = _FLOAT * sum(recurrent_sizes(architecture, mtp=True).values())
    return footprint.working_bytes(architecture, chunk) + states * state_bytes


class RamGuard:
    """Tells whether the RAM that is free at this moment lets a state on the CPU reach some length.

    The mapped weights count as free, since the system can read them again. Any thread may ask.
    """

    def __init__(self, architecture: Architecture, state: State, chunk: int) -> None:
        self._state = state
        self._token_bytes = token_bytes(architecture, state.mtp)
        self._peak_token_bytes = peak_token_bytes(architecture, state.mtp)
        self._working_bytes = working_bytes(architecture, chunk)
        self._written = 0  # a row of a cache takes RAM from when it is first written

    def note_length(self, length: int) -> None:
        """Records that the state has reached that many tokens."""
        self._written = max(self._written, length)

    def allows(self, length: int, working: bool = False) -> bool:
        """`working` says that a pass has just run, so that its buffers have their RAM already."""
        return length <= max(self._written, LEAST_TOKENS) or length <= self.longest(working)

    def longest(self, working: bool = False) -> int:
        """The most tokens that the state could hold."""
        free = host_memory.available_ram() + self._written * self._token_bytes
        if not working:
            free -= self._working_bytes
        in_place = min(free // max(self._token_bytes, 1), self._state.capacity)
        grown = free // self._peak_token_bytes
        return max(in_place - _LOOKAHEAD, grown - _LOOKAHEAD, self._written, LEAST_TOKENS)

    def spare_bytes(self, length: int) -> int:
        """The RAM that would stay free with a sequence of that length."""
        needed = max(length - self._written, 0) * self._peak_token_bytes + self._working_bytes
        return max(host_memory.available_ram() - needed, 0)
