"""What a request may hold. A field that could change the answer is honoured or refused."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from ling_edge.chat.messages import map_strings
from ling_edge.chat.model import Options
from ling_edge.errors import LingEdgeError

MOST_CHOICES = 128
# For billing, routing and other servers' caches and hints.
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "keep_alive", "timings_per_token"),
    "stream_usage",
}
# The values at which these do nothing.
_NEUTRAL: dict[str, Any] = dict.fromkeys(("top_a", "mirostat", "min_tokens", "ignore_eos"), 0)
_NEUTRAL |= dict.fromkeys(("typical_p", "best_of", "add_generation_prompt", "preserve_thinking"), 1)
_NEUTRAL |= {"suffix": "", "modalities": ["text"], "verbosity": "medium", "reasoning_format": "auto"}
_NEUTRAL |= {"extra_body": {}, "options": {}}


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: v for k, v in fields.items() if v is not None and k not in _HARMLESS and v != _NEUTRAL.get(k)}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Request(_Closed):
    model: str = ""  # there is only one, whatever a client calls it
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    min_p: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | Annotated[list[str], Field(max_length=64)] = []

    def options(self, choice: int) -> Options:
        """Other servers take -1 for "none", and a top-p of 0 for the likeliest token."""
        return {
            "max_tokens": None if self.max_tokens == -1 else self.max_tokens,
            "temperature": self.temperature,
            "top_p": 1e-9 if self.top_p == 0 else self.top_p,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "seed": None if self.seed in (None, -1) else ((self.seed or 0) + choice) % 2**64,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "min_p": self.min_p,
            "logit_bias": self.logit_bias,
        }

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


class TemplateSwitches(_Closed):
    enable_thinking: bool | None = None
    thinking: bool | None = None
    thinking_option: Literal["on", "off"] | None = None


class JsonSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")  # where llama.cpp has it


class ChatRequest(Request):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    enable_thinking: bool | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    def options(self, choice: int) -> Options:
        options = super().options(choice)
        return options if self.max_completion_tokens is None else options | {"max_tokens": self.max_completion_tokens}

    @property
    def think(self) -> bool:
        switches = self.chat_template_kwargs
        said = (
            switches.enable_thinking,
            self.enable_thinking,
            switches.thinking,
            switches.thinking_option and switches.thinking_option == "on",
        )
        return next((bool(each) for each in said if each is not None), self.reasoning_effort not in ("none", "minimal"))

    @property
    def answer_schema(self) -> dict[str, Any] | None:
        form = self.response_format
        schema = form.json_schema.definition if form.json_schema else form.definition
        if form.type == "json_schema" and schema is None:
            raise LingEdgeError('response_format needs "json_schema": {"name": ..., "schema": ...} with that type.')
        return {"type": "object"} if form.type == "json_object" and schema is None else schema


class CompletionRequest(Request):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: list[Any] = list(self.prompt) if several else [self.prompt]
        if len(prompts) * self.n > MOST_CHOICES:
            raise LingEdgeError(f"That is {len(prompts) * self.n:,} choices, and a request may have {MOST_CHOICES}.")
        return prompts


def parse(body: bytes) -> Any:
    """JavaScript cuts strings between the halves of an emoji, so a half is read as U+FFFD."""
    try:
        return map_strings(json.loads(body), lambda text: re.sub("[\ud800-\udfff]", "\ufffd", text))
    except ValueError as error:
        raise LingEdgeError(f"The body is not JSON ({error}).") from None


def explain(error: ValidationError) -> str:
    first = error.errors(include_input=False)[0]
    place = ".".join(map(str, first["loc"]))[:100]
    if first["type"] == "extra_forbidden":
        return f"{place} is not supported, and ignoring it could change the answer. Leave it out."
    if first["loc"][:1] in (("prompt",), ("stop",)) and first["type"] != "missing":  # each form has its own error
        return "prompt must be text, token ids or a list of either, and stop up to 64 strings."
    return f"{place or 'The body'}: {first['msg']}."
