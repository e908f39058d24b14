"""The body of a request to /v1/messages or /v1/messages/count_tokens."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic import Field

from ling_edge.chat.settings import ChatSettings
from ling_edge.engine.sampling import Options
from ling_edge.errors import LingEdgeError
from ling_edge.server.defaults import RequestDefaults
from ling_edge.server.protocols.requests.base import ONE_CHOICE_ONLY, Request
from ling_edge.server.protocols.requests.conversation import (
    AnswerFormat,
    ConversationRequest,
    Transcript,
    content_blocks,
    text_part,
)
from ling_edge.server.protocols.requests.packed_reasoning import unpack
from ling_edge.server.protocols.requests.thinking import LARGEST_BUDGET
from ling_edge.server.protocols.requests.tolerance import Json, Tolerant, ignored

# Claude Code opens its system prompt with this line. It differs between conversations, which defeats the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class OutputConfig(Tolerant):
    """This says how hard the model thinks, and what form its answer takes."""

    effort: str | None = None
    format: AnswerFormat | None = None


class MessagesRequest(ConversationRequest):
    """This request is in Anthropic's form, in which a message is a list of content blocks."""

    unsupported = (
        Request.unsupported
        | ONE_CHOICE_ONLY
        | {
            "thread": "This server stores no conversations, so send all of the messages.",
            "compaction": "Ask for a summary in a message instead.",
        }
    )

    messages: list[Json] = Field(fail_fast=True)
    system: str | list[Any] = Field("", description="a string or a list of text blocks")
    output_config: OutputConfig = OutputConfig()
    output_format: AnswerFormat | None = None

    @property
    def only_warms_cache(self) -> bool:
        return self.max_tokens == 0

    def options(self, defaults: Options, choice: int = 0) -> Options:
        options = super().options(defaults, choice)
        if self.only_warms_cache:  # the engine reads a prompt only to draw a token, which is then dropped
            options["max_tokens"] = 1
        return options

    def efforts(self) -> list[str | None]:
        return [self.output_config.effort, *super().efforts()]

    def settings(self, defaults: RequestDefaults) -> ChatSettings:
        if defaults.reasoning_budget is None:  # clients size max_tokens for an answer, unless they ask for thinking
            defaults = replace(defaults, reasoning_budget=LARGEST_BUDGET)
        settings = super().settings(defaults)
        match self.tool_choice:
            case {"disable_parallel_tool_use": True}:
                return replace(settings, parallel_tool_calls=False)
        return settings

    def _answer_format(self) -> AnswerFormat:
        return self.output_config.format or self.output_format or self.response_format

    def _tools(self) -> list[Any]:
        """The client's own tools have the type "custom" or none, and are what the other protocols call functions."""
        return [
            tool | {"type": "function", "parameters": tool.get("input_schema")}
            if tool.get("type") in (None, "custom")
            else tool
            for tool in self.tools
        ]

    def _messages(self) -> list[Json]:
        if not self.messages:
            raise LingEdgeError("messages is empty. Give at least one message.")
        transcript = Transcript()
        _add_system(transcript, self.system)
        for number, message in enumerate(self.messages, 1):
            match message:
                case {"role": "system"}:  # it stays where it is, since moving it would change the start of the prompt
                    _add_system(transcript, message.get("content"))
                case {"role": "user", "content": content}:
                    _add_user(transcript, content)
                case {"role": "assistant", "content": content}:
                    _add_assistant(transcript, content)
                case _:
                    raise LingEdgeError(f"Message {number} needs content, and the role user, assistant or system.")
        return transcript.messages


def _add_system(transcript: Transcript, content: Any) -> None:
    texts = []
    for block in content_blocks(content):
        match block:
            case {"text": str(text)}:
                texts.append(_BILLING_HEADER.sub("", text))
            case {"type": str(kind)}:
                ignored.add("system block of type", kind)
    if parts := [text_part(text) for text in texts if text]:
        transcript.add("system", parts)


def _add_user(transcript: Transcript, content: Any) -> None:
    """Tool results become messages of their own, ahead of whatever else the user says."""
    blocks = content_blocks(content)
    others = []
    for block in blocks:
        match block:
            case {"type": "tool_result"}:
                label = [text_part("Error:")] if block.get("is_error") else []
                parts = [*label, *_parts(block.get("content"))]
                transcript.add("tool", parts, tool_call_id=block.get("tool_use_id"))
            case _:
                others.append(block)
    if others or not blocks:
        transcript.add("user", list(_parts(others)))


def _add_assistant(transcript: Transcript, content: Any) -> None:
    for block in content_blocks(content):
        match block:
            case {"type": "thinking", "thinking": str(text)} if text:
                transcript.add_reasoning(text)
            case {"type": "thinking" | "redacted_thinking"}:
                transcript.add_reasoning(unpack(block.get("signature")))
            case {"type": "tool_use", "name": str(name)}:
                transcript.add_call(block.get("id"), name, block.get("input"))
            case _:
                transcript.add_answer(_parts([block]))


def _parts(content: Any) -> Iterator[Any]:
    """Yields content blocks. Those that wrap their text in a way of Anthropic's own become plain text."""
    waiting = content_blocks(content)[::-1]  # a stack, since blocks may be nested to any depth
    while waiting:
        match block := waiting.pop():
            case {"type": "tool_reference", "tool_name": str(text)}:
                yield text_part(text)
            case {"type": "document", "source": {"type": "text", "data": inner} | {"content": inner}} | {
                "type": "search_result" | "compaction",
                "content": inner,
            }:
                labels = [block.get(key) for key in ("title", "source", "context")]
                yield from (text_part(label) for label in labels if isinstance(label, str))
                waiting += content_blocks(inner)[::-1]
            case _:
                yield block
