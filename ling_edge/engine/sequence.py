"""A sequence is one generation, as the engine's thread sees it. This is also what its caller is told about it."""

import time
from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ling_edge.engine.sampling import Guide, Sampler, Sampling
from ling_edge.engine.speculation import Match
from ling_edge.errors import LingEdgeError

if TYPE_CHECKING:
    from ling_edge.engine.cache.pages import Page

Tokens = NDArray[np.int32]
Finish = Literal["stop", "length"]
LogitsCallback = Callable[[Tensor, list[int]], Callable[[], object] | None]
"""Is called on the engine's thread with logits [T, vocabulary], valid only then, and the token that followed each row.

It may return a function, which the caller's thread runs when it has come that far in the reply.
"""


class ContextFull(LingEdgeError):
    """A sequence is longer than the context, or than the free RAM can hold."""

    @classmethod
    def of_ram(cls, length: int, longest: int | None = None) -> "ContextFull":
        held = "fewer" if longest is None else f"about {longest:,}"
        return cls(
            f"The prompt is too long: it has {length:,} tokens, and the free RAM holds {held}. "
            "Shorten the prompt, or close other programs."
        )


class NotFinite(LingEdgeError):
    """The model gave scores from which no token can be drawn."""

    def __init__(self) -> None:
        super().__init__("The model's scores are NaN or infinite, so its files are damaged. Quantize again.")


@dataclass
class Usage:
    """The counts and times of one generation. They are filled in as its tokens are taken."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, reused from earlier turns
    new_tokens: int = 0  # without the stop token
    queue_seconds: float = 0.0  # until its turn came
    prefill_seconds: float = 0.0  # from then, up to the first new token
    decode_steps: int = 0
    decode_seconds: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of the drafted ones
    finish: Finish | None = None  # None until it ends by itself
    stop_token: int | None = None  # that ended it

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
    inexact: bool = False  # even with a seed: see `Sequence.exact`
    cache_salt: str = ""  # only generations with the same salt reuse each other's states
    lead: float = 32  # it pauses when it is so many tokens ahead of its caller, who may have lost interest
    stepped: bool = False  # a `Stepper` replaces each token that it draws, so it takes no drafts


class Reading(NamedTuple):
    """This update says how much of the prompt has been read, beyond the part that was reused."""

    cached: int
    done: int


class Drawn(NamedTuple):
    """This update brings a new token, with the time and the counts of drafts up to it."""

    token: int
    time: float
    finish: Finish | None
    drafted: int
    accepted: int


class Ended(NamedTuple):
    """This is the last update. The sequence has given its memory back by then."""

    error: BaseException | None


Update = Reading | Drawn | Ended | Callable[[], object]


class Sequence:
    """A sequence holds a generation's tokens, settings and place in memory. Its caller writes only `taken`."""

    def __init__(
        self, prompt: Tokens, sampling: Sampling, stops: Collection[int], limit: int, extras: Extras, exact: bool
    ) -> None:
        """`limit` is the most new tokens."""
        self.prompt = prompt
        self.tokens = array("i", prompt.tobytes())
        self.sampling = sampling
        self.stops = stops
        self.limit = limit
        self.extras = extras
        # Under offloading the CPU may compute some experts, and it rounds differently. An exact sequence allows none
        # of that, and reuses no state that had any.
        self.exact = exact
        self.had_cpu_share = False
        self.number = 0  # in the order of arrival
        self.slot = -1  # while it has one
        self.pages: list[Page] = []
        self.length = 0  # the tokens that its state has taken in
        self.saved_length = 0  # of its last snapshot
        self.scored_length = 0  # the rows of the prompt that `on_logits` has had
        self.cached_length: int | None = None  # of the prompt, once its turn has come
        self.started = 0.0  # when that was
        self.hidden_states: Tensor | None = None  # of the prompt's last token, on the host
        self.sampler: Sampler  # from its first draw on
        self.match = Match()
        self.drafted = 0
        self.accepted = 0
        self.finish: Finish | None = None
        self.error: BaseException | None = None
        self.unsent: list[Update] = []
        self.updates: SimpleQueue[Update] = SimpleQueue()
        self.taken = 0  # of the new tokens

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def prefill_end(self) -> int:
        """The length from which it decodes. One that was set aside may have to read its own reply again."""
        return max(len(self.prompt), len(self.tokens) - 1)

    @property
    def prefilling(self) -> bool:
        return self.length < self.prefill_end or not self.generated

    @property
    def paused(self) -> bool:
        return self.generated - self.taken >= self.extras.lead

    @property
    def ended(self) -> bool:
        return bool(self.finish or self.error)

    def text(self) -> Tokens:
        return np.array(self.tokens, np.int32)

    def can_resume(self, length: int, has_hidden_states: bool) -> bool:
        """Says whether it could go on from a state after that many of its tokens."""
        if self.extras.prompt_logits and self.scored_length < len(self.prompt):
            return length <= self.scored_length
        return length < len(self.tokens) or (length == len(self.tokens) == len(self.prompt) and has_hidden_states)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.stops:
            self.finish = "stop"
        elif self.generated == self.limit:
            self.finish = "length"
        self.unsent.append(Drawn(token, time.perf_counter(), self.finish, self.drafted, self.accepted))

    def report_reading(self) -> None:
        assert self.cached_length is not None
        if not self.generated:
            self.unsent.append(Reading(self.cached_length, max(self.length - self.cached_length, 0)))

    def show(self, logits: Tensor, tokens: list[int]) -> None:
        assert self.extras.on_logits
        if later := self.extras.on_logits(logits, tokens):
            self.unsent.append(later)

    def send(self) -> None:
        for update in self.unsent:
            self.updates.put(update)
        self.unsent.clear()
