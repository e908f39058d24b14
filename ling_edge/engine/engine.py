"""Runs one sequence at a time, and reuses what the previous prompt and reply share with the next prompt."""

import operator
import time
from collections.abc import Collection, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from ling_edge.engine.graph import DecodeGraph
from ling_edge.engine.sampling import Sampler
from ling_edge.errors import LingEdgeError
from ling_edge.kernels.interface import DECODE_TOKENS
from ling_edge.model.ling import Ling
from ling_edge.model.state import Snapshot, State
from ling_edge.progress import Progress, no_progress

LOGIT_ROWS = 128  # at a time: 80 MB at Ling's vocabulary. It divides every prefill chunk.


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
    def __init__(self, model: Ling) -> None:
        self.model = model
        self._state = State(model.architecture, model.backend)
        self._held: list[int] | None = []  # the tokens in the state; None after a pass was interrupted
        self._saved: tuple[list[int], Snapshot] | None = None
        self._graph: DecodeGraph | None = None
        self._owner: Usage | None = None

    def warm_up(self) -> None:
        """Compiles a GPU's kernels now, so that the first reply neither stalls nor is timed with that."""
        if self.model.backend.device.type == "cuda":
            x = self.model.embed([0] * (DECODE_TOKENS + 1)).to(self.model.backend.device)
            self.model.forward(x, self._state, advance=False)
            self._graph = DecodeGraph(self.model, self._state)

    def generate(
        self,
        prompt: Iterable[int],
        sampler: Sampler,
        stops: Collection[int],
        usage: Usage,
        progress: Progress = no_progress,
    ) -> Generator[int, None, None]:
        prompt = self._checked(prompt, room=1)
        limit = min(sampler.settings.max_tokens, self.model.architecture.context - len(prompt))
        self._owner, usage.prompt_tokens = usage, len(prompt)
        started = time.perf_counter()
        usage.cached_tokens = self._prefill(prompt[:-1], progress)
        token = sampler.draw(self._step(prompt[-1]))
        usage.prefill_seconds = time.perf_counter() - started
        started = time.perf_counter()
        while token not in stops:
            usage.new_tokens += 1
            if usage.new_tokens == limit:
                usage.finish = "length"
                yield token
                return
            logits = self._step(token)  # before yielding, so that a GPU works while the caller prints
            yield token
            if self._owner is not usage:
                raise LingEdgeError("Another generation has started on this model. Finish one before the next.")
            token = sampler.draw(logits)
            usage.decode_steps += 1
            usage.decode_seconds = time.perf_counter() - started
        usage.finish = "stop"

    def logits(self, tokens: Iterable[int]) -> Iterator[Tensor]:
        """The scores after each token of a fresh sequence, `LOGIT_ROWS` rows at a time."""
        tokens = self._checked(tokens, room=0)
        state = State(self.model.architecture, self.model.backend)
        state.reserve(len(tokens))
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
        if len(ids) + room > architecture.context:
            raise LingEdgeError(
                f"The prompt has {len(ids):,} tokens, and the model's context holds {architecture.context:,}, "
                "the reply included. Shorten the prompt."
            )
        if min(ids) < 0 or max(ids) >= architecture.vocabulary:
            raise LingEdgeError(f"Token ids must lie between 0 and {architecture.vocabulary - 1}.")
        return ids

    def _chunks(self, tokens: list[int]) -> Iterator[list[int]]:
        size = self.model.backend.prefill_chunk
        return (tokens[start : start + size] for start in range(0, len(tokens), size))

    def _forward(self, tokens: list[int], state: State) -> Tensor:
        return self.model.forward(self.model.embed(tokens).to(self.model.backend.device), state)

    def _prefill(self, tokens: list[int], progress: Progress) -> int:
        """Brings the state to `tokens`, and returns how many of them it did not have to read."""
        held, self._held = self._held, None
        if held is not None and tokens[: len(held)] == held:
            reused = len(held)
        elif self._saved and tokens[: len(self._saved[0])] == self._saved[0]:
            reused = len(self._saved[0])
            self._state.restore(self._saved[1])
        else:
            reused, self._saved = 0, None
            self._state.reset()
        self._state.reserve(len(tokens) + 1)
        done, total = 0, len(tokens) - reused
        for chunk in self._chunks(tokens[reused:]):
            progress("Reading the prompt", done, total)
            self._forward(chunk, self._state)
            done += len(chunk)
        progress("Reading the prompt", total, total)
        # KDA cannot be rewound, and the template may render the coming reply in other tokens than were generated.
        self._saved, self._held = (tokens, self._state.snapshot()), list(tokens)
        return reused

    def _step(self, token: int) -> Tensor:
        held, self._held = self._held, None
        assert held is not None
        self._state.reserve(len(held) + 1)
        if self.model.backend.device.type == "cuda":
            if self._graph is None or self._graph.capacity != self._state.capacity:
                self._graph = DecodeGraph(self.model, self._state)
            logits = self._graph(self.model.embed([token]))
        else:
            logits = self.model.logits(self._forward([token], self._state))
        held.append(token)
        self._held = held
        return logits[0]
