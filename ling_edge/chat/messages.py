"""Brings a conversation, as clients send it, into the one form that the template understands."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from ling_edge.chat.bounds import require_bounded
from ling_edge.chat.template import Message, Tool
from ling_edge.errors import LingEdgeError

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "function": "tool"}
_CALLS_FORM = "Tool calls must be dicts in a list, each with its function's name."


def checked_messages(messages: str | Sequence[Message]) -> list[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not messages or not isinstance(messages, Sequence):
        raise LingEdgeError("The conversation is empty or not a list. Give a list of at least one message.")
    normalized = [_message(number, message) for number, message in enumerate(messages, 1)]
    checked: list[Message] = []
    for role, run in groupby(normalized, key=lambda message: message["role"]):
        if role == "tool" and checked:
            checked += _in_order_of_calls(list(run), checked[-1].get("tool_calls", ()))
        else:
            checked += run
    return checked


def _in_order_of_calls(results: list[Message], calls: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Ids are not rendered, so the model pairs results with calls by their order."""
    places: dict[str, int] = {}  # by the id's repr, since an id may be any JSON value
    for place, call in enumerate(calls):
        places.setdefault(repr(call.get("id")), place)
    try:
        return sorted(results, key=lambda result: places[repr(result.get("tool_call_id"))])
    except KeyError:
        return results


def _message(number: int, message: Any) -> Message:
    require_bounded(message, f"Message {number}")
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
        thoughts = [part for part in content if _is_thought(part)]
        content = [part for part in content if not _is_thought(part)]
    checked: dict[str, Any] = {"role": role, "content": _text(content)}
    if "tool_call_id" in message:
        checked["tool_call_id"] = message["tool_call_id"]
    reasoning = _text(message.get("reasoning_content") or message.get("reasoning") or thoughts)
    if reasoning not in ("", checked["content"]):  # reasoning that never closed was streamed as both
        checked["reasoning_content"] = reasoning
    if calls := _calls(message):
        checked["tool_calls"] = calls
    return checked


def _is_thought(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "thinking"


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list | tuple):
        texts = [_part_text(part) for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(texts)
    raise LingEdgeError("A message's content must be a string or a list of text parts. Ling takes no images.")


def _part_text(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return part
    return next((part[key] for key in ("text", "thinking", "refusal") if key in part), None)


def _calls(message: Message) -> list[dict[str, Any]]:
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise LingEdgeError(_CALLS_FORM)
        return [_call(call) for call in calls]
    if call := message.get("function_call"):
        return [_call(call)]
    return []


def _call(call: Any) -> dict[str, Any]:
    function = _named_function(call)
    if function is None:
        raise LingEdgeError(_CALLS_FORM)
    name = function["name"]
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
        require_bounded(arguments, f"A call to {name}")
    if not isinstance(arguments, Mapping):
        raise LingEdgeError(f"The arguments of a call to {name} must be a JSON object.")
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _named_function(entry: Any) -> Mapping[str, Any] | None:
    """Returns the function of a tool or a call, which may be wrapped in a key "function", if it has a name."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if isinstance(function, Mapping) and isinstance(function.get("name"), str):
        return function
    return None


def functions(tools: Sequence[Tool]) -> dict[str, Mapping[str, Any]]:
    """Checks the tools, and returns each one's definition by its name."""
    require_bounded(tools, "The list of tools")
    found = {}
    for tool in tools:
        function = _named_function(tool)
        if function is None:
            raise LingEdgeError('Each tool must be a function with a name: {"type": "function", "function": {...}}.')
        if not re.fullmatch(r"[^\s<\\{]{1,200}", function["name"]):
            raise LingEdgeError(f"{function['name'][:200]!r} cannot name a tool. Use letters, digits, _ and -.")
        parameters = function.get("parameters") or {}
        if not (isinstance(parameters, Mapping) and isinstance(parameters.get("properties") or {}, Mapping)):
            raise LingEdgeError(f"The parameters of {function['name']} must be the JSON schema of an object.")
        found[function["name"]] = function
    return found


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of a JSON value in which every string, keys included, has been changed."""
    if isinstance(value, int):  # first, for long lists of token ids
        return value
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value
