"""Brings a conversation, as clients send it, into the one form that the template understands."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from ling_edge.chat.bounds import require_bounded
from ling_edge.chat.template import Message, Tool
from ling_edge.errors import LingEdgeError

THINK_START = "<think>"
THINK_END = "</think>"
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "function": "tool"}
_CALLS_FORM = "Tool calls must be dicts in a list, each with its function's name."
_MEDIA = {"image": "An image", "audio": "A recording", "video": "A video", "file": "A file", "document": "A file"}
_MEDIA_TYPE = re.compile(f"(?:input_)?({'|'.join(_MEDIA)})(?:_url)?")
_TEXT_TYPE = re.compile(r"(?:\w+_)?text|thinking|reasoning|refusal")


class JoinedText(str):
    """This text was sent in several parts. The line breaks between them are ours, and not the client's."""

    parts: Sequence[str]


def text_parts(text: str) -> Sequence[str]:
    """Returns the parts in which a checked message's text was sent."""
    return text.parts if isinstance(text, JoinedText) else [text]


def checked_messages(messages: str | Sequence[Message]) -> list[Message]:
    """Returns the messages with plain text as their content, and with mappings as their calls' arguments.

    Only the newest user message is refused for what it holds. A client sends the others again with every turn, so
    refusing one of them would end its session.
    """
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not messages or not isinstance(messages, Sequence):
        raise LingEdgeError("The conversation is empty or not a list. Give a list of at least one message.")
    sent: Sequence[Any] = messages
    roles = [_role(number, message) for number, message in enumerate(sent, 1)]
    newest = _newest_user_message(roles)
    normalized = [
        _question(message) if place == newest else _message(roles[place], message) for place, message in enumerate(sent)
    ]
    checked: list[Message] = []
    for role, run in groupby(normalized, key=lambda message: message["role"]):
        if role == "tool" and checked:
            checked += _in_order_of_calls(list(run), checked[-1].get("tool_calls", ()))
        else:
            checked += run
    return checked


def _role(number: int, message: Any) -> str:
    """Checks a message's outline, and returns its role as the template names it."""
    require_bounded(message, f"Message {number}")
    role = _ROLES.get(str(message.get("role"))) if isinstance(message, Mapping) else None
    if role is None:
        raise LingEdgeError(f"Message {number} must be a dict whose role is one of {', '.join(_ROLES)}.")
    if role in ("system", "user") and "content" not in message:
        raise LingEdgeError(f'Message {number} has no "content". Put its text there.')
    return role


def _newest_user_message(roles: list[str]) -> int | None:
    """Returns the place of the last user message, unless it has been answered. A last message is no answer yet."""
    for place in reversed(range(len(roles))):
        if roles[place] == "user":
            return place
        if roles[place] == "assistant" and place < len(roles) - 1:
            break
    return None


def _in_order_of_calls(results: list[Message], calls: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Ids are not rendered, so the model pairs results with calls by their order."""
    places: dict[str, int] = {}  # by the id's repr, since an id may be any JSON value
    for place, call in enumerate(calls):
        places.setdefault(repr(call.get("id")), place)
    try:
        return sorted(results, key=lambda result: places[repr(result.get("tool_call_id"))])
    except KeyError:
        return results


def _question(message: Message) -> Message:
    """Checks the newest user message, whose sender can still mend it."""
    parts = _parts(message["content"])
    for part in parts:
        if medium := _medium(part):
            # These opening words make Claude Code drop the attachment. Otherwise it merges it into each later message.
            kind = "image" if medium == _MEDIA["image"] else "PDF or other attachment"
            raise LingEdgeError(
                f"Could not process {kind}. {medium} is in the newest user message, and Ling takes no images or files. "
                "Send only text."
            )
    if any(_part_text(part) is None for part in parts):
        raise LingEdgeError("A message's content must be a string or a list of text parts. Ling takes no images.")
    return {"role": "user", "content": "\n".join(_part_text(part) or "" for part in parts)}


def _message(role: str, message: Message) -> Message:
    sent = message.get("content")
    parts = [_as_json(sent)] if role == "tool" and isinstance(sent, Mapping) else _parts(sent)
    if role != "assistant":
        identity = {"tool_call_id": message["tool_call_id"]} if "tool_call_id" in message else {}
        return {"role": role, "content": _text(parts)} | map_strings(identity, _valid_unicode)
    content = _text([part for part in parts if not _is_thought(part)])
    thoughts = [part for part in parts if _is_thought(part)]
    reasoning = _text(_parts(message.get("reasoning_content") or message.get("reasoning") or thoughts))
    if not reasoning and content.lstrip().startswith(THINK_START):
        reasoning, _, content = content.lstrip().removeprefix(THINK_START).partition(THINK_END)
        content = content.lstrip("\n")
    checked: dict[str, Any] = {"role": role, "content": content}
    if reasoning not in ("", content):  # reasoning that never closed was streamed as both
        checked["reasoning_content"] = reasoning
    if calls := _calls(message):
        checked["tool_calls"] = calls
    return checked


def _parts(content: Any) -> Sequence[Any]:
    if content is None:
        return []
    return content if isinstance(content, list | tuple) else [content]


def _is_thought(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("thinking", "reasoning", "redacted_thinking")


def _text(parts: Sequence[Any]) -> str:
    texts = [_valid_unicode(_described(part)) for part in parts]
    if len(texts) < 2:
        return "".join(texts)
    joined = JoinedText("\n".join(texts))
    joined.parts = texts
    return joined


def _described(part: Any) -> str:
    """Returns a part's text. The model is told of a part that it cannot read, so that it does not make one up."""
    text = _part_text(part)
    if text is not None:
        return text
    if _is_thought(part):  # the reasoning of another model, which only its maker can read
        return ""
    if medium := _medium(part):
        return f"[{medium} was left out here, because this model reads only text.]"
    return _as_json(part)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def _part_text(part: Any) -> str | None:
    """Returns the text of a text part. A tool's own JSON object, which may have a key "text" too, is not one."""
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping) and (len(part) == 1 or _TEXT_TYPE.fullmatch(str(part.get("type")))):
        return next((part[key] for key in ("text", "thinking", "refusal") if isinstance(part.get(key), str)), None)
    return None


def _medium(part: Any) -> str | None:
    """Names what a part holds if it is an image or the like."""
    found = _MEDIA_TYPE.fullmatch(str(part.get("type"))) if isinstance(part, Mapping) else None
    return _MEDIA[found[1]] if found else None


def _valid_unicode(text: str) -> str:
    """Replaces lone surrogates, which a JavaScript client leaves where it cuts text in the middle of an emoji."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _calls(message: Message) -> list[dict[str, Any]]:
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise LingEdgeError(_CALLS_FORM)
        return [_call(call) for call in calls]
    if call := message.get("function_call"):
        return [_call(call)]
    return []


def _call(call: Any) -> dict[str, Any]:
    match call:
        case {"custom": {"name": name, "input": text}}:  # the call of a tool that takes free text
            call = {**call, "function": {"name": name, "arguments": {"input": text}}}
    function = _function(call)
    if function is None:
        raise LingEdgeError(_CALLS_FORM)
    name = str(function.get("name") or "unnamed")
    identity = {"id": call["id"]} if "id" in call else {}
    checked = {"name": name, "arguments": _arguments(function.get("arguments"))}
    return map_strings(identity | {"type": "function", "function": checked}, _valid_unicode)


def _arguments(sent: Any) -> Mapping[str, Any]:
    """Arguments that are no JSON object are shown as they were sent, so that the error after them makes sense."""
    arguments = sent or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError, LingEdgeError):
            parsed = json.loads(arguments)
            require_bounded(parsed, "A call")
            arguments = {} if parsed is None else parsed
    return arguments if isinstance(arguments, Mapping) else {"arguments": sent}


def _function(entry: Any) -> Mapping[str, Any] | None:
    """Returns the function of a tool or a call, which may be wrapped in a key "function"."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    return function if isinstance(function, Mapping) else None


def functions(tools: Sequence[Tool]) -> dict[str, Mapping[str, Any]]:
    """Checks the tools, and returns each one's definition by its name."""
    require_bounded(tools, "The list of tools")
    found = {}
    for tool in tools:
        function = _function(tool)
        if function is None or not isinstance(function.get("name"), str):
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
