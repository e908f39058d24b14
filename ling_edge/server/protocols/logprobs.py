"""Reports the model's own log-probabilities, before temperature, penalties and grammars."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ling_edge.chat.model import Model

MOST_TOP_LOGPROBS = 20
_LEAST = -9999.0  # JSON has no infinity


class _Scored(NamedTuple):
    token: int
    logprob: float | None
    best_tokens: list[int]
    best_logprobs: list[float]


class Logprobs:
    """This collects the scores of one choice's tokens, until they are taken for the next piece of the answer."""

    def __init__(self, model: Model, count: int) -> None:
        """`count` is how many of the likeliest tokens are reported at each position."""
        self._model = model
        self._count = count
        self._tokenizer = model.grammars.tokenizer
        self._waiting: list[_Scored] = []
        self._spellings: dict[int, str] = {}  # so that a long answer holds each spelling once
        self._offset = 0  # in characters, of the next token

    def open_with(self, token: int) -> None:
        """Adds a prompt's first token, which has no score."""
        self._waiting.append(_Scored(token, None, [], []))

    def skip(self, tokens: list[int]) -> None:
        """Moves the text offset past tokens that were scored elsewhere."""
        self._offset += sum(map(self._characters, tokens))

    def on_logits(self, logits: Tensor, tokens: Sequence[int]) -> Callable[[], None]:
        """The engine may be some tokens ahead, so the scores are added only by the function that this returns."""
        scores = (logits + self._model.engine.bias).log_softmax(1).nan_to_num(_LEAST, neginf=_LEAST)
        own = scores[range(len(tokens)), list(tokens)].tolist()
        best = scores.topk(self._count)
        scored = map(_Scored, tokens, own, best.indices.tolist(), best.values.tolist())
        return partial(self._waiting.extend, scored)

    def take_for_chat(self, answering: bool) -> dict[str, Any]:
        """Takes the waiting scores in the form of a chat. Those of reasoning, calls and markers are dropped."""

        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            return {"token": self._spelling(token), "logprob": logprob, "bytes": list(self._bytes(token))}

        content = []
        for each in self._take():
            if answering and not self._tokenizer.is_special_token(each.token):
                best = list(map(entry, each.best_tokens, each.best_logprobs))
                content.append(entry(each.token, each.logprob) | {"top_logprobs": best})
        return {"content": content}

    def take_for_completion(self, most: int | None = None) -> dict[str, Any]:
        taken = self._take(most)
        offsets = []
        for each in taken:
            offsets.append(self._offset)
            self._offset += self._characters(each.token)
        return {
            "tokens": [self._spelling(each.token) for each in taken],
            "token_logprobs": [each.logprob for each in taken],
            "top_logprobs": [self._best_and_own(each) for each in taken],
            "text_offset": offsets,
        }

    def _take(self, most: int | None = None) -> list[_Scored]:
        taken = self._waiting[:most]
        del self._waiting[:most]
        return taken

    def _best_and_own(self, scored: _Scored) -> dict[str, float] | None:
        if scored.logprob is None:
            return None
        best = dict(zip(map(self._spelling, scored.best_tokens), scored.best_logprobs, strict=True))
        best[self._spelling(scored.token)] = scored.logprob
        return best

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    def _characters(self, token: int) -> int:
        """Counts the characters that begin in a token, which are its bytes other than UTF-8's continuations."""
        return sum(byte & 0xC0 != 0x80 for byte in self._bytes(token))

    def _spelling(self, token: int) -> str:
        if token not in self._spellings:
            self._spellings[token] = _spelled(self._bytes(token))
        return self._spellings[token]


def _spelled(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
