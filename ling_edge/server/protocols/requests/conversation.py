"""What the three protocols for conversations share. Each request is translated into the form of Chat Completions."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal

from pydantic import Field

from ling_edge.chat.settings import ChatSettings
from ling_edge.errors import LingEdgeError
from ling_edge.server.defaults import RequestDefaults
from ling_edge.server.protocols.requests.base import Request
from ling_edge.server.protocols.requests.thinking import ThinkingFields, thinking_settings
from ling_edge.server.protocols.requests.tolerance import Json, Tolerant
from ling_edge.server.protocols.requests.tools import Toolbox


class JsonSchema(Tolerant):
    """This wraps the schema of an answer."""

    definition: Json | None = Field(default=None, alias="schema")


class AnswerFormat(JsonSchema):
    """The format says whether the answer is free text or JSON. Only Chat Completions nests the schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema = JsonSchema()

    @property
    def enforced_schema(self) -> Json | None:
        for schema in (self.json_schema.definition, self.definition):
            if schema is not None:
                return schema
        return None if self.type == "text" else {"type": "object"}


class ConversationRequest(Request, ThinkingFields):
    """This request asks for the next turn of a conversation."""

    tools: list[Json] = Field([], fail_fast=True)
    tool_choice: str | Json = Field("auto", description="a string or an object")
    parallel_tool_calls: bool = True
    response_format: AnswerFormat = AnswerFormat()
    chat_template_kwargs: ThinkingFields = ThinkingFields()
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @abstractmethod
    def _messages(self) -> list[Json]:
        """Returns the conversation in the form of Chat Completions."""

    def _answer_format(self) -> AnswerFormat:
        return self.response_format

    def _tools(self) -> list[Any]:
        return self.tools

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self._tools())

    def conversation(self) -> list[Json]:
        """Returns the messages for the model, which continues the last one if it is the assistant's."""
        messages = self._messages()
        assistant_is_last = bool(messages) and messages[-1].get("role") == "assistant"
        continues = self.continue_final_message
        if continues and self.add_generation_prompt:
            raise LingEdgeError("continue_final_message and add_generation_prompt cannot both be true. Set only one.")
        if not assistant_is_last and (continues or self.add_generation_prompt is False):
            raise LingEdgeError(
                "Only a last message of the assistant can be continued. "
                "Add one, or leave out continue_final_message and add_generation_prompt."
            )
        if assistant_is_last and (continues is False or self.add_generation_prompt):
            return [*messages, {"role": "assistant", "content": ""}]  # to continue this is to begin a new turn
        return messages

    def settings(self, defaults: RequestDefaults) -> ChatSettings:
        think, budget = thinking_settings([self.chat_template_kwargs, self], defaults)
        return ChatSettings(
            think=think,
            reasoning_budget=budget,
            tools=self.toolbox.functions,
            tool_choice=self.toolbox.choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            schema=self._answer_format().enforced_schema,
            stop=self.stops,
            cache_salt=self.cache_salt,
        )


class Transcript:
    """A transcript collects messages. Messages and Responses split an assistant's turn into pieces, which it joins."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add(self, role: Any, content: Any, **fields: Any) -> None:
        self.messages.append({"role": role, "content": content, **fields})

    def add_reasoning(self, text: str) -> None:
        """A reply has its reasoning first, so reasoning that follows an answer begins another turn."""
        turn = self._turn()
        if turn["content"] or turn["tool_calls"]:
            turn = self._new_turn()
        if text:
            turn["reasoning_content"].append(text)

    def add_answer(self, parts: Iterable[Any]) -> None:
        self._turn()["content"] += parts

    def add_call(self, call_id: Any, name: str, arguments: Any) -> None:
        self._turn()["tool_calls"].append(function_call(call_id, name, arguments))

    def _turn(self) -> Json:
        if self.messages and self.messages[-1]["role"] == "assistant":
            return self.messages[-1]
        return self._new_turn()

    def _new_turn(self) -> Json:
        self.add("assistant", [], reasoning_content=[], tool_calls=[])
        return self.messages[-1]


def function_call(call_id: Any, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def content_blocks(content: Any) -> list[Any]:
    """Returns a message's content as a list, in which a string has become a block of text."""
    if content is None:
        return []
    blocks = content if isinstance(content, list) else [content]
    return [text_part(block) if isinstance(block, str) else block for block in blocks]
