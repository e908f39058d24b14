"""Brings a conversation, as clients send it, into the one form that the template understands. It drops any other."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import count, groupby
from typing import Any

from ling_edge.chat.template import Message, Tool
from ling_edge.errors import LingEdgeError

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "function": "tool"}


def checked_messages(messages: str | Sequence[Message]) -> list[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not messages or not isinstance(messages, Sequence):
        raise LingEdgeError("The conversation is empty or not a list. Give a list of at least one message.")
    checked: list[Message] = []
    for role, run in groupby(map(_message, count(1), messages), key=lambda message: message["role"]):
        # Ids are not rendered, so the model pairs results with calls by their order.
        ids = [call.get("id") for call in checked[-1].get("tool_calls", ())] if checked and role == "tool" else []
        batch = list(run)
        known = all(message.get("tool_call_id") in ids for message in batch)
        checked += sorted(batch, key=lambda message: ids.index(message.get("tool_call_id"))) if known else batch
    return checked


def _message(number: int, message: Any) -> Message:
    role = _ROLES.get(str(message.get("role"))) if isinstance(message, Mapping) else None
    if role is None:
        raise LingEdgeError(f"Message {number} must be a dict whose role is one of {', '.join(_ROLES)}.")
    if role != "assistant" and "content" not in message:
        raise LingEdgeError(f'Message {number} has no "content". Put its text there.')
    content = message.get("content")
    thoughts = []
    if role == "tool" and isinstance(content, Mapping):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, Mapping) and part.get("type") == "thinking"]
        content = [part for part in content if part not in thoughts]
    checked: dict[str, Any] = {"role": role, "content": _text(content)}
    if "tool_call_id" in message:
        checked["tool_call_id"] = message["tool_call_id"]
    reasoning = _text(message.get("reasoning_content") or message.get("reasoning") or thoughts)
    if reasoning not in ("", checked["content"]):  # reasoning that never closed was streamed as both
        checked["reasoning_content"] = reasoning
    if calls := message.get("tool_calls") or list(filter(None, [message.get("function_call")])):
        checked["tool_calls"] = list(map(_call, calls if isinstance(calls, list | tuple) else [None]))
    return checked


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts: list[Any] = [
        part.get("text", part.get("thinking", part.get("refusal"))) if isinstance(part, Mapping) else part
        for part in (content if isinstance(content, list | tuple) else [None])
    ]
    if not all(isinstance(text, str) for text in texts):
        raise LingEdgeError("A message's content must be a string or a list of text parts. Ling takes no images.")
    return "\n".join(texts)


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise LingEdgeError("Tool calls must be dicts in a list, each with its function's name.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise LingEdgeError(f"The arguments of a call to {function['name']} must be a JSON object.")
    known = {"id": call["id"]} if "id" in call else {}
    return {**known, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def functions(tools: Sequence[Tool]) -> dict[str, Mapping[str, Any]]:
    """Each tool's definition by its name."""
    found = {}
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise LingEdgeError('Each tool must be a function with a name: {"type": "function", "function": {...}}.')
        if not re.fullmatch(r"[^\s<\\{]{1,200}", function["name"]):
            raise LingEdgeError(f"{function['name'][:200]!r} cannot name a tool. Use letters, digits, _ and -.")
        parameters = function.get("parameters") or {}
        if not (isinstance(parameters, Mapping) and isinstance(parameters.get("properties") or {}, Mapping)):
            raise LingEdgeError(f"The parameters of {function['name']} must be the JSON schema of an object.")
        found[function["name"]] = function
    return found


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, int):  # first, for long lists of token ids
        return value
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    return [map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value
