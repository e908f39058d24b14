"""What callers on any thread see of the engine, which runs several generations at once on a thread of its own."""

import operator
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from functools import partial
from typing import cast

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from ling_edge import host_memory
from ling_edge.engine.cache.memory import Memory
from ling_edge.engine.cache.pages import SPARE_PAGES
from ling_edge.engine.cache.prefix_cache import Spacing
from ling_edge.engine.cache.ram import LEAST_TOKENS, RamGuard, token_bytes
from ling_edge.engine.decoder import Decoder
from ling_edge.engine.loop import Loop
from ling_edge.engine.passes import Draw
from ling_edge.engine.prefill import Prefiller
from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.engine.scheduler import Scheduler
from ling_edge.engine.sequence import ContextFull, Drawn, Ended, Extras, Reading, Sequence, Usage
from ling_edge.engine.stepper import Stepper
from ling_edge.engine.thread import engine_thread
from ling_edge.errors import LingEdgeError
from ling_edge.kernels.interface import DECODE_TOKENS, LOGIT_ROWS, streams
from ling_edge.model.batch import Rows
from ling_edge.model.ling import Ling
from ling_edge.model.pool import Pool, pages_for
from ling_edge.model.state import State
from ling_edge.offload.host.mailbox import Stalled
from ling_edge.progress import Progress, no_progress

WARM_UP_TOKENS = DECODE_TOKENS + 2  # the fewest that take the prefill's kernels in the MTP layer too, which skips one
_PLAIN = Extras()
_USUAL_SPACING = Spacing()


class Engine:
    """An engine generates tokens from a model. Its sequences share one pool of memory and one prefix cache."""

    def __init__(
        self,
        model: Ling,
        context: int | None = None,
        prefill_chunk: int | None = None,
        slots: int = DECODE_TOKENS,
        *,
        pool_tokens: int | None = None,
        spacing: Spacing = _USUAL_SPACING,
        runs_ahead: bool | None = None,
    ) -> None:
        """`slots` is the most sequences that run at once.

        They share `pool_tokens`, which is one context on a GPU. On the CPU, where only written pages take RAM, each may
        have a context of its own, up to the model's in all. The keyword arguments change only the speed.
        """
        backend = model.backend
        on_cpu = backend.device.type == "cpu"
        mtp = model.mtp is not None
        self.model = model
        self.context = context or model.architecture.context
        self.architecture = model.architecture.stretched_to(self.context)
        if pool_tokens is None:
            pool_tokens = min(slots * self.context, max(model.architecture.context, 8 * LEAST_TOKENS)) if on_cpu else 0
        pages = pages_for(max(pool_tokens, self.context)) + SPARE_PAGES
        self.pool = Pool(self.architecture, backend, self.context, pages, slots, mtp)
        self.bias = torch.zeros(model.architecture.vocabulary, device=backend.device)  # of every generation's scores
        self.prefiller = Prefiller(model, prefill_chunk or backend.prefill_chunk)
        self.decoder = Decoder(model, self.pool, self.bias, runs_ahead)
        self._ram = RamGuard(self.architecture, mtp, self.prefiller.chunk) if on_cpu else None
        self.scheduler = Scheduler(Memory(self.pool, spacing, self._ram), self.prefiller.chunk_at)
        self._loop = Loop(model, self.scheduler, self.prefiller, self.decoder)
        self._thread = engine_thread()

    def generate(
        self,
        prompt: Iterable[int],
        sampling: Sampling,
        stops: Collection[int],
        usage: Usage,
        progress: Progress = no_progress,
        extras: Extras = _PLAIN,
    ) -> Generator[int, None, None]:
        """Starts a generation, and returns its new tokens, without the stop token. Closing or dropping them stops it.

        A reply that RAM cannot hold ends as at a full context.
        """
        tokens = np.array(self.checked(prompt, room=1), np.int32)
        self.check(sampling)
        limit = min(sampling.max_tokens, self.context - len(tokens))
        exact = self.model.offload is not None and sampling.seed is not None and not extras.inexact
        usage.prompt_tokens = len(tokens)
        following = self._follow(Sequence(tokens, sampling, stops, limit, extras, exact), usage, progress)
        next(following)
        return cast(Generator[int, None, None], following)

    def _follow(self, sequence: Sequence, usage: Usage, progress: Progress) -> Generator[int | None, None, None]:
        """Yields None once the sequence has been handed over, and then its tokens."""
        read = 0
        submitted = time.perf_counter()
        first_token_time = 0.0

        def report() -> None:
            if not sequence.taken:
                progress("Reading the prompt", read, usage.prompt_tokens - usage.cached_tokens)

        try:
            self._thread.post(partial(self._loop.add, sequence))
            yield None
            while True:
                update = self._thread.receive(sequence.updates, meanwhile=report)
                if isinstance(update, Ended):
                    if update.error:
                        raise update.error
                    usage.finish = sequence.finish
                    return
                if isinstance(update, Reading):
                    usage.cached_tokens, read = update
                    report()
                elif isinstance(update, Drawn):
                    first_token_time = first_token_time or update.time
                    usage.queue_seconds = sequence.started - submitted
                    usage.prefill_seconds = first_token_time - sequence.started
                    usage.decode_seconds = update.time - first_token_time
                    usage.decode_steps = sequence.taken
                    usage.drafted_tokens = update.drafted
                    usage.accepted_tokens = update.accepted
                    usage.finish = update.finish
                    sequence.taken += 1
                    if sequence.generated - sequence.taken + 1 >= sequence.extras.lead:  # it may have paused
                        self._thread.post(self._loop.wake)
                    if update.finish == "stop":
                        usage.stop_token = update.token
                    else:
                        usage.new_tokens += 1
                        yield update.token
                else:
                    update()
        finally:
            self._thread.post(partial(self._loop.cancel, sequence))

    def stepper(self, prompts: Iterable[Iterable[int]], max_tokens: int) -> Stepper:
        """Starts a batch of generations whose tokens the caller chooses."""
        checked = [np.array(self.checked(prompt, room=1), np.int32) for prompt in prompts]
        limits = [min(max_tokens, self.context - len(prompt)) for prompt in checked]
        return Stepper(self._loop, checked, limits, self.architecture.vocabulary)

    def call[Result](self, work: Callable[[], Result]) -> Result:
        """Runs a function on the engine's thread, between two steps."""

        def on_own_device() -> Result:
            with torch.cuda.device_of(self.bias):
                return work()

        return self._thread.call(on_own_device)

    def forget(self) -> None:
        """Empties the prefix cache in RAM, so that the next prompt starts from nothing."""
        self.call(lambda: self.scheduler.memory.prefix_cache.clear())

    def lend_state(self) -> State:
        """Returns an empty state over the whole pool, for a caller that runs the model while no generation does.

        Under offloading, the GPU then computes every expert.
        """
        self.forget()
        if self.model.offload:
            self.model.offload.allow_sharing(False)
        return State.filling(self.pool, self.model.backend)

    def warm_up(self) -> None:
        """Compiles a GPU's kernels now, so that the first reply neither stalls nor is timed with that."""
        model = self.model
        state = self.lend_state()
        tokens = min(WARM_UP_TOKENS, self.context - 1)
        model.forward(model.embed([0] * tokens).to(model.backend.device), state)
        sampler = Sampler(Sampling(), self.bias, (), 1)
        passes = self.decoder.passes
        rows = Rows(state.slot, state.length)
        if model.mtp:
            passes.guess(0, rows, sampler, 0, 1)
        passes.draw([Draw(passes.score([rows]).scores, sampler, 0)])

    def logits(self, tokens: Iterable[int], skipped: int = 0) -> Iterator[Tensor]:
        """Returns the scores after each token of a fresh sequence, `LOGIT_ROWS` rows at a time, on the host.

        It leaves out the first `skipped` rows, and its first piece may then be shorter.
        It refuses an input whose scores would not all fit in RAM at once.
        """
        ids = self.checked(tokens, room=0)
        per_token = 4 * self.architecture.vocabulary
        spared = skipped * per_token
        free = host_memory.available_ram()
        if self._ram:
            per_token += token_bytes(self.architecture, mtp=False)
            free = self._ram.spare_bytes(0)
        most = max((free + spared) // per_token, DECODE_TOKENS)
        if len(ids) > most:
            raise ContextFull(
                f"The logits of {len(ids):,} tokens need {decimal(len(ids) * per_token - spared)} of RAM, and "
                f"{decimal(free)} is free for them. Give at most {most:,} tokens, or close other programs."
            )
        pieces = self.logits_here(ids, skipped)
        starts = range(skipped - skipped % LOGIT_ROWS, len(ids), LOGIT_ROWS)
        return (self.call(lambda: next(pieces).cpu()) for _ in starts)

    def logits_here(self, ids: list[int], skipped: int = 0) -> Iterator[Tensor]:
        """Computes the pieces of `logits` on the thread that takes them, and leaves them on the device."""
        model = self.model
        chunk = self.prefiller.chunk
        state = State.alone(self.architecture, model.backend, len(ids))
        model.check_files()
        for start in range(0, len(ids), chunk):
            embedded = model.embed(ids[start : start + chunk]).to(model.backend.device)
            for number, rows in enumerate(self._exact_pass(embedded, state).split(LOGIT_ROWS)):
                unwanted = max(skipped - start - number * LOGIT_ROWS, 0)
                if unwanted >= len(rows):
                    continue
                logits = model.logits(rows[unwanted:])
                model.check_files()
                yield logits

    def _exact_pass(self, embedded: Tensor, state: State) -> Tensor:
        """Runs a pass beside the running sequences, wholly on the GPU."""
        model = self.model
        if model.offload is None:
            return model.forward(embedded, state)
        model.offload.allow_sharing(False)
        hidden_states = model.forward(embedded, state)
        streams(embedded.device).synchronize()
        try:
            model.check_worker()
        except Stalled as error:  # it may have been a queued step of theirs that stalled
            self._loop.fail_all(error)
            raise
        return hidden_states

    def check(self, sampling: Sampling) -> None:
        """Refuses settings that do not suit this vocabulary."""
        vocabulary = self.architecture.vocabulary
        if not all(0 <= token < vocabulary for token in sampling.logit_bias):
            raise LingEdgeError(f"The token ids in logit_bias must lie between 0 and {vocabulary - 1}.")

    def checked(self, tokens: Iterable[int], room: int) -> list[int]:
        """Returns the ids as a list, if they are valid and fit with `room` more."""
        architecture = self.model.architecture
        try:
            ids = list(map(operator.index, tokens))
        except TypeError:
            raise LingEdgeError(
                "Token ids must be a flat list of whole numbers. `encode` makes one from text."
            ) from None
        if not ids:
            raise LingEdgeError("The prompt is empty. Give at least one token.")
        if len(ids) + room > self.context:
            longest = architecture.longest_context
            remedy = f", or raise --context, up to {longest:,}" if self.context < longest else ""
            raise ContextFull(  # agents look for these very words and numbers, and then shorten their history
                f"The prompt is too long: {len(ids)} tokens > {self.context - room} maximum. "
                f"This model's maximum context length is {self.context} tokens, the reply included. "
                f"Shorten the prompt{remedy}."
            )
        if min(ids) < 0 or max(ids) >= architecture.vocabulary:
            raise LingEdgeError(f"Token ids must lie between 0 and {architecture.vocabulary - 1}.")
        if self._ram and len(ids) > LEAST_TOKENS and len(ids) > (longest := self._ram.longest()):
            raise ContextFull.of_ram(len(ids), longest)
        return ids
