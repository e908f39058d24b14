"""The decode step: a token's embedding, the layers, the head and the draw of the next, with all of it on the device."""

from collections.abc import Callable, Iterator

import torch

from ling_edge.engine.sampling import Sampler
from ling_edge.errors import LingEdgeError
from ling_edge.kernels.interface import streams
from ling_edge.model.ling import Ling
from ling_edge.model.state import State


class Decoder:
    def __init__(self, model: Ling, state: State, sampler: Sampler) -> None:
        """Where steps are recorded as graphs, the state must never grow."""
        self._model, self._state, self._sampler = model, state, sampler
        self.token = torch.zeros(1, dtype=torch.int64, device=model.backend.device)  # a step's input, then its output
        self._graphs: dict[object, Callable[[], object]] = {}  # by the number of candidates that the sampler sorts

    @property
    def replays(self) -> bool:
        return self.token.is_cuda and not self._model.needs_host

    def step(self, advance: bool = True) -> None:
        model, state = self._model, self._state
        logits = model.logits(model.forward(model.embed_on_device(self.token), state, advance))
        drawn = model.backend.draw(logits[0], self._sampler.how, state.position)
        if advance:
            model.backend.enqueue(lambda: self.token.copy_(drawn))

    def graph(self) -> Callable[[], object]:
        key = self._sampler.how.width, self._state.capacity
        if key not in self._graphs:
            if self.token.is_cuda:
                self.step(advance=False)  # compiles, which a capture cannot
            self._graphs[key] = self._model.backend.record(self.step)
        return self._graphs[key]

    def tokens(self, last: int, position: int, count: int) -> Iterator[tuple[int, bool]]:
        """Up to `count` tokens that follow `last`, each with whether the state has taken it in already."""
        self.token.fill_(last)
        for token, taken in self._replayed(count) if self.replays else self._stepped(position, count):
            if token < 0:
                raise LingEdgeError("The model's scores are NaN or infinite, so its files are damaged. Quantize again.")
            yield token, taken

    def _stepped(self, position: int, count: int) -> Iterator[tuple[int, bool]]:
        for length in range(position + 1, position + count + 1):
            self._state.reserve(length)
            (self.step if self._model.needs_host else self.graph())()
            yield int(self.token), False

    def _replayed(self, count: int) -> Iterator[tuple[int, bool]]:
        """Each step is queued before the last one's token is read, so the GPU never waits for the host."""
        replay = self.graph()
        outboxes = [
            (torch.empty(1, dtype=torch.int64, pin_memory=self.token.is_cuda), streams(self.token.device).Event())
            for _ in range(2)
        ]
        for step in range(count + 1):
            if step < count:
                self._model.settle()
                replay()
                outbox, arrived = outboxes[step % 2]
                outbox.copy_(self.token, non_blocking=True)
                arrived.record()
            if step:
                outbox, arrived = outboxes[(step - 1) % 2]
                arrived.synchronize()
                yield int(outbox), step < count
