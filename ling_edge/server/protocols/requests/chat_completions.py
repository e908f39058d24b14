"""The body of a request to /v1/chat/completions."""

from typing import Any

from pydantic import Field

from ling_edge.server.protocols.logprobs import MOST_TOP_LOGPROBS
from ling_edge.server.protocols.requests.base import ChoicesRequest, Request
from ling_edge.server.protocols.requests.conversation import ConversationRequest, function_call
from ling_edge.server.protocols.requests.tolerance import Json
from ling_edge.server.protocols.requests.tools import CUSTOM_ARGUMENT


class ChatRequest(ConversationRequest, ChoicesRequest):
    """This request is in the model's own form already, apart from calls to custom tools."""

    unsupported = (
        Request.unsupported
        | dict.fromkeys(("modalities", "audio"), "Ling writes only text.")
        | {"functions": "Send them as tools."}
    )
    off_values = Request.off_values | {"modalities": ["text"]}

    messages: list[Json] = Field(fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP_LOGPROBS)

    def _messages(self) -> list[Json]:
        return list(map(_with_function_calls, self.messages))


def _with_function_calls(message: Json) -> Json:
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(_as_function_call, calls))} if isinstance(calls, list) else message


def _as_function_call(call: Any) -> Any:
    match call:
        case {"custom": {"name": str(name), "input": text}}:
            return function_call(call.get("id"), name, {CUSTOM_ARGUMENT: text})
    return call
