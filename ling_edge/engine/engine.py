"""Runs one sequence at a time, and reuses what earlier ones share with it."""

import operator
import time
from collections.abc import Collection, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from ling_edge.engine.decoder import Decoder, LogitsCallback, NotFinite
from ling_edge.engine.prefill import Prefiller
from ling_edge.engine.prefix_cache import Tokens
from ling_edge.engine.sampling import Guide, Sampler, Sampling
from ling_edge.errors import LingEdgeError
from ling_edge.kernels.interface import DECODE_TOKENS, LOGIT_ROWS
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.progress import Progress, no_progress

SNAPSHOT_BYTES = 500_000_000


class ContextFull(LingEdgeError):
    pass


@dataclass
class Usage:
    """Filled in as a generation runs."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, reused from earlier turns
    new_tokens: int = 0  # without the stop token
    prefill_seconds: float = 0.0  # up to the first new token
    decode_steps: int = 0
    decode_seconds: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those
    finish: Literal["stop", "length"] | None = None  # None until it ends by itself

    @property
    def prefill_speed(self) -> float:
        return (self.prompt_tokens - self.cached_tokens) / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def decode_speed(self) -> float:
        return self.decode_steps / self.decode_seconds if self.decode_seconds else 0.0


class Extras(NamedTuple):
    boundaries: Collection[int] = ()  # where the prompt's messages begin
    guide: Guide | None = None
    on_logits: LogitsCallback | None = None
    prompt_logits: bool = False  # then none of it can be reused


_PLAIN = Extras()


class Engine:
    def __init__(self, model: Ling, context: int | None = None, prefill_chunk: int | None = None) -> None:
        """On a GPU the whole context is allocated now. On the CPU it grows with the sequence."""
        backend = model.backend
        self.model = model
        self.context = context or model.architecture.context
        self.architecture = model.architecture.stretched_to(self.context)
        capacity = 1 if backend.device.type == "cpu" else self.context
        self.state = State(self.architecture, backend, capacity, mtp=model.mtp is not None)
        self.sampler = Sampler(model.architecture.vocabulary, self.context, backend.device)
        self.decoder = Decoder(model, self.state, self.sampler)
        chunk = prefill_chunk or backend.prefill_chunk
        self.prefiller = Prefiller(model, self.state, self.decoder, chunk, SNAPSHOT_BYTES)
        self._owner: Usage | None = None

    def warm_up(self) -> None:
        """Compiles a GPU's kernels now, so that the first reply neither stalls nor is timed with that."""
        x = self.model.embed([0] * (DECODE_TOKENS + 1)).to(self.model.backend.device)
        self.model.forward(x, self.state, advance=False)
        self.decoder.cached_length = None
        self.decoder.passes.replay_step()
        if self.model.mtp:
            self.decoder.passes.guess(0, 1)

    def generate(
        self,
        prompt: Iterable[int],
        sampling: Sampling,
        stops: Collection[int],
        usage: Usage,
        progress: Progress = no_progress,
        extras: Extras = _PLAIN,
    ) -> Generator[int, None, None]:
        tokens = np.array(self.checked(prompt, room=1), np.int32)
        decoder = self.decoder
        limit = min(sampling.max_tokens, self.context - len(tokens))
        self._owner, usage.prompt_tokens, started = usage, len(tokens), time.perf_counter()
        try:
            for step, token in enumerate(self._tokens(tokens, sampling, limit, usage, progress, extras)):
                now = time.perf_counter()
                usage.drafted_tokens = decoder.drafted
                usage.accepted_tokens = decoder.accepted
                if step:
                    usage.decode_steps = step
                    usage.decode_seconds = now - started
                else:
                    usage.prefill_seconds = now - started
                    started = now
                usage.new_tokens += token not in stops
                usage.finish = "stop" if token in stops else "length" if usage.new_tokens == limit else None
                if usage.finish != "stop":
                    yield token
                if usage.finish:
                    return
                if self._owner is not usage:
                    raise LingEdgeError("Another generation has started on this model. Finish one before the next.")
        except NotFinite:
            self.prefiller.forget()
            raise
        finally:
            self.prefiller.spares.refill()
            if self.model.offload and usage.decode_steps:
                self.model.offload.save_usage()

    def _tokens(
        self, prompt: Tokens, sampling: Sampling, limit: int, usage: Usage, progress: Progress, extras: Extras
    ) -> Iterator[int]:
        self.decoder.settle()
        usage.cached_tokens = self.prefiller.resume(prompt[:0] if extras.prompt_logits else prompt)
        on_logits = extras.on_logits if extras.prompt_logits else None
        hidden_states = self.prefiller.read(prompt, usage.cached_tokens, extras.boundaries, progress, on_logits)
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
        """The scores after each token of a fresh sequence, `LOGIT_ROWS` rows at a time."""
        model = self.model
        tokens = self.checked(tokens, room=0)
        size = self.prefiller.chunk
        state = State(self.architecture, model.backend, len(tokens))
        chunks = (model.embed(tokens[start : start + size]) for start in range(0, len(tokens), size))
        hidden_parts = (model.forward(chunk.to(model.backend.device), state) for chunk in chunks)
        return (model.logits(rows) for hidden_states in hidden_parts for rows in hidden_states.split(LOGIT_ROWS))

    def checked(self, tokens: Iterable[int], room: int) -> list[int]:
        """Any thread may ask this."""
        try:
            ids = list(map(operator.index, tokens))
            architecture = self.model.architecture
        except TypeError:
            raise LingEdgeError(
                "Token ids must be a flat list of whole numbers. `encode` makes one from text."
            ) from None
        if not ids:
            raise LingEdgeError("The prompt is empty. Give at least one token.")
        if len(ids) + room > self.context:
            longest = architecture.longest_context
            remedy = f", or raise --context, up to {longest:,}" if self.context < longest else ""
            raise ContextFull(
                f"The prompt has {len(ids):,} tokens, and the model's context holds {self.context:,}, "
                f"the reply included. Shorten the prompt{remedy}."
            )
        if min(ids) < 0 or max(ids) >= architecture.vocabulary:
            raise LingEdgeError(f"Token ids must lie between 0 and {architecture.vocabulary - 1}.")
        return ids
