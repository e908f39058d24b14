"""The passes that decoding is made of. Each is recorded on its first use, and then replayed for any sequences."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ling_edge.engine.sampling import Sampler
from ling_edge.kernels.interface import DECODE_TOKENS, LEAST_DRAW_WIDTH, SamplingBuffers
from ling_edge.model.batch import Batch, Rows
from ling_edge.model.ling import Ling
from ling_edge.model.pool import Pool, upload


class Scored(NamedTuple):
    """The result of a scoring pass. It is valid until the next pass."""

    scores: Tensor  # [T, head's rows]: the head's products, or what a draw needs of them
    batch: Batch


class Draw(NamedTuple):
    """A draw is what one token is sampled from."""

    scores: Tensor  # [1, head's rows], which are exact if the sampler reshapes them
    sampler: Sampler
    place: int  # of the token in its reply


class _Recording(NamedTuple):
    replay: Callable[[], object]
    batch: Batch
    results: list[Any]  # which holds the last one


class Passes:
    """The decoder's passes over one pool, with the fixed buffers that their recordings read and write."""

    def __init__(self, model: Ling, pool: Pool) -> None:
        self._model = model
        self._pool = pool
        device = model.backend.device
        self.tokens = torch.zeros(DECODE_TOKENS, dtype=torch.int64, device=device)  # the inputs
        self._preceding = torch.zeros(1, model.architecture.hidden, device=device)  # of the MTP layer's next guess
        bias = torch.zeros(model.architecture.vocabulary, device=device)
        settings = torch.zeros(3, dtype=torch.float64, device=device)
        self._shortlisted = SamplingBuffers(bias, settings, settings[:0], LEAST_DRAW_WIDTH)
        self._shortlisted_for: SamplingBuffers | None = None  # of which those are a copy
        self._recorded: dict[Hashable, _Recording] = {}
        self._has_worker = self._worker_answers()
        self.recordings = 0  # a pass during which this changes says nothing about speed

    def score(self, rows: list[Rows], shortlist: Sampler | None = None) -> Scored:
        """Scores the first of `tokens`. The scores are exact, or else serve only the draws that `shortlist` would."""
        model = self._model
        size = sum(each.length for each in rows)

        def work(batch: Batch) -> Scored:
            hidden_states = model.decode(model.embed_on_device(self.tokens[:size]), batch)
            if shortlist:
                return Scored(model.backend.score(hidden_states, model.head, model.norm, self._shortlisted), batch)
            return Scored(model.output.products(hidden_states), batch)

        self._shortlist_for(shortlist)
        return self._run(("score", size, bool(shortlist)), work, rows)

    def commit(self, scored: Scored, rows: list[Rows]) -> None:
        """Advances the sequences over the kept rows of a pass that left them tentative."""
        self._run(("commit", scored.batch), self._model.commit, rows, committed=scored.batch)

    def draw(self, draws: list[Draw]) -> Tensor:
        """Returns the drawn tokens, which are also the first of `tokens` now. It does not wait for a GPU.

        A centred head's mean is left out where it changes nothing, so that every path draws from the same bits.
        """
        model = self._model
        logits = [
            sampler.reshaped(model.output.logits(scores)[0]) if sampler.reshapes else scores[0, : model.head.rows]
            for scores, sampler, _ in draws
        ]

        def work() -> list[Tensor]:
            pairs = zip(logits, draws, strict=True)
            return [model.backend.draw(row, sampler.buffers, place) for row, (_, sampler, place) in pairs]

        return torch.cat(model.backend.defer(work), out=self.tokens[: len(draws)])

    def guess(self, last: int, start: Rows, sampler: Sampler, place: int, count: int) -> list[int]:
        """Returns the MTP layer's tokens after `last`, drawn with the random numbers that the model's own will be."""
        model = self._model
        mtp = model.mtp
        assert mtp
        shortlist = sampler if self._pool.on_host and sampler.buffers.width <= LEAST_DRAW_WIDTH else None
        self._shortlist_for(shortlist)
        self._preceding.copy_(self._pool.by_layer[mtp.layer][start.slot])
        upload(self.tokens[:1], [last])
        guesses = []
        for depth in range(count):

            def work(batch: Batch, deeper: bool = depth > 0) -> tuple[Tensor, Tensor]:
                hidden_states = mtp.guess(model.embed_on_device(self.tokens[:1]), self._preceding, batch, deeper)
                if shortlist:
                    return hidden_states, model.backend.score(hidden_states, model.head, mtp.norm, self._shortlisted)
                return hidden_states, model.backend.linear(hidden_states, model.head, norm=mtp.norm)

            rows = [start._replace(position=start.position + depth)]
            hidden_states, logits = self._run(("guess", depth > 0, bool(shortlist)), work, rows)
            self._preceding.copy_(hidden_states)
            guesses.append(model.backend.draw(logits[0], sampler.buffers, place + depth).clamp_min(0))
            self.tokens[:1] = guesses[-1]
        return torch.cat(guesses).tolist()

    def _shortlist_for(self, sampler: Sampler | None) -> None:
        if sampler and sampler.buffers is not self._shortlisted_for:
            self._shortlisted.bias.copy_(sampler.buffers.bias)
            self._shortlisted.settings.copy_(sampler.buffers.settings)
            self._shortlisted_for = sampler.buffers

    def _worker_answers(self) -> bool:
        offload = self._model.offload
        return bool(offload and offload.handoff)

    def _run[Result](
        self, key: Hashable, work: Callable[[Batch], Result], rows: list[Rows], committed: Batch | None = None
    ) -> Result:
        """Replays the recording of `work` for those rows, and makes it first if there is none."""
        if self._has_worker != self._worker_answers():  # recordings take that for granted
            self._recorded = {}
            self._has_worker = self._worker_answers()
        recording = self._recorded.get(key)
        batch = recording.batch if recording else committed or Batch(self._pool, sum(each.length for each in rows))
        if self._model.needs_host:
            batch.arrange(rows, committing=bool(committed))
            return work(batch)
        self._model.settle()
        if recording is None:
            recording = self._recorded[key] = self._record(work, batch, rows)
        batch.arrange(rows, committing=bool(committed))
        recording.replay()
        return recording.results[0]

    def _record(self, work: Callable[[Batch], object], batch: Batch, rows: list[Rows]) -> _Recording:
        if self.tokens.is_cuda:  # it cannot compile as it records, so the kernels first run without changing a state
            batch.arrange([each._replace(kept=0) for each in rows])
            work(batch)
        results: list[Any] = [None]

        def keep_result() -> None:
            results[0] = work(batch)

        self.recordings += 1
        return _Recording(self._model.backend.record(keep_result), batch, results)
