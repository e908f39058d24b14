"""Brings the state to a prompt, reading only what the live sequence and the snapshots do not already cover."""

from array import array
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from ling_edge.engine.decoder import Decoder, Watch
from ling_edge.engine.snapshots import Snapshots, Tokens, begins_with
from ling_edge.engine.spares import Spares
from ling_edge.kernels.interface import LOGIT_ROWS
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.progress import Progress

MOST_MARKS = 3  # in a prompt; a GPU's plan has room for that many copies of the state
_LEAST_GAP = 16  # tokens between two snapshots: fewer are quicker to read again
_INTERVAL = 1024


class Prefiller:
    def __init__(self, model: Ling, state: State, decoder: Decoder, chunk: int, budget: int) -> None:
        self._model, self._state, self._decoder, self.chunk = model, state, decoder, chunk
        self.snapshots = Snapshots(state, budget)
        self.spares = Spares(len(state.carried))

    def forget(self) -> None:
        self.snapshots.clear()
        self._decoder.held = None

    def resume(self, tokens: Tokens) -> int:
        """Makes the state hold as long a start of `tokens` as it can without a pass, and returns that length."""
        decoder, snapshots = self._decoder, self.snapshots
        live, found = np.array(decoder.text[: decoder.held or 0], np.int32), snapshots.longest(tokens)
        goes_on = decoder.held is not None and len(found.tokens if found else ()) <= len(live) < len(tokens)
        if goes_on and begins_with(tokens, live):
            return len(live)
        # Where only the last reply differs, it was replaced. Otherwise this is another conversation, which may return.
        if found is not snapshots.tip and len(live) >= snapshots.tip_length + _LEAST_GAP:
            snapshots.add(live, self._copy(self._state.carried))
        decoder.held = None
        snapshots.restore(found)
        return snapshots.tip_length

    def read(
        self, prompt: Tokens, start: int, boundaries: Collection[int], progress: Progress, watch: Watch | None
    ) -> Tensor:
        """From `start` on, and returns the last token's stream. `boundaries` are where messages begin."""
        decoder, end, marks = self._decoder, len(prompt), self._marks(boundaries, start, len(prompt))
        decoder.text, decoder.held = array("i", prompt.tobytes()), start
        self._state.reserve(len(prompt))
        self._keep(prompt[:start], start in marks)
        for first in range(start, end, self.chunk):
            progress("Reading the prompt", first - start, end - start)
            last, decoder.held = min(first + self.chunk, end), None
            stream = self._pass(prompt, first, last, [mark for mark in marks if first < mark < last])
            decoder.held, due = last, self.snapshots.tip_length + max(_INTERVAL, last // 8)
            if last < end:
                self._keep(prompt[:last], last in marks or due <= last < end - _INTERVAL // 2)
            else:  # the template may render the coming reply in other tokens, or it may be asked for again
                self.snapshots.add(prompt, self._copy(self._state.carried), stream[-1:].to("cpu", copy=True))
            for row in range(first, min(last, end - 1), LOGIT_ROWS) if watch else ():
                assert watch
                following = prompt[row + 1 : min(row + LOGIT_ROWS, last) + 1].tolist()
                watch(self._model.logits(stream[row - first :][: len(following)]), following)
        progress("Reading the prompt", end - start, end - start)
        self.snapshots.trim()
        assert self.snapshots.tip and self.snapshots.tip.stream is not None
        return self.snapshots.tip.stream.to(self._model.backend.device)

    def _marks(self, boundaries: Collection[int], start: int, end: int) -> list[int]:
        """The end of the first message, which other conversations share, and the starts of the last two."""
        inside, marks = sorted(place for place in boundaries if 0 < place < end), [self.snapshots.tip_length]
        for place in inside[:1] + inside[1:][1 - MOST_MARKS :]:
            if max(start, marks[-1] + _LEAST_GAP) <= place:
                marks.append(place)
        return marks[1:]

    def _pass(self, prompt: Tokens, first: int, last: int, marks: Sequence[int]) -> Tensor:
        """States are copied as the layers pass the marks: a pass for each piece would read the experts again."""
        state, model = self._state, self._model
        copies = state.marks = {
            mark - first: self.spares.take() if state.carried.is_cpu else torch.empty_like(state.carried)
            for mark in marks
        }
        try:
            stream = model.forward(model.embed(prompt[first:last].tolist()).to(model.backend.device), state)
        finally:
            state.marks = {}
        for offset, copy in copies.items():
            self.snapshots.add(prompt[: first + offset], copy if copy.is_cpu else self._copy(copy))
        return stream

    def _keep(self, tokens: Tokens, wanted: bool) -> None:
        if wanted and len(tokens) > self.snapshots.tip_length:
            self.snapshots.add(tokens, self._copy(self._state.carried))
        self.snapshots.trim()

    def _copy(self, carried: Tensor) -> Tensor:
        return self.spares.take().copy_(carried)
