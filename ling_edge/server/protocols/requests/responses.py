"""The body of a request to /v1/responses."""

from typing import Annotated, Any

from pydantic import Field

from ling_edge.errors import LingEdgeError
from ling_edge.server.protocols.requests.base import ONE_CHOICE_ONLY, Request
from ling_edge.server.protocols.requests.conversation import (
    AnswerFormat,
    ConversationRequest,
    Transcript,
    content_blocks,
)
from ling_edge.server.protocols.requests.packed_reasoning import unpack
from ling_edge.server.protocols.requests.tolerance import Json, Tolerant, ignored
from ling_edge.server.protocols.requests.tools import CUSTOM_ARGUMENT, function_name

_STATELESS = "This server stores nothing, so set store to false and send the whole conversation as input."


class TextConfig(Tolerant):
    """This says what form the answer takes."""

    format: AnswerFormat | None = None


class ResponsesRequest(ConversationRequest):
    """This request has a flat list of items, in which reasoning, text and each call stand apart."""

    unsupported = (
        Request.unsupported
        | ONE_CHOICE_ONLY
        | dict.fromkeys(("previous_response_id", "conversation", "prompt"), _STATELESS)
        | {"background": "Stream the response instead."}
    )

    input: str | Annotated[list[Json], Field(min_length=1, fail_fast=True)] = Field(
        description="a string, or a list of at least one item"
    )
    instructions: str | None = None
    text: TextConfig = TextConfig()
    include: list[str] = Field([], fail_fast=True)
    metadata: Json = {}

    @property
    def _items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    def _answer_format(self) -> AnswerFormat:
        return self.text.format or self.response_format

    def _tools(self) -> list[Any]:
        tools = list(self.tools)
        for item in self._items:
            match item:
                case {"type": "additional_tools" | "tool_search_output", "tools": list(more)}:
                    tools += more
        return tools

    def _messages(self) -> list[Json]:
        transcript = Transcript()
        if self.instructions:
            transcript.add("system", self.instructions)
        for item in self._items:
            kind = item.get("type") or ("message" if "role" in item else "item_reference")
            _add_item(transcript, item | {"type": kind})
        return transcript.messages


def _add_item(transcript: Transcript, item: Json) -> None:
    match item:
        case {"type": "message", "role": "assistant"}:
            transcript.add_answer(content_blocks(item.get("content")))
        case {"type": "message", "role": role, "content": content}:
            transcript.add(role, content)
        case {"type": "reasoning"}:
            packed = unpack(item.get("encrypted_content"))
            transcript.add_reasoning(packed or _text(item.get("content")) or _text(item.get("summary")))
        case {"type": "function_call" | "custom_tool_call" as kind, "name": str(name)}:
            arguments = item.get("arguments") if kind == "function_call" else {CUSTOM_ARGUMENT: item.get("input")}
            transcript.add_call(item.get("call_id"), function_name(name, item.get("namespace")), arguments)
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            transcript.add("tool", item.get("output"), tool_call_id=item.get("call_id"))
        case {"type": "item_reference", "id": _}:
            raise LingEdgeError(f"An input item cannot refer to an earlier one by its id. {_STATELESS}")
        case {"type": "additional_tools" | "tool_search_output"}:
            pass  # these join the request's tools
        case {"type": str(kind)} if kind not in ("message", "function_call", "custom_tool_call", "item_reference"):
            if text := _text(item.get("content") or item.get("output")):
                transcript.add("user", text)
            else:
                ignored.add("input item of type", kind)
        case _:
            raise LingEdgeError("Each input item must be a message with a role and content, or a call with a name.")


def _text(content: Any) -> str:
    texts = (block.get("text") for block in content_blocks(content) if isinstance(block, dict))
    return "\n".join(text for text in texts if isinstance(text, str))
