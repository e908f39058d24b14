"""Reads the chunks of prompts, and copies the recurrent state at their marks on the way."""

from collections.abc import Iterator

from torch import Tensor

from ling_edge.engine.cache.memory import Memory
from ling_edge.engine.scheduler import Chunk
from ling_edge.kernels.interface import LOGIT_ROWS, streams
from ling_edge.model.ling import DEFERRED_TOKENS, Ling
from ling_edge.model.state import State

# A block's attention takes time by its tokens times their position. These products keep it under a second on two cores.
_BLOCK_WORK = 1 << 22
_WHOLE_PASS_WORK = 1 << 18


class Prefiller:
    """The part of the engine that reads prompts.

    A CPU gives way after each block of a chunk, which costs nothing. A GPU's chunks are quick, or else they have
    borrowed the expert cache's memory, so each runs whole.
    """

    def __init__(self, model: Ling, chunk: int) -> None:
        self._model = model
        self.chunk = chunk
        self._gives_way = model.backend.device.type == "cpu" and model.offload is None

    def chunk_at(self, position: int) -> int:
        """Returns the tokens of a chunk. Far into a prompt attention takes most of the time, so fewer lose nothing."""
        tokens = self.chunk
        while self._gives_way and tokens > DEFERRED_TOKENS and tokens * position > _BLOCK_WORK:
            tokens //= 2
        return tokens

    def run(self, chunk: Chunk, memory: Memory) -> None:
        """Does the next part of a chunk's pass."""
        if chunk.start == chunk.end:
            chunk.done = True
            return
        chunk.blocks = chunk.blocks or self._pass(chunk, memory)
        hidden_states = next(chunk.blocks)
        if hidden_states is None:
            return
        chunk.blocks = None
        sequence = chunk.sequence
        sequence.length = chunk.end
        if chunk.end == len(sequence.prompt):
            sequence.hidden_states = hidden_states[-1:].to("cpu", copy=True)
        if sequence.extras.prompt_logits and sequence.extras.on_logits:
            self._show_logits(chunk, hidden_states)
        chunk.done = True

    def _pass(self, chunk: Chunk, memory: Memory) -> Iterator[Tensor | None]:
        """Yields None wherever it gives way, and then the hidden states."""
        model = self._model
        pool = memory.pool
        sequence = chunk.sequence
        embedded = model.embed(sequence.tokens[chunk.start : chunk.end]).to(model.backend.device)
        state = State(pool, model.backend, sequence.slot, chunk.start)
        # A pass for each piece between two marks would read the experts again. A GPU that copied straight to the host
        # would wait in every layer, so it borrows free slots for as long as there are any.
        lent = [] if pool.on_host else [pool.states[slot] for slot in memory.free_slots]
        for mark in chunk.marks:
            if mark < chunk.end:
                state.marks[mark - chunk.start] = lent.pop() if lent else memory.spares.take()
        is_quick = len(embedded) <= DEFERRED_TOKENS and len(embedded) * chunk.start <= _WHOLE_PASS_WORK
        if self._gives_way and not is_quick:
            for hidden_states in model.forward_by_blocks(embedded, state):
                if hidden_states is None:
                    yield None
        else:
            hidden_states = self._whole_pass(chunk, embedded, state)
        for offset, copy in state.marks.items():
            chunk.states[chunk.start + offset] = copy if copy.is_cpu else memory.spares.take().copy_(copy)
        yield hidden_states

    def _whole_pass(self, chunk: Chunk, embedded: Tensor, state: State) -> Tensor:
        model = self._model
        offload = model.offload
        if offload:
            offload.allow_sharing(not chunk.sequence.exact)
            offload.cpu_share.used = False
        hidden_states = model.forward(embedded, state)
        streams(embedded.device).synchronize()  # so that the scheduler learns how long it took
        model.check_worker()
        if offload:
            chunk.sequence.had_cpu_share |= offload.cpu_share.used
        return hidden_states

    def _show_logits(self, chunk: Chunk, hidden_states: Tensor) -> None:
        """Shows the rows that were not shown before. The prompt's last row has no token after it, and is left out."""
        sequence = chunk.sequence
        end = min(chunk.end, len(sequence.prompt) - 1)
        for first in range(max(chunk.start, sequence.scored_length), end, LOGIT_ROWS):
            last = min(first + LOGIT_ROWS, end)
            logits = self._model.logits(hidden_states[first - chunk.start : last - chunk.start])
            sequence.show(logits, sequence.prompt[first + 1 : last + 1].tolist())
        sequence.scored_length = max(chunk.end, sequence.scored_length)
