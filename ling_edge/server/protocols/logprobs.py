"""The model's own log-probabilities, before temperature, penalties and grammars."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ling_edge.chat.model import Model

_LEAST = -9999.0  # JSON has no infinity


class _Scored(NamedTuple):
    token: int
    logprob: float | None
    best: list[tuple[int, float]] | None


class Logprobs:
    def __init__(self, model: Model, count: int) -> None:
        self._model = model
        self._count = count
        self._tokenizer = model.grammars.tokenizer
        self._waiting: list[_Scored] = []
        self._characters = 0

    def open_with(self, token: int) -> None:
        """A prompt's first token has no score."""
        self._waiting.append(_Scored(token, None, None))

    def on_logits(self, logits: Tensor, tokens: Sequence[int]) -> None:
        scores = (logits + self._model.engine.sampler.bias).log_softmax(1).nan_to_num(_LEAST, neginf=_LEAST)
        own = scores[range(len(tokens)), list(tokens)].tolist()
        best = scores.topk(self._count)
        for token, logprob, ids, values in zip(tokens, own, best.indices.tolist(), best.values.tolist(), strict=True):
            self._waiting.append(_Scored(token, logprob, list(zip(ids, values, strict=True))))

    def take_for_chat(self, answering: bool) -> dict[str, Any]:
        """Those of reasoning, calls and markers are dropped."""

        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            return {"token": self._spelling(token), "logprob": logprob, "bytes": list(self._bytes(token))}

        taken = [each for each in self._waiting if answering and not self._tokenizer.is_special_token(each.token)]
        self._waiting = []
        return {
            "content": [entry(*each[:2]) | {"top_logprobs": [entry(*b) for b in each.best or ()]} for each in taken]
        }

    def take_for_completion(self, most: int | None = None) -> dict[str, Any]:
        taken = self._waiting[:most]
        offsets = []
        del self._waiting[:most]
        for each in taken:
            offsets.append(self._characters)
            self._characters += sum(byte & 0xC0 != 0x80 for byte in self._bytes(each.token))
        return {
            "tokens": [self._spelling(each.token) for each in taken],
            "token_logprobs": [each.logprob for each in taken],
            "top_logprobs": [
                None if best is None else {self._spelling(token): value for token, value in [*best, (own, logprob)]}
                for own, logprob, best in taken
            ],
            "text_offset": offsets,
        }

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    def _spelling(self, token: int) -> str:
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))
