"""Runs one sequence at a time, and reuses what the previous prompt and reply share with the next prompt."""

import operator
import time
from collections.abc import Collection, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from ling_edge.engine.decoder import Decoder
from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.errors import LingEdgeError
from ling_edge.kernels.interface import DECODE_TOKENS, LOGIT_ROWS
from ling_edge.model.ling import Ling
from ling_edge.model.state import Snapshot, State
from ling_edge.progress import Progress, no_progress


@dataclass
class Usage:
    """Filled in as a generation runs."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, reused from the turn before
    new_tokens: int = 0  # without the stop token
    prefill_seconds: float = 0.0  # up to the first new token
    decode_steps: int = 0
    decode_seconds: float = 0.0
    finish: Literal["stop", "length"] | None = None  # None until it ends by itself

    @property
    def prefill_speed(self) -> float:
        return (self.prompt_tokens - self.cached_tokens) / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def decode_speed(self) -> float:
        return self.decode_steps / self.decode_seconds if self.decode_seconds else 0.0


class Engine:
    def __init__(self, model: Ling, context: int | None = None, prefill_chunk: int | None = None) -> None:
        """On a GPU the whole context is allocated now. On the CPU it grows with the sequence."""
        architecture, backend = model.architecture, model.backend
        self.model, self.context = model, context or architecture.context
        self._chunk = prefill_chunk or backend.prefill_chunk
        self.state = State(architecture, backend, 1 if backend.device.type == "cpu" else self.context)
        self.sampler = Sampler(architecture.vocabulary, self.context, backend.device)
        self.decoder = Decoder(model, self.state, self.sampler)
        self._tokens: list[int] = []  # the last prompt and reply
        self._held: int | None = 0  # how many of them the state holds; None after a pass was interrupted
        self._saved: tuple[list[int], Snapshot] | None = None
        self._owner: Usage | None = None

    def warm_up(self) -> None:
        """Compiles a GPU's kernels now, so that the first reply neither stalls nor is timed with that."""
        x = self.model.embed([0] * (DECODE_TOKENS + 1)).to(self.model.backend.device)
        self.model.forward(x, self.state, advance=False)
        if self.decoder.replays:
            self.decoder.graph()
        else:
            self.decoder.step(advance=False)

    def generate(
        self,
        prompt: Iterable[int],
        sampling: Sampling,
        stops: Collection[int],
        usage: Usage,
        progress: Progress = no_progress,
    ) -> Generator[int, None, None]:
        try:
            yield from self._generate(prompt, sampling, stops, usage, progress)
        finally:
            if self.model.offload and usage.decode_steps:
                self.model.offload.save_usage()

    def _generate(
        self, prompt: Iterable[int], sampling: Sampling, stops: Collection[int], usage: Usage, progress: Progress
    ) -> Iterator[int]:
        prompt = self._checked(prompt, room=1)
        limit = min(sampling.max_tokens, self.context - len(prompt))
        self._owner, usage.prompt_tokens = usage, len(prompt)
        started = time.perf_counter()
        usage.cached_tokens = self._prefill(prompt[:-1], progress)
        self._tokens = prompt
        self.sampler.prepare(sampling, len(prompt), limit)
        for step, (token, taken) in enumerate(self.decoder.tokens(prompt[-1], len(prompt) - 1, limit)):
            self._tokens.append(token)
            self._held, now = len(self._tokens) - (not taken), time.perf_counter()
            if step:
                usage.decode_steps, usage.decode_seconds = step, now - started
            else:
                usage.prefill_seconds, started = now - started, now
            usage.new_tokens += token not in stops
            usage.finish = "stop" if token in stops else "length" if usage.new_tokens == limit else None
            if usage.finish != "stop":
                yield token
            if usage.finish:
                return
            if self._owner is not usage:
                raise LingEdgeError("Another generation has started on this model. Finish one before the next.")
            self._held = None

    def logits(self, tokens: Iterable[int]) -> Iterator[Tensor]:
        """The scores after each token of a fresh sequence, `LOGIT_ROWS` rows at a time."""
        tokens = self._checked(tokens, room=0)
        state = State(self.model.architecture, self.model.backend, len(tokens))
        streams = (self._forward(chunk, state) for chunk in self._chunks(tokens))
        return (self.model.logits(rows) for stream in streams for rows in stream.split(LOGIT_ROWS))

    def _checked(self, tokens: Iterable[int], room: int) -> list[int]:
        try:
            ids, architecture = list(map(operator.index, tokens)), self.model.architecture
        except TypeError:
            raise LingEdgeError(
                "Token ids must be a flat list of whole numbers. `encode` makes one from text."
            ) from None
        if not ids:
            raise LingEdgeError("The prompt is empty. Give at least one token.")
        if len(ids) + room > self.context:
            remedy = (
                f", or raise --context, up to {architecture.context:,}" if self.context < architecture.context else ""
            )
            raise LingEdgeError(
                f"The prompt has {len(ids):,} tokens, and the model's context holds {self.context:,}, "
                f"the reply included. Shorten the prompt{remedy}."
            )
        if min(ids) < 0 or max(ids) >= architecture.vocabulary:
            raise LingEdgeError(f"Token ids must lie between 0 and {architecture.vocabulary - 1}.")
        return ids

    def _chunks(self, tokens: list[int]) -> Iterator[list[int]]:
        return (tokens[start : start + self._chunk] for start in range(0, len(tokens), self._chunk))

    def _forward(self, tokens: list[int], state: State) -> Tensor:
        return self.model.forward(self.model.embed(tokens).to(self.model.backend.device), state)

    def _prefill(self, tokens: list[int], progress: Progress) -> int:
        """Brings the state to `tokens`, and returns how many of them it did not have to read."""
        held, self._held = self._held, None
        if held is not None and tokens[:held] == self._tokens[:held]:
            reused = held
        elif self._saved and tokens[: len(self._saved[0])] == self._saved[0]:
            reused = len(self._saved[0])
            self.state.restore(self._saved[1])
        else:
            reused, self._saved = 0, None
            self.state.reset()
        self.state.reserve(len(tokens) + 1)
        done, total = 0, len(tokens) - reused
        for chunk in self._chunks(tokens[reused:]):
            progress("Reading the prompt", done, total)
            self._forward(chunk, self.state)
            done += len(chunk)
        progress("Reading the prompt", total, total)
        # KDA cannot be rewound, and the template may render the coming reply in other tokens than were generated.
        self._saved = tokens, self.state.snapshot()
        return reused
