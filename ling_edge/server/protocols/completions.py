"""The adapter for OpenAI's Completions, which evaluation harnesses use to score text."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Annotated, Any

from pydantic import Field, StrictInt

from ling_edge.chat.events import Text
from ling_edge.chat.model import Prompt
from ling_edge.chat.reply import ReplyStream
from ling_edge.engine.sampling import Options
from ling_edge.errors import LingEdgeError
from ling_edge.server.protocols.choices import ChoicesAdapter
from ling_edge.server.protocols.logprobs import MOST_TOP_LOGPROBS, Logprobs
from ling_edge.server.protocols.requests.base import MOST_CHOICES, ChoicesRequest
from ling_edge.server.protocols.requests.tolerance import Json

MOST_ECHOED_LOGPROBS = 3_000_000  # about 100 MB of JSON

_USUAL_MAX_TOKENS = 16
_FIRST_ERROR_ONLY = Field(fail_fast=True)
_Texts = Annotated[list[str], _FIRST_ERROR_ONLY]
_TokenIds = Annotated[list[StrictInt], _FIRST_ERROR_ONLY]


class CompletionRequest(ChoicesRequest):
    """This is the body of a request to /v1/completions."""

    unsupported = ChoicesRequest.unsupported | {"response_format": "Ask for JSON in a conversation instead."}
    off_values = ChoicesRequest.off_values | {"response_format": {"type": "text"}}

    prompt: str | _Texts | _TokenIds | Annotated[list[_TokenIds], _FIRST_ERROR_ONLY] = Field(
        description="text, token ids or a list of either"
    )
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    @property
    def echo_only(self) -> bool:
        return self.echo and self.max_tokens == 0

    def options(self, defaults: Options, choice: int = 0) -> Options:
        options = super().options(defaults | {"max_tokens": defaults.get("max_tokens") or _USUAL_MAX_TOKENS}, choice)
        if self.echo_only:  # one token is drawn all the same, and dropped
            options["max_tokens"] = 1
        return options


class Completions(ChoicesAdapter):
    """This adapter continues raw text or token ids."""

    request: CompletionRequest
    request_class = CompletionRequest
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    empty_piece = {"text": ""}

    def _prepare(self) -> None:
        super()._prepare()
        request = self.request
        choices = len(request.prompts) * request.n
        if choices > MOST_CHOICES:
            raise LingEdgeError(f"That is {choices:,} choices, and a request may have {MOST_CHOICES}.")
        self._prompts = [self._model.text_prompt(each, request.stops, request.cache_salt) for each in request.prompts]
        if request.echo and request.logprobs is not None:
            tokens = sum(len(prompt.tokens) for prompt in self._prompts)
            echoed = request.n * tokens * (request.logprobs + 1)
            if echoed > MOST_ECHOED_LOGPROBS:
                raise LingEdgeError(
                    f"That would echo {echoed:,} log-probabilities, and a request may have {MOST_ECHOED_LOGPROBS:,}. "
                    "Lower n or logprobs, or send fewer prompts at a time."
                )

    def _choices(self) -> Iterator[Iterator[Json]]:
        for given, prompt in zip(self.request.prompts, self._prompts, strict=True):
            echo: Json = {}  # the first choice fills in this piece, and the others repeat it
            for number in range(self.request.n):
                yield self._choice(given, prompt, number, echo)

    def _choice(self, given: str | list[int], prompt: Prompt, number: int, echo: Json) -> Iterator[Json]:
        request = self.request
        makes_echo = request.echo and number == 0
        scores = None
        hooks = self._hooks
        if request.logprobs is not None:
            scores = Logprobs(self._model, request.logprobs)
            hooks = hooks._replace(on_logits=scores.on_logits, prompt_logits=makes_echo)
        return self._pieces(given, prompt, self._start(prompt, number, hooks), scores, echo)

    def _pieces(
        self, given: str | list[int], prompt: Prompt, stream: ReplyStream, scores: Logprobs | None, echo: Json
    ) -> Iterator[Json]:
        request = self.request
        makes_echo = request.echo and not echo
        usage = stream.reply.usage

        def piece(text: str, most_tokens: int | None = None) -> Json:
            return {"text": text, "logprobs": scores.take_for_completion(most_tokens) if scores else None}

        if scores and makes_echo:
            scores.open_with(prompt.tokens[0])
        elif scores and echo:
            scores.skip(prompt.tokens)
        texts = (event.text for event in stream.events() if isinstance(event, Text))
        first = list(islice(texts, 1))  # by now the prompt has been scored
        if makes_echo:
            text = given if isinstance(given, str) else "".join(self._model.files.vocabulary.decode(given))
            echo |= piece(text, len(prompt.tokens))
        if echo:
            yield echo
        if request.echo_only:
            usage.new_tokens = 0
            yield piece("", 0) | {"finish_reason": "length"}
            return
        yield from map(piece, chain(first, texts))
        yield piece("") | {"finish_reason": usage.finish}
