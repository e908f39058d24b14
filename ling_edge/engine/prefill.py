"""Brings the state to a prompt, reading only what the live sequence and the snapshots do not already cover."""

from array import array
from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from ling_edge.engine.decoder import Decoder, LogitsCallback
from ling_edge.engine.prefix_cache import PrefixCache, Tokens, begins_with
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
        self._model = model
        self._state = state
        self._decoder = decoder
        self.chunk = chunk
        self.prefix_cache = PrefixCache(state, budget)
        self.spares = Spares(len(state.recurrent_state))

    def forget(self) -> None:
        self.prefix_cache.clear()
        self._decoder.cached_length = None

    def resume(self, tokens: Tokens) -> int:
        """Makes the state hold as long a start of `tokens` as it can without a pass, and returns that length."""
        decoder = self._decoder
        prefix_cache = self.prefix_cache
        live = np.array(decoder.text[: decoder.cached_length or 0], np.int32)
        found = prefix_cache.longest(tokens)
        goes_on = decoder.cached_length is not None and len(found.tokens if found else ()) <= len(live) < len(tokens)
        if goes_on and begins_with(tokens, live):
            return len(live)
        # Where only the last reply differs, it was replaced. Otherwise this is another conversation, which may return.
        if found is not prefix_cache.tip and len(live) >= prefix_cache.tip_length + _LEAST_GAP:
            prefix_cache.add(live, self._copy(self._state.recurrent_state))
        decoder.cached_length = None
        prefix_cache.restore(found)
        return prefix_cache.tip_length

    def read(
        self,
        prompt: Tokens,
        start: int,
        boundaries: Collection[int],
        progress: Progress,
        on_logits: LogitsCallback | None,
    ) -> Tensor:
        """From `start` on, and returns the last token's stream. `boundaries` are where messages begin."""
        decoder = self._decoder
        end = len(prompt)
        marks = self._marks(boundaries, start, len(prompt))
        decoder.text = array("i", prompt.tobytes())
        decoder.cached_length = start
        self._state.reserve(len(prompt))
        self._keep(prompt[:start], start in marks)
        for first in range(start, end, self.chunk):
            progress("Reading the prompt", first - start, end - start)
            last = min(first + self.chunk, end)
            decoder.cached_length = None
            hidden_states = self._pass(prompt, first, last, [mark for mark in marks if first < mark < last])
            decoder.cached_length, due = last, self.prefix_cache.tip_length + max(_INTERVAL, last // 8)
            if last < end:
                self._keep(prompt[:last], last in marks or due <= last < end - _INTERVAL // 2)
            else:  # the template may render the coming reply in other tokens, or it may be asked for again
                self.prefix_cache.add(
                    prompt, self._copy(self._state.recurrent_state), hidden_states[-1:].to("cpu", copy=True)
                )
            for row in range(first, min(last, end - 1), LOGIT_ROWS) if on_logits else ():
                assert on_logits
                following = prompt[row + 1 : min(row + LOGIT_ROWS, last) + 1].tolist()
                on_logits(self._model.logits(hidden_states[row - first :][: len(following)]), following)
        progress("Reading the prompt", end - start, end - start)
        self.prefix_cache.trim()
        assert self.prefix_cache.tip and self.prefix_cache.tip.hidden_states is not None
        return self.prefix_cache.tip.hidden_states.to(self._model.backend.device)

    def _marks(self, boundaries: Collection[int], start: int, end: int) -> list[int]:
        """The end of the first message, which other conversations share, and the starts of the last two."""
        inside = sorted(place for place in boundaries if 0 < place < end)
        marks = [self.prefix_cache.tip_length]
        for place in inside[:1] + inside[1:][1 - MOST_MARKS :]:
            if max(start, marks[-1] + _LEAST_GAP) <= place:
                marks.append(place)
        return marks[1:]

    def _pass(self, prompt: Tokens, first: int, last: int, marks: Sequence[int]) -> Tensor:
        """States are copied as the layers pass the marks: a pass for each piece would read the experts again."""
        state = self._state
        model = self._model
        copies = state.marks = {
            mark - first: self.spares.take()
            if state.recurrent_state.is_cpu
            else torch.empty_like(state.recurrent_state)
            for mark in marks
        }
        try:
            hidden_states = model.forward(model.embed(prompt[first:last].tolist()).to(model.backend.device), state)
        finally:
            state.marks = {}
        for offset, copy in copies.items():
            self.prefix_cache.add(prompt[: first + offset], copy if copy.is_cpu else self._copy(copy))
        return hidden_states

    def _keep(self, tokens: Tokens, wanted: bool) -> None:
        if wanted and len(tokens) > self.prefix_cache.tip_length:
            self.prefix_cache.add(tokens, self._copy(self._state.recurrent_state))
        self.prefix_cache.trim()

    def _copy(self, recurrent_state: Tensor) -> Tensor:
        return self.spares.take().copy_(recurrent_state)
