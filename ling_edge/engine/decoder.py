"""The decode loop: single steps, which on a GPU are queued ahead, or drafts that are checked in one pass."""

import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from ling_edge import host_memory
from ling_edge.engine.passes import Passes, Scored
from ling_edge.engine.sampling import Sampler
from ling_edge.engine.speculation import Draft, Drafter
from ling_edge.errors import LingEdgeError
from ling_edge.kernels.interface import streams
from ling_edge.model.ling import Ling
from ling_edge.model.state import State

LogitsCallback = Callable[[Tensor, Sequence[int]], None]
"""Is called with logits [T, vocabulary], valid only during the call, and the token that followed each row."""


class NotFinite(LingEdgeError):
    """The model gave scores from which no token can be drawn."""

    def __init__(self) -> None:
        super().__init__("The model's scores are NaN or infinite, so its files are damaged. Quantize again.")


class _QueuedStep(NamedTuple):
    outbox: Tensor  # where its token will arrive
    arrival: "torch.cuda.Event"
    share: float  # the CPU's


class Decoder:
    """The part of the engine that extends the live sequence, one token or one accepted draft at a time."""

    def __init__(self, model: Ling, state: State, sampler: Sampler, runs_ahead: bool | None = None) -> None:
        """`runs_ahead` says whether to queue a step before the last one's token is read. By default a GPU does."""
        self._runs_ahead = runs_ahead
        self._model = model
        self._state = state
        self._sampler = sampler
        self.passes = Passes(model, state, sampler)
        self.drafter: Drafter | None = Drafter(mtp=model.mtp is not None)
        self.text = array("i")  # the live sequence
        # How much of the text the state has taken in. It is None during a pass, and after a broken one.
        self.cached_length: int | None = 0
        self.drafted = 0
        self.accepted = 0
        self._pending_commit: tuple[Scored, int] | None = None
        # Two steps are in flight at most. These last, since freeing pinned memory after a GPU's fault would abort.
        outboxes = host_memory.pinned((2, 1), torch.int64, model.backend.device)
        self._outboxes = cycle(torch.empty(2, 1, dtype=torch.int64) if outboxes is None else outboxes)

    @property
    def runs_ahead(self) -> bool:
        if self._runs_ahead is not None:
            return self._runs_ahead
        return self.passes.tokens.is_cuda and not self._model.needs_host

    def tokens(self, hidden_states: Tensor, count: int, on_logits: LogitsCallback | None = None) -> Iterator[int]:
        """Adds up to `count` tokens to the text, which the state holds. The hidden states are its last token's."""
        end = len(self.text) + count
        self.drafted = 0
        self.accepted = 0
        scores = self.passes.scores(hidden_states, exact=bool(on_logits) or self._sampler.reshapes)
        if self.drafter:
            self.drafter.start(self.text)
        self._append(self.passes.draw(scores, len(self.text)))
        if on_logits:
            on_logits(self._model.output.logits(scores), self.text[-1:])
        yield self.text[-1]
        while len(self.text) < end:
            self.settle()
            draft = self._propose(end)
            if self.runs_ahead and not (draft.size or on_logits or self._sampler.steered or self._sampler.guided):
                yield from self._ahead(end)
            else:
                yield from self._verify(draft, on_logits)

    def settle(self) -> None:
        """Commits as much of the last draft as was used."""
        pending = self._pending_commit
        self._pending_commit = None
        if pending:
            cached_length = self.cached_length
            self.cached_length = None
            self.passes.commit(*pending)
            self.cached_length = cached_length

    def _propose(self, end: int) -> Draft:
        return self.drafter.propose(end - len(self.text) - 1) if self.drafter else Draft()

    def _choose_share(self, draft: Draft) -> float:
        """Sets the share of the next pass's missing experts that the CPU computes."""
        offload = self._model.offload
        return offload.choose_share(draft.kind) if offload else 0.0

    def _time(self, draft: Draft, share: float, seconds: float) -> None:
        if self.drafter:
            self.drafter.time(draft, seconds)
        if self._model.offload:
            self._model.offload.cpu_share.time(draft.kind, share, seconds)

    def _append(self, token: int) -> None:
        self._model.check_worker()
        if token < 0:
            raise NotFinite
        self.text.append(token)
        self._sampler.accept(token)
        if self.drafter:
            self.drafter.observe(self.text)

    def _verify(self, draft: Draft, on_logits: LogitsCallback | None) -> Iterator[int]:
        """Scores the last token and the draft in one pass, and yields tokens up to the first wrong guess."""
        passes = self.passes
        start = len(self.text) - 1
        self.cached_length = None
        self._state.reserve(len(self.text) + draft.size)
        started = time.perf_counter()
        recordings = passes.recordings
        share = self._choose_share(draft)
        guesses: Sequence[int] = draft.tokens
        if draft.size and not guesses:
            guesses = passes.guess(self.text[-1], draft.size)
        exact = bool(on_logits or self._sampler.reshapes or (guesses and self._sampler.steered))
        scored = passes.score([self.text[-1], *guesses], exact)
        self.drafted += draft.size
        for row in range(1 + draft.size):
            token = int(scored.drawn[row]) if scored.drawn else passes.draw(scored.scores[row, None], start + row + 1)
            self._append(token)
            if row == 0 and recordings == passes.recordings:
                self._time(draft, share, time.perf_counter() - started)
            if on_logits:
                on_logits(self._model.output.logits(scored.scores[row, None]), [token])
            self._pending_commit = (scored, row + 1) if guesses else None
            self.cached_length = start + row + 1
            yield token
            if row == draft.size or token != guesses[row]:
                break
            if scored.drawn and self._sampler.steered:  # a grammar has begun, and the other rows were drawn without it
                break
            self.accepted += 1
        if self.drafter:
            self.drafter.judge(draft, row)

    def _ahead(self, end: int) -> Iterator[int]:
        """Each step is queued before the last one's token is read, so the GPU never waits. A good draft ends that."""
        token = self.passes.tokens[:1]
        arrived = 0.0
        token.fill_(self.text[-1])
        queued = self._queue_step(token)
        while True:
            is_last = len(self.text) + 1 == end or self._propose(end).size > 0
            following = None if is_last else self._queue_step(token)
            queued.arrival.synchronize()
            self._append(int(queued.outbox))
            if arrived:
                self._time(Draft(), queued.share, time.perf_counter() - arrived)
            # A step that is queued takes in the token that has just arrived.
            self.cached_length = len(self.text) - 1 if is_last else len(self.text)
            arrived = time.perf_counter()
            yield self.text[-1]
            if following is None:
                return
            queued = following

    def _queue_step(self, token: Tensor) -> _QueuedStep:
        self.cached_length = None
        self._state.reserve(len(self.text) + 1)
        share = self._choose_share(Draft())
        self.passes.replay_step()
        outbox = next(self._outboxes)
        event = streams(token.device).Event()
        outbox.copy_(token, non_blocking=True)
        event.record()
        return _QueuedStep(outbox, event, share)
