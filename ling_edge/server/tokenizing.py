"""The adapters for /tokenize and /detokenize. Each reads llama.cpp's fields and vLLM's, and answers with both."""

from abc import abstractmethod
from collections.abc import Iterator

from pydantic import AliasChoices, Field, StrictInt

from ling_edge.errors import LingEdgeError
from ling_edge.server.protocols.base import Adapter, compact
from ling_edge.server.protocols.requests.base import Request
from ling_edge.server.protocols.requests.chat_completions import ChatRequest
from ling_edge.server.protocols.requests.tolerance import Json
from ling_edge.server.refusal import Refusal


class TokenizeRequest(ChatRequest):
    """This request holds raw text, or a conversation as /v1/chat/completions takes it."""

    text: str | None = Field(None, validation_alias=AliasChoices("content", "prompt"))
    messages: list[Json] = Field([], fail_fast=True)
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False
    # Ling's prompts begin with no special token, so there is none to add.
    add_special: bool = Field(False, validation_alias=AliasChoices("add_special", "add_special_tokens"))


class DetokenizeRequest(Request):
    """This request holds token ids."""

    tokens: list[StrictInt] = Field(fail_fast=True, description="a list of token ids")


class _Lookup(Adapter):
    """A lookup is answered by the tokenizer alone, with one object, so it has no events."""

    needs_model = False

    @abstractmethod
    def _answer(self) -> Json: ...

    def _prepare(self) -> None:
        self.streams = False

    def _whole(self) -> Iterator[bytes]:
        yield compact(self._answer())

    def _events(self) -> Iterator[bytes]:
        return iter(())

    def opening_events(self) -> bytes:
        return b""

    def keep_alive(self) -> bytes:
        return b""

    def closing_events(self, refusal: Refusal | None) -> bytes:
        return b""


class Tokenize(_Lookup):
    """This adapter gives the tokens that the model would read, even if the context cannot hold them."""

    request: TokenizeRequest
    request_class = TokenizeRequest

    def _answer(self) -> Json:
        tokens = self._tokens()
        answer: Json = {"tokens": tokens, "count": len(tokens), "max_model_len": self._model.context}
        if self.request.return_token_strs:
            answer["token_strs"] = list(map(self._model.files.vocabulary.tokenizer.id_to_token, tokens))
        if self.request.with_pieces:
            pieces = {token: {"id": token, "piece": self._piece(token)} for token in set(tokens)}
            answer["tokens"] = [pieces[token] for token in tokens]
        return answer

    def _tokens(self) -> list[int]:
        request = self.request
        if (request.text is None) == (not request.messages):
            raise LingEdgeError("Give either a text, as content or prompt, or a conversation, as messages.")
        if request.text is None:
            return self._model.history.encode(request.conversation(), request.settings(self._defaults)).tokens
        vocabulary = self._model.files.vocabulary
        return vocabulary.encode(request.text if request.parse_special else vocabulary.quote(request.text))

    def _piece(self, token: int) -> str | list[int]:
        """Returns a token's text, or its bytes if they are only a part of a character."""
        data = self._model.grammars.tokenizer.decode_bytes([token])
        try:
            return data.decode()
        except UnicodeDecodeError:
            return list(data)


class Detokenize(_Lookup):
    """This adapter gives the text of token ids."""

    request: DetokenizeRequest
    request_class = DetokenizeRequest

    def _answer(self) -> Json:
        vocabulary = self._model.files.vocabulary
        if not all(0 <= token < vocabulary.size for token in self.request.tokens):
            raise LingEdgeError(f"Token ids must lie between 0 and {vocabulary.size - 1}.")
        text = vocabulary.tokenizer.decode(self.request.tokens, skip_special_tokens=False)
        return {"content": text, "prompt": text}
