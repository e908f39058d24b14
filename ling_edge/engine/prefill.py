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


class Prefiller:
    """The part of the engine that reads prompts in chunks, and leaves snapshots in the prefix cache as it goes."""

    def __init__(self, model: Ling, state: State, decoder: Decoder, chunk: int, prefix_cache: PrefixCache) -> None:
        self._model = model
        self._state = state
        self._decoder = decoder
        self.chunk = chunk
        self.prefix_cache = prefix_cache
        self.spares = Spares(len(state.recurrent_state))

    def forget(self) -> None:
        """Makes the next prompt start from nothing."""
        self.prefix_cache.clear()
        self._decoder.cached_length = None

    def resume(self, tokens: Tokens, salt: str) -> int:
        """Makes the state hold as long a start of `tokens` as it can without a pass, and returns that length."""
        decoder = self._decoder
        prefix_cache = self.prefix_cache
        live = np.array(decoder.text[: decoder.cached_length or 0], np.int32)
        found = prefix_cache.longest(tokens, salt)
        found_length = len(found.tokens) if found else 0
        goes_on = decoder.cached_length is not None and found_length <= len(live) < len(tokens)
        if goes_on and salt == prefix_cache.salt and begins_with(tokens, live):
            return len(live)
        # Where only the last reply differs, it was replaced. Otherwise this is another conversation, which may return.
        is_another = found is not prefix_cache.tip or salt != prefix_cache.salt
        if is_another and len(live) >= prefix_cache.tip_length + prefix_cache.spacing.least_gap:
            prefix_cache.add(live, self._copy(self._state.recurrent_state))
        decoder.cached_length = None
        prefix_cache.restore(found)
        prefix_cache.salt = salt
        return prefix_cache.tip_length

    def read(
        self,
        prompt: Tokens,
        start: int,
        boundaries: Collection[int],
        progress: Progress,
        on_logits: LogitsCallback | None,
    ) -> Tensor:
        """Reads from `start` on, and returns the last token's hidden states. Messages begin at the `boundaries`."""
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
            decoder.cached_length = last
            if last < end:
                self._keep(prompt[:last], last in marks or self._is_due(last, end))
            else:  # the template may render the coming reply in other tokens, or it may be asked for again
                last_row = hidden_states[-1:].to("cpu", copy=True)
                self.prefix_cache.add(prompt, self._copy(self._state.recurrent_state), last_row)
            if on_logits:
                self._show_logits(hidden_states, prompt[first + 1 : last + 1], on_logits)
        progress("Reading the prompt", end - start, end - start)
        self.prefix_cache.trim()
        assert self.prefix_cache.tip and self.prefix_cache.tip.hidden_states is not None
        return self.prefix_cache.tip.hidden_states.to(self._model.backend.device)

    def _marks(self, boundaries: Collection[int], start: int, end: int) -> list[int]:
        """Places snapshots after the first message, which other conversations share, and before the last two."""
        inside = sorted(place for place in boundaries if 0 < place < end)
        marks = [self.prefix_cache.tip_length]
        for place in inside[:1] + inside[1:][1 - MOST_MARKS :]:
            if max(start, marks[-1] + self.prefix_cache.spacing.least_gap) <= place:
                marks.append(place)
        return marks[1:]

    def _pass(self, prompt: Tokens, first: int, last: int, marks: Sequence[int]) -> Tensor:
        """Reads one chunk, and copies the state at each mark. A pass for each piece would read the experts again."""
        state = self._state
        model = self._model
        embedded = model.embed(prompt[first:last].tolist()).to(model.backend.device)
        copies = {mark - first: self._state_buffer() for mark in marks}
        try:
            state.marks = copies
            hidden_states = model.forward(embedded, state)
        finally:
            state.marks = {}
        for offset, copy in copies.items():
            on_host = copy if copy.is_cpu else self._copy(copy)
            self.prefix_cache.add(prompt[: first + offset], on_host)
        return hidden_states

    def _state_buffer(self) -> Tensor:
        """Room for a recurrent state, on the model's device."""
        live = self._state.recurrent_state
        return self.spares.take() if live.is_cpu else torch.empty_like(live)

    def _is_due(self, length: int, end: int) -> bool:
        """Whether a long prompt has gone far enough for another snapshot, and is not about to get its last."""
        interval = self.prefix_cache.spacing.interval
        due = self.prefix_cache.tip_length + max(interval, length // 8)
        return due <= length < end - interval // 2

    def _show_logits(self, hidden_states: Tensor, following: Tokens, on_logits: LogitsCallback) -> None:
        """`following` holds the token after each row. The prompt's last row has none, and is left out."""
        for row in range(0, len(following), LOGIT_ROWS):
            tokens = following[row : row + LOGIT_ROWS].tolist()
            on_logits(self._model.logits(hidden_states[row : row + len(tokens)]), tokens)

    def _keep(self, tokens: Tokens, wanted: bool) -> None:
        if wanted and len(tokens) > self.prefix_cache.tip_length:
            self.prefix_cache.add(tokens, self._copy(self._state.recurrent_state))
        self.prefix_cache.trim()

    def _copy(self, recurrent_state: Tensor) -> Tensor:
        return self.spares.take().copy_(recurrent_state)
