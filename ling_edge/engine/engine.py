"""Runs one sequence at a time, and reuses what earlier ones share with it."""

import operator
import time
from collections.abc import Collection, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from ling_edge import host_memory
from ling_edge.engine.decoder import Decoder, LogitsCallback, NotFinite
from ling_edge.engine.prefill import Prefiller
from ling_edge.engine.prefix_cache import PrefixCache, Spacing, Tokens
from ling_edge.engine.ram import RamGuard, peak_token_bytes
from ling_edge.engine.sampling import Guide, Sampler, Sampling
from ling_edge.errors import LingEdgeError
from ling_edge.kernels.interface import CACHE_STEP, DECODE_TOKENS, LOGIT_ROWS, streams
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.offload.host.mailbox import Stalled
from ling_edge.progress import Progress, no_progress

SNAPSHOT_BYTES = 500_000_000


class ContextFull(LingEdgeError):
    """A sequence is longer than the context, or than the free RAM can hold."""


@dataclass
class Usage:
    """The counts and times of one generation. They are filled in as it runs."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, reused from earlier turns
    new_tokens: int = 0  # without the stop token
    prefill_seconds: float = 0.0  # up to the first new token
    decode_steps: int = 0
    decode_seconds: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of the drafted ones
    finish: Literal["stop", "length"] | None = None  # None until it ends by itself

    @property
    def prefill_speed(self) -> float:
        return (self.prompt_tokens - self.cached_tokens) / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def decode_speed(self) -> float:
        return self.decode_steps / self.decode_seconds if self.decode_seconds else 0.0


class Extras(NamedTuple):
    """The optional inputs of a generation, beside its prompt and sampling settings."""

    boundaries: Collection[int] = ()  # where the prompt's messages begin
    guide: Guide | None = None
    on_logits: LogitsCallback | None = None
    prompt_logits: bool = False  # `on_logits` gets the prompt's too, so none of the prompt can be reused
    inexact: bool = False  # even with a seed: see `Engine.keep_exact`
    cache_salt: str = ""  # only generations with the same salt reuse each other's states


_PLAIN = Extras()
_USUAL_SPACING = Spacing()


class Engine:
    """An engine generates tokens from a model. It holds the live sequence's state and the prefix cache."""

    def __init__(
        self,
        model: Ling,
        context: int | None = None,
        prefill_chunk: int | None = None,
        *,
        spacing: Spacing = _USUAL_SPACING,
        cache_step: int = CACHE_STEP,
        runs_ahead: bool | None = None,
    ) -> None:
        """On a GPU the whole context is allocated now. On the CPU it grows with the sequence.

        The keyword arguments go to the prefix cache, the state and the decoder. They change only the speed.
        """
        backend = model.backend
        on_cpu = backend.device.type == "cpu"
        self.model = model
        self.context = context or model.architecture.context
        self.architecture = model.architecture.stretched_to(self.context)
        capacity = 1 if on_cpu else self.context
        self.state = State(self.architecture, backend, capacity, model.mtp is not None, cache_step)
        self.sampler = Sampler(model.architecture.vocabulary, self.context, backend.device)
        self.decoder = Decoder(model, self.state, self.sampler, runs_ahead)
        chunk = prefill_chunk or backend.prefill_chunk
        prefix_cache = PrefixCache(self.state, SNAPSHOT_BYTES, spacing)
        self.prefiller = Prefiller(model, self.state, self.decoder, chunk, prefix_cache)
        self._ram = RamGuard(self.architecture, self.state, chunk) if on_cpu else None
        self._owner: Usage | None = None

    def warm_up(self) -> None:
        """Compiles a GPU's kernels now, so that the first reply neither stalls nor is timed with that."""
        x = self.model.embed([0] * (DECODE_TOKENS + 1)).to(self.model.backend.device)
        self.model.forward(x, self.state, advance=False)
        self.decoder.cached_length = None
        self.decoder.passes.replay_step()
        if self.model.mtp:
            self.decoder.passes.guess(0, 1)

    def keep_exact(self, exact: bool) -> None:
        """Says whether the GPU must compute every expert from now on, so that no bit depends on what is cached.

        The CPU rounds differently. An exact sequence therefore reuses nothing that it may have had a part in.
        """
        offload = self.model.offload
        if offload is None:
            return
        offload.allow_sharing(not exact)
        if exact and offload.cpu_share.used:
            self.prefiller.forget()
            offload.cpu_share.used = False

    def generate(
        self,
        prompt: Iterable[int],
        sampling: Sampling,
        stops: Collection[int],
        usage: Usage,
        progress: Progress = no_progress,
        extras: Extras = _PLAIN,
    ) -> Generator[int, None, None]:
        """Yields the new tokens, without the stop token. A reply that RAM cannot hold ends as at a full context."""
        tokens = np.array(self.checked(prompt, room=1), np.int32)
        limit = min(sampling.max_tokens, self.context - len(tokens))
        self._owner = usage
        usage.prompt_tokens = len(tokens)
        started = time.perf_counter()
        self._check_files()
        self.keep_exact(sampling.seed is not None and not extras.inexact)
        torch_threads = torch.get_num_threads()  # the CPU backend lowers this while other programs are busy
        try:
            for step, token in enumerate(self._tokens(tokens, sampling, limit, usage, progress, extras)):
                now = time.perf_counter()
                usage.drafted_tokens = self.decoder.drafted
                usage.accepted_tokens = self.decoder.accepted
                if step:
                    usage.decode_steps = step
                    usage.decode_seconds = now - started
                else:
                    usage.prefill_seconds = now - started
                    started = now
                if token in stops:
                    self._check_files()
                    usage.finish = "stop"
                    return
                is_last = step + 1 == limit or not self._may_go_on(len(tokens) + step + 1)
                self._check_files(only_if_due=not is_last)
                usage.new_tokens += 1
                usage.finish = "length" if is_last else None
                yield token
                if is_last:
                    return
                if self._owner is not usage:
                    raise LingEdgeError("Another generation has started on this model. Finish one before the next.")
        except (NotFinite, Stalled):
            self.prefiller.forget()
            self._check_files()  # which may know the cause
            raise
        finally:
            if torch.get_num_threads() != torch_threads:
                torch.set_num_threads(torch_threads)
            self.prefiller.spares.refill()
            if self.model.offload and usage.decode_steps:
                self.model.offload.save_usage()

    def _tokens(
        self, prompt: Tokens, sampling: Sampling, limit: int, usage: Usage, progress: Progress, extras: Extras
    ) -> Iterator[int]:
        """Reads the prompt and draws the first token. Returns an iterator over that token and the rest."""

        def between_chunks(stage: str, done: int, total: int) -> None:
            self._check_files(only_if_due=True)
            if self._ram:
                self._ram.note_length(usage.cached_tokens + done)
            self._require_ram(len(prompt), working=True)  # another program may have taken it meanwhile
            progress(stage, done, total)

        self.decoder.settle()
        if self._ram:
            self.prefiller.prefix_cache.limit_growth(self._ram.spare_bytes(len(prompt)))
        reusable = prompt[:0] if extras.prompt_logits else prompt
        usage.cached_tokens = self.prefiller.resume(reusable, extras.cache_salt)
        on_logits = extras.on_logits if extras.prompt_logits else None
        hidden_states = self.prefiller.read(prompt, usage.cached_tokens, extras.boundaries, between_chunks, on_logits)
        self.sampler.prepare(sampling, self.decoder.text, limit, extras.guide)
        tokens = self.decoder.tokens(hidden_states, limit, extras.on_logits)
        try:
            return chain([next(tokens)], tokens)
        except NotFinite:
            if not usage.cached_tokens:
                raise
        self.prefiller.forget()  # what an earlier request left may be to blame
        return self._tokens(prompt, sampling, limit, usage, progress, extras)

    def logits(self, tokens: Iterable[int]) -> Iterator[Tensor]:
        """Returns the scores after each token of a fresh sequence, `LOGIT_ROWS` rows at a time.

        It refuses an input whose scores would not all fit in RAM at once.
        """
        ids = self.checked(tokens, room=0)
        per_token = 4 * self.architecture.vocabulary
        free = host_memory.available_ram()
        if self._ram:
            per_token += peak_token_bytes(self.architecture, mtp=False)
            free = self._ram.spare_bytes(0)
        most = max(free // per_token, DECODE_TOKENS)
        if len(ids) > most:
            raise ContextFull(
                f"The logits of {len(ids):,} tokens need {decimal(len(ids) * per_token)} of RAM, and "
                f"{decimal(free)} is free for them. Give at most {most:,} tokens, or close other programs."
            )
        return self._logits(ids)

    def _logits(self, ids: list[int]) -> Iterator[Tensor]:
        model = self.model
        chunk = self.prefiller.chunk
        state = State(self.architecture, model.backend, len(ids))
        self._check_files()
        for start in range(0, len(ids), chunk):
            embedded = model.embed(ids[start : start + chunk]).to(model.backend.device)
            for rows in self._exact_pass(embedded, state).split(LOGIT_ROWS):
                logits = model.logits(rows)
                self._check_files()
                yield logits

    def _exact_pass(self, embedded: Tensor, state: State) -> Tensor:
        """Runs a pass beside the live sequence, wholly on the GPU."""
        model = self.model
        if model.offload is None:
            return model.forward(embedded, state)
        model.offload.allow_sharing(False)
        hidden_states = model.forward(embedded, state)
        streams(embedded.device).synchronize()
        try:
            model.check_worker()
        except Stalled:
            self._owner = None  # it may have been a step of the live sequence that stalled
            self.prefiller.forget()
            raise
        return hidden_states

    def checked(self, tokens: Iterable[int], room: int) -> list[int]:
        """Returns the ids as a list, if they are valid and fit with `room` more. Any thread may call this."""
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
        self._require_ram(len(ids))
        return ids

    def _require_ram(self, length: int, working: bool = False) -> None:
        if self._ram and not self._ram.allows(length, working):
            raise ContextFull(
                f"The prompt is too long: it has {length:,} tokens, and the free RAM holds about "
                f"{self._ram.longest(working):,}. Shorten the prompt, or close other programs."
            )

    def _may_go_on(self, length: int) -> bool:
        """Whether RAM lets a reply grow beyond that length. It looks once in `CACHE_STEP` tokens."""
        if self._ram is None or length % CACHE_STEP:
            return True
        self._ram.note_length(length)
        return self._ram.allows(length + 1, working=True)

    def _check_files(self, only_if_due: bool = False) -> None:
        """Raises DamagedModel if weights that the model reads have been overwritten."""
        if not self.model.reads_files:
            return
        if only_if_due:
            self.model.files.check_if_due()
        else:
            self.model.files.check()
