"""What Chat Completions and Completions share: an answer that is a list of choices."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from ling_edge.chat.batching import started_ahead
from ling_edge.engine.sequence import Usage
from ling_edge.server.protocols.base import Adapter, compact, data_event
from ling_edge.server.protocols.errors import openai_error
from ling_edge.server.protocols.requests.base import ChoicesRequest
from ling_edge.server.protocols.requests.tolerance import Json
from ling_edge.server.refusal import Refusal

_WINDOW = 16  # choices of one request that run or wait at a time, so that other requests get in between
_DONE = b"data: [DONE]\n\n"


class ChoicesAdapter(Adapter):
    """This adapter makes each choice in pieces. A whole answer is its streamed pieces joined, so the two agree."""

    request: ChoicesRequest
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    empty_piece: ClassVar[Json]

    @abstractmethod
    def _choices(self) -> Iterator[Iterator[Json]]:
        """Starts each choice, and yields its pieces. Those of one choice are all taken before the next one's."""

    def _numbered_choices(self) -> Iterator[tuple[int, Iterator[Json]]]:
        return enumerate(started_ahead(self._choices(), _WINDOW))

    def _prepare(self) -> None:
        self._heading = {"id": f"{self.id_prefix}-{self._id}", "created": int(time.time()), "model": self._name}

    def _whole_choice(self, pieces: list[Json]) -> Json:
        return _joined(pieces)

    def opening_events(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        """The SDKs discard comments, and many clients fail on a chunk that has no choice."""
        return self._chunk(choices=[numbered(0, self.empty_piece)])

    def closing_events(self, refusal: Refusal | None) -> bytes:
        if refusal:
            return data_event(openai_error(refusal)) + _DONE
        if self.request.stream_options.include_usage:
            return self._chunk(choices=[], usage=self._usage(), timings=self._timings()) + _DONE
        return _DONE

    def _chunk(self, **fields: Any) -> bytes:
        return data_event(self._heading | {"object": self.chunk_object} | fields)

    def _events(self) -> Iterator[bytes]:
        for index, pieces in self._numbered_choices():
            for piece in pieces:
                timings = {"timings": self._timings()} if "finish_reason" in piece else {}
                yield self._chunk(choices=[numbered(index, piece)], **timings)

    def _whole(self) -> Iterator[bytes]:
        yield compact(self._heading | {"object": self.whole_object}).removesuffix(b"}") + b',"choices":['
        for index, pieces in self._numbered_choices():
            separator = b"," if index else b""
            yield separator + compact(numbered(index, self._whole_choice(list(pieces))))
        yield b"]," + compact({"usage": self._usage(), "timings": self._timings()}).removeprefix(b"{")

    def _total(self) -> Usage:
        """Adds up the choices so far. A prompt counts once, however many choices it has."""
        choices = self.usages
        prompts = choices[:: self.request.n]
        of_prompts = ("prompt_tokens", "cached_tokens", "prefill_seconds")
        of_choices = ("new_tokens", "decode_steps", "decode_seconds", "drafted_tokens", "accepted_tokens")
        sums: Json = {name: sum(getattr(each, name) for each in prompts) for name in of_prompts}
        sums |= {name: sum(getattr(each, name) for each in choices) for name in of_choices}
        return Usage(**sums)

    def _usage(self) -> Json:
        total = self._total()
        return {
            "prompt_tokens": total.prompt_tokens,
            "completion_tokens": total.new_tokens,
            "total_tokens": total.prompt_tokens + total.new_tokens,
            "prompt_tokens_details": {"cached_tokens": total.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": sum(reply.reasoning_tokens for reply in self._replies)},
        }

    def _timings(self) -> Json:
        """Returns the counts and speeds under llama.cpp's names, which front ends know."""
        total = self._total()
        return {
            "cache_n": total.cached_tokens,
            "prompt_n": total.prompt_tokens - total.cached_tokens,
            "prompt_ms": 1000 * total.prefill_seconds,
            "prompt_per_token_ms": 1000 / total.prefill_speed if total.prefill_speed else 0.0,
            "prompt_per_second": total.prefill_speed,
            "predicted_n": total.new_tokens,
            "predicted_ms": 1000 * total.decode_seconds,
            "predicted_per_token_ms": 1000 / total.decode_speed if total.decode_speed else 0.0,
            "predicted_per_second": total.decode_speed,
            "draft_n": total.drafted_tokens,
            "draft_n_accepted": total.accepted_tokens,
        }


def numbered(index: int, piece: Json) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None} | piece


def _joined(pieces: Iterable[Any]) -> Any:
    """Concatenates strings and lists, and joins dicts key by key. The pieces are left as they are."""
    present = [piece for piece in pieces if piece is not None]
    if not present:
        return None
    if isinstance(present[0], str):
        return "".join(present)
    if isinstance(present[0], list):
        return [item for piece in present for item in piece]
    keys = dict.fromkeys(key for piece in present for key in piece)
    return {key: _joined(piece.get(key) for piece in present) for key in keys}
