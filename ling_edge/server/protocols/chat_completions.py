"""The adapter for OpenAI's Chat Completions."""

import json
import uuid
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from ling_edge.chat.model import Hooks
from ling_edge.engine.sampling import Options
from ling_edge.errors import LingEdgeError
from ling_edge.server.protocols.base import Adapter, Closed, Json, Request
from ling_edge.server.protocols.logprobs import MOST_TOP_LOGPROBS, Logprobs


class TemplateSwitches(Closed):
    """These are the ways in which clients switch thinking through `chat_template_kwargs`."""

    enable_thinking: bool | None = None
    thinking: bool | None = None
    thinking_option: Literal["on", "off"] | None = None


class JsonSchema(BaseModel):
    """This wraps the schema of an answer. Its name and its `strict` change nothing."""

    definition: Json = Field(alias="schema")


class ResponseFormat(Closed):
    """The response format says whether the answer is free text or JSON."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: Json | None = Field(default=None, alias="schema")  # where llama.cpp has it


class ChatRequest(Request):
    """This is the body of a request to /v1/chat/completions."""

    messages: list[Json] = Field(fail_fast=True)
    max_completion_tokens: int | None = None
    tools: list[Json] = Field([], fail_fast=True)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: TemplateSwitches = TemplateSwitches()
    enable_thinking: bool | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP_LOGPROBS)

    def options(self, choice: int) -> Options:
        options = super().options(choice)
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return options

    @property
    def think(self) -> bool:
        switches = self.chat_template_kwargs
        for switch in (switches.enable_thinking, self.enable_thinking, switches.thinking):
            if switch is not None:
                return switch
        if switches.thinking_option is not None:
            return switches.thinking_option == "on"
        return self.reasoning_effort not in ("none", "minimal")

    @property
    def answer_schema(self) -> Json | None:
        form = self.response_format
        schema = form.json_schema.definition if form.json_schema else form.definition
        if schema is not None or form.type == "text":
            return schema
        if form.type == "json_schema":
            raise LingEdgeError('response_format needs "json_schema": {"name": ..., "schema": ...} with that type.')
        return {"type": "object"}


class ChatCompletions(Adapter):
    """This adapter answers a conversation."""

    request: ChatRequest
    request_class = ChatRequest
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _prepare(self) -> None:
        request = self.request
        self._prompt = self._model.chat_prompt(
            request.messages,
            think=request.think,
            tools=request.tools,
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            schema=request.answer_schema,
            stop=request.stops,
        )

    def _choices(self) -> Iterator[Iterator[Json]]:
        return map(self._choice, range(self.request.n))

    def _choice(self, number: int) -> Iterator[Json]:
        request = self.request
        scores = None
        hooks = Hooks(self._check)
        if request.logprobs or request.top_logprobs:
            scores = Logprobs(self._model, request.top_logprobs)
            hooks = Hooks(self._check, scores.on_logits)
        stream = self._model.start(self._prompt, request.options(number), hooks)
        reply = stream.reply
        self.usages.append(reply.usage)

        def piece(**delta: Any) -> Json:
            answering = bool(delta.get("content"))
            return {"delta": delta, "logprobs": scores.take_for_chat(answering) if scores else None}

        yield piece(role="assistant", content="")
        for kind, text in stream:
            yield piece(content=text) if kind == "content" else piece(reasoning_content=text)
        for index, call in enumerate(reply.tool_calls):
            yield piece(tool_calls=[_sent_call(index, call)])
        called = reply.tool_calls and reply.usage.finish == "stop"
        yield piece() | {"finish_reason": "tool_calls" if called else reply.usage.finish}

    def _whole_choice(self, pieces: list[Json]) -> Json:
        choice = super()._whole_choice(pieces)
        message = choice.pop("delta")
        calls = message.get("tool_calls", ())
        for call in calls:
            del call["index"]
        if calls and not message["content"]:
            message["content"] = None
        return choice | {"message": message}


def _sent_call(index: int, call: Json) -> Json:
    """Returns a call as the protocol has it, with an id and with its arguments in a string."""
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    function = call["function"] | {"arguments": arguments}
    return call | {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "function": function}
