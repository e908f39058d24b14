"""Checks a conversation before it is rendered. The template silently drops what it does not understand."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ling_edge.chat.template import Message
from ling_edge.errors import LingEdgeError

ROLES = ("system", "user", "assistant", "tool")


def checked_messages(messages: str | Sequence[Message]) -> list[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not messages:
        raise LingEdgeError("The conversation is empty. Give at least one message.")
    for message in messages:
        if not isinstance(message, Mapping) or message.get("role") not in ROLES:
            raise LingEdgeError(f"Each message must be a dict whose role is one of {', '.join(ROLES)}.")
        content = message.get("content")
        if not isinstance(content, str) and not (content is None and message["role"] == "assistant"):
            raise LingEdgeError(f"The content of a {message['role']} message must be a string.")
        for call in message.get("tool_calls") or ():
            function = call.get("function", call) if isinstance(call, Mapping) else None
            if not isinstance(function, Mapping) or not isinstance(function.get("arguments"), Mapping):
                raise LingEdgeError("A tool call and its arguments must be dicts. Parse them first if they are JSON.")
    return [{**message, "content": message.get("content") or ""} for message in messages]


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return [map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value
