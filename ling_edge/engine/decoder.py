"""Runs decode passes: a token for each sequence of a batch, and a draft for one of them where that pays."""

import time
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ling_edge import host_memory
from ling_edge.engine.passes import Draw, Passes, Scored
from ling_edge.engine.sampling import Sampler
from ling_edge.engine.sequence import NotFinite, Sequence
from ling_edge.engine.speculation import Draft, Drafter
from ling_edge.kernels.interface import DECODE_TOKENS, LEAST_DRAW_WIDTH, streams
from ling_edge.model.batch import Rows
from ling_edge.model.ling import Ling
from ling_edge.model.pool import Pool, upload


class _Step(NamedTuple):
    """A step is a pass that has been given to the device."""

    batch: list[Sequence]
    rows: list[Rows]
    scored: Scored
    drafting: Sequence | None
    draft: Draft
    guesses: list[int]
    share: float  # the CPU's

    def scores_of(self, number: int, offset: int = 0) -> Tensor:
        """Returns one row of the scores of the batch's sequence with that number."""
        firsts = [0, *accumulate(each.length for each in self.rows)]
        return self.scored.scores[firsts[number] + offset, None]


class Decoder:
    """The part of the engine that draws tokens and extends sequences with them."""

    def __init__(self, model: Ling, pool: Pool, bias: Tensor, runs_ahead: bool | None = None) -> None:
        """`runs_ahead` says whether to queue a step before the last one's tokens are read. By default a GPU does."""
        self._runs_ahead = runs_ahead
        self._model = model
        self._pool = pool
        self._bias = bias
        self.passes = Passes(model, pool)
        self.drafter: Drafter | None = Drafter(mtp=model.mtp is not None)
        self._queued: _Step | None = None
        self._last_arrival = 0.0
        # This lasts, since freeing pinned memory after a GPU's fault would abort.
        outbox = host_memory.pinned((DECODE_TOKENS,), torch.int64, model.backend.device)
        self._outbox = torch.empty(DECODE_TOKENS, dtype=torch.int64) if outbox is None else outbox

    @property
    def runs_ahead(self) -> bool:
        if self._runs_ahead is not None:
            return self._runs_ahead
        return self.passes.tokens.is_cuda and not self._model.needs_host

    def queued_batch(self) -> list[Sequence] | None:
        """Returns the sequences of the pass that is queued, which has to be the next step, if any still runs."""
        if self._queued and all(each.slot < 0 for each in self._queued.batch):
            self._queued = None
        return self._queued.batch if self._queued else None

    def draw_first(self, sequence: Sequence) -> None:
        """Draws a reply's first token, from the hidden states of its prompt's last."""
        model = self._model
        assert sequence.hidden_states is not None
        hidden_states = sequence.hidden_states.to(model.backend.device)
        sampler = Sampler(sequence.sampling, self._bias, sequence.prompt, sequence.limit, sequence.extras.guide)
        sequence.sampler = sampler
        if self._shortlist([sequence], None):
            scores = model.backend.score(hidden_states, model.head, model.norm, sampler.buffers)
        else:
            scores = model.output.products(hidden_states)
        self._draw_one(sequence, scores)

    def run(self, batch: list[Sequence], may_repeat: bool) -> None:
        """Extends each sequence. With `may_repeat` it can queue the next step, so that a GPU never waits.

        Draws are not part of a recording, so a grammar or a penalty can change them after their pass was queued.
        """
        recordings = self.passes.recordings
        step = self._queued
        self._queued = None
        started = self._last_arrival if step else time.perf_counter()
        step = step or self._launch(batch, *self._propose(batch))
        live = {sequence: step.scores_of(number) for number, sequence in enumerate(batch) if sequence.slot >= 0}
        drawn = self.passes.draw([Draw(scores, each.sampler, each.generated) for each, scores in live.items()])
        outbox = self._outbox[: len(live)].copy_(drawn, non_blocking=True)
        arrival = streams(drawn.device).Event()
        arrival.record()
        if may_repeat and self._can_queue_after(step):
            self._queued = self._launch(batch, None, Draft(), tokens_are_set=True)
        arrival.synchronize()
        self._model.check_worker()
        for (sequence, scores), token in zip(live.items(), outbox.tolist(), strict=True):
            self._accept(sequence, token, scores)
        if step.drafting:
            self._verify(step, step.drafting)
        self._last_arrival = time.perf_counter()
        if recordings == self.passes.recordings:
            self._time(step, self._last_arrival - started)

    def _propose(self, batch: list[Sequence]) -> tuple[Sequence | None, Draft]:
        """Returns the most promising draft. With only one in a pass, its cost can be told from the pass's time."""
        best: tuple[Sequence | None, Draft] = None, Draft()
        spare_rows = DECODE_TOKENS - len(batch)
        if self.drafter and spare_rows:
            for sequence in (each for each in batch if not each.extras.stepped):
                most = min(spare_rows, sequence.limit - sequence.generated - 1)
                draft = self.drafter.propose(sequence.match, most, len(batch))
                if draft.size and (best[0] is None or draft.gain > best[1].gain):
                    best = sequence, draft
        return best

    def _can_queue_after(self, step: _Step) -> bool:
        if not self.runs_ahead or step.drafting:
            return False
        # The next pass overwrites the scores, which a callback would still need.
        if any(each.extras.on_logits or each.generated + 1 == each.limit for each in step.batch):
            return False
        return self._propose(step.batch)[0] is None

    def _launch(
        self, batch: list[Sequence], drafting: Sequence | None, draft: Draft, tokens_are_set: bool = False
    ) -> _Step:
        share = self._choose_share(batch, draft)
        guesses = list(draft.tokens)
        if drafting and not guesses:
            start = Rows(drafting.slot, drafting.length)
            guesses = self.passes.guess(drafting.tokens[-1], start, drafting.sampler, drafting.generated, draft.size)
        rows = []
        tokens = []
        for sequence in batch:
            tokens.append(sequence.tokens[-1])
            sequence.had_cpu_share |= share > 0
            if sequence is drafting:
                tokens += guesses
                rows.append(Rows(sequence.slot, sequence.length, 1 + draft.size, kept=0))
                sequence.drafted += draft.size
            else:
                rows.append(Rows(sequence.slot, sequence.length))
                sequence.length += 1
        if not tokens_are_set:
            upload(self.passes.tokens[: len(tokens)], tokens)
        scored = self.passes.score(rows, self._shortlist(batch, drafting))
        return _Step(batch, rows, scored, drafting, draft, guesses, share)

    def _shortlist(self, batch: list[Sequence], drafting: Sequence | None) -> Sampler | None:
        """Returns a sampler whose best tokens include those of every draw, if the CPU may score only those exactly."""
        if not self._pool.on_host or self.runs_ahead or (drafting and drafting.sampler.steered):
            return None
        widest = max((each.sampler for each in batch), key=lambda sampler: sampler.top_k)
        for sequence in batch:
            sampler = sequence.sampler
            if sequence.extras.on_logits or sampler.reshapes or sampler.buffers.bias is not widest.buffers.bias:
                return None
        return widest if widest.buffers.width <= LEAST_DRAW_WIDTH else None

    def _verify(self, step: _Step, sequence: Sequence) -> None:
        """Draws from a draft's rows up to its first wrong guess, and commits the rows that were used."""
        number = step.batch.index(sequence)
        accepted = 0
        for guess in step.guesses:
            if sequence.ended or guess != sequence.tokens[-1]:
                break
            accepted += 1
            sequence.accepted += 1
            self._draw_one(sequence, step.scores_of(number, accepted))
        kept = [
            rows._replace(kept=1 + accepted if each is sequence else 0)
            for each, rows in zip(step.batch, step.rows, strict=True)
        ]
        self.passes.commit(step.scored, kept)
        sequence.length += 1 + accepted
        if self.drafter:
            self.drafter.judge(step.draft, accepted)

    def _draw_one(self, sequence: Sequence, scores: Tensor) -> None:
        token = int(self.passes.draw([Draw(scores, sequence.sampler, sequence.generated)]))
        self._model.check_worker()
        self._accept(sequence, token, scores)

    def _accept(self, sequence: Sequence, token: int, scores: Tensor) -> None:
        """Adds a token. Whatever goes wrong here, in a grammar or a callback too, ends only this sequence."""
        try:
            if token < 0:
                sequence.sampler.check_mask()
                raise NotFinite
            if sequence.extras.on_logits:
                sequence.show(self._model.output.logits(scores), [token])
            sequence.append(token)
            if not sequence.finish:
                sequence.sampler.accept(token)
                if self.drafter and not sequence.extras.stepped:
                    sequence.match = self.drafter.observe(sequence.match, sequence.tokens)
        except Exception as error:
            sequence.error = error

    def _choose_share(self, batch: list[Sequence], draft: Draft) -> float:
        """Sets the share of the next pass's missing experts that the CPU computes."""
        offload = self._model.offload
        if offload is None:
            return 0.0
        offload.cpu_share.allowed = not any(each.exact for each in batch)
        return offload.choose_share((len(batch), draft.kind))

    def _time(self, step: _Step, seconds: float) -> None:
        if self.drafter:
            self.drafter.time(step.draft, len(step.batch), seconds)
        if self._model.offload:
            self._model.offload.cpu_share.time((len(step.batch), step.draft.kind), step.share, seconds)
