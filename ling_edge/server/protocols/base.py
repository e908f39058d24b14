"""What the OpenAI protocols share. A field that could change the answer is honoured or refused."""

import json
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, ClassVar, Self, cast

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

from ling_edge.chat.messages import map_strings
from ling_edge.chat.model import Model
from ling_edge.engine.engine import Usage
from ling_edge.engine.sampling import OPTION_TYPES, Options
from ling_edge.errors import LingEdgeError
from ling_edge.server.defaults import RequestDefaults
from ling_edge.server.refusal import Refusal

Json = dict[str, Any]

MOST_CHOICES = 128
# These fields serve billing, routing and other servers' caches and hints.
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "keep_alive", "timings_per_token"),
    "stream_usage",
}
# These fields do nothing at these values.
_NEUTRAL: Json = {
    "add_generation_prompt": True,
    "best_of": 1,
    "extra_body": {},
    "ignore_eos": False,
    "min_tokens": 0,
    "mirostat": 0,
    "modalities": ["text"],
    "options": {},
    "preserve_thinking": True,
    "reasoning_format": "auto",
    "suffix": "",
    "top_a": 0,
    "typical_p": 1,
    "verbosity": "medium",
}
_SURROGATE = re.compile("[\ud800-\udfff]")
# Larger integers can be made to share one hash, and a dict of those takes quadratic time to fill.
_TokenId = Annotated[int, Field(gt=-(2**31), lt=2**31)]


class Closed(BaseModel):
    """A closed object refuses the fields that it does not know, unless they could not change the answer."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if not _is_idle(name, value)}


def _is_idle(name: str, value: Any) -> bool:
    return value is None or name in _HARMLESS or value == _NEUTRAL.get(name)


class StreamOptions(BaseModel):
    """These options say what a stream holds beside its choices."""

    include_usage: bool | None = None


_OPTION_FIELDS: Json = {name: (kind, None) for name, kind in OPTION_TYPES.items()}
_SamplingOptions: Any = create_model("SamplingOptions", __base__=Closed, **_OPTION_FIELDS)


class Request(_SamplingOptions):
    """A request of either protocol has these fields, and one for each of the sampling `Options`."""

    model: str = ""  # there is only one, whatever a client calls it
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: str | Annotated[list[str], Field(max_length=64, fail_fast=True)] = []
    # These two sampling options need more than their types.
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[_TokenId, float] | None = None

    @classmethod
    def from_body(cls, body: bytes) -> Self:
        """Parses and checks a body. JavaScript may cut an emoji in two, so a lone surrogate is read as U+FFFD."""
        try:
            fields = map_strings(json.loads(body), lambda text: _SURROGATE.sub("\ufffd", text))
        except ValueError as error:
            raise LingEdgeError(f"The body is not JSON ({error}).") from None
        except RecursionError:
            raise LingEdgeError("The request is nested too deeply.") from None
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise LingEdgeError(_explain(error)) from None

    def options(self, choice: int) -> Options:
        """Returns the sampling options of a choice. Other servers take -1 for "none", and a top-p of 0 for greedy."""
        options = {name: getattr(self, name) for name in OPTION_TYPES}
        for name, unset in (("max_tokens", None), ("top_k", 0), ("seed", None)):
            if options[name] == -1:
                options[name] = unset
        if options["top_p"] == 0:
            options["top_p"] = 1e-9
        if options["seed"] is not None:
            options["seed"] = (options["seed"] + choice) % 2**64
        return cast(Options, options)

    @property
    def stops(self) -> list[str]:
        strings = [self.stop] if isinstance(self.stop, str) else self.stop
        return [string for string in strings if string]


def _explain(error: ValidationError) -> str:
    first = error.errors(include_input=False)[0]
    place = ".".join(map(str, first["loc"]))[:100]
    if first["type"] == "extra_forbidden":
        return f"{place} is not supported, and ignoring it could change the answer. Leave it out."
    if first["loc"][:1] in (("prompt",), ("stop",)) and first["type"] != "missing":  # each form has its own error
        return "prompt must be text, token ids or a list of either, and stop up to 64 strings."
    return f"{place or 'The body'}: {first['msg']}."


class Adapter(ABC):
    """An adapter turns one request into the bytes of its answer.

    Making one checks the request, on any thread. Only `output` runs the model. A whole answer is its streamed pieces
    joined, so the two agree.
    """

    request_class: ClassVar[type[Request]]
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    needs_model: ClassVar[bool] = True

    def __init__(
        self, model: Model, name: str, body: bytes, check: Callable[[], object], defaults: RequestDefaults | None = None
    ) -> None:
        """`check` is called as the model runs, and raises to stop it."""
        self.request = self.request_class.from_body(body)
        self.streams = self.request.stream
        self._model = model
        self._check = check
        self.usages: list[Usage] = []  # one for each choice that has started
        self._heading = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        model.checked_sampling(self.request.options(0))
        self._prepare()

    @abstractmethod
    def _prepare(self) -> None:
        """Checks and encodes the prompts, each once for all of its choices."""

    @abstractmethod
    def _choices(self) -> Iterator[Iterator[Json]]:
        """Yields the pieces of each choice. One choice is run to its end before the next is asked for."""

    def _whole_choice(self, pieces: list[Json]) -> Json:
        return _joined(pieces)

    def output(self) -> Iterator[bytes]:
        """Yields the answer, already encoded, which takes a small part of the memory that its objects would."""
        return self._events() if self.streams else self._whole()

    @classmethod
    def error_body(cls, refusal: Refusal) -> Json:
        return refusal.body

    def opening_events(self) -> bytes:
        """Returns what precedes the output of a stream."""
        return b""

    def keep_alive(self) -> bytes:
        """Returns an event that adds nothing to a stream."""
        return b": working\n\n"

    def closing_events(self, refusal: Refusal | None) -> bytes:
        """Returns what follows the output of a stream."""
        error = _event(refusal.body) if refusal else b""
        return error + b"data: [DONE]\n\n"

    def _events(self) -> Iterator[bytes]:
        heading = self._heading | {"object": self.chunk_object}
        for index, pieces in enumerate(self._choices()):
            for piece in pieces:
                yield _event(heading | {"choices": [_numbered(index, piece)]})
        if self.request.stream_options.include_usage:
            yield _event(heading | {"choices": [], "usage": self._usage()})

    def _whole(self) -> Iterator[bytes]:
        heading = self._heading | {"object": self.whole_object}
        yield _compact(heading).removesuffix(b"}") + b',"choices":['
        for index, pieces in enumerate(self._choices()):
            separator = b"," if index else b""
            yield separator + _compact(_numbered(index, self._whole_choice(list(pieces))))
        yield b'],"usage":' + _compact(self._usage()) + b"}"

    def _usage(self) -> Json:
        prompts = self.usages[:: self.request.n]
        read = sum(each.prompt_tokens for each in prompts)
        written = sum(each.new_tokens for each in self.usages)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }


def _numbered(index: int, piece: Json) -> Json:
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


def _event(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()  # in ASCII, since some readers also split lines at U+2028


def _compact(data: Json) -> bytes:
    return json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
