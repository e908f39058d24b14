"""Reads a tool call. Strings are written raw and other values as JSON, so only the schema tells "123" from 123."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ling_edge.chat.bounds import require_bounded
from ling_edge.chat.schemas import Schema, alternatives, constants, is_plain_text, listed, properties
from ling_edge.errors import LingEdgeError

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
FIRST_KEY = "<arg_key>"
HEADING = re.compile(r"\s*+([^\s<\\{]*+)(?:\s|\\n?)*+")  # the name; the model sometimes spells a line break
_KEY = re.compile(r"<arg_key>([^<]*+)</arg_key>(?:\s|\\n)*+<arg_value>")
_VALUE_END = "</arg_value>"
_TYPE_NAMES: dict[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
}


def can_close(text: str) -> bool:
    """Says whether a marker after this much of a call ends it. Otherwise the marker is part of a value."""
    return "<arg_value>" not in text or bool(re.search(rf"{_VALUE_END}(?:[\s.,]|\\n)*+\Z", text[-200:]))


def parse_call(text: str, functions: Mapping[str, Schema]) -> dict[str, Any]:
    """Reads the text between a call's tags. `functions` holds the definitions on offer, by name."""
    name = HEADING.findall(text[:1000])[0]
    function = functions.get(name, {})
    root = function.get("parameters") or {}
    objects = list(alternatives({"anyOf": [root, *listed(root, "allOf")]}, root))

    def typed(key: str, value: str) -> Any:
        schemas = [properties(each)[key] for each in objects if key in properties(each)]
        schemas = schemas or [each.get("additionalProperties") for each in objects]
        return _typed(value, list(alternatives({"anyOf": schemas}, root)), bool(function.get("strict")))

    written = dict(_arguments(text))
    arguments = {key: typed(key, value) for key, value in written.items()}
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _arguments(text: str) -> Iterator[tuple[str, str]]:
    """A value runs to the last closing tag before the next key, so it may hold markers of its own."""
    key = None
    start = 0
    searched = 0
    for found in _KEY.finditer(text):
        end = text.rfind(_VALUE_END, searched, found.start())
        searched = found.end()
        if key is not None and end >= 0:
            yield key, text[start:end]
        if key is None or end >= 0:
            key = found[1].strip()
            start = found.end()
    if key is None:
        return
    end = text.rfind(_VALUE_END, start)
    if end >= 0:
        yield key, text[start:end]
    else:
        yield key, text[start:].rstrip().removesuffix(CLOSE).rstrip("\n")


def _typed(text: str, schemas: list[Schema], strict: bool) -> Any:
    """Returns the text itself or the JSON value that it spells, whichever the schemas ask for."""
    enums = {id(enum): enum for enum in map(constants, schemas)}.values()  # many branches may inherit one list
    if any(text in enum for enum in enums):
        return text
    try:
        value = json.loads(text)
        # A value must be fit to send to the client, and to come back in the next turn.
        require_bounded(value, "An argument")
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError, LingEdgeError):
        return text
    strings = [each for each in schemas if each.get("type") == "string" and not constants(each)]
    if not strings or (strict and not any(map(is_plain_text, strings))):
        return value
    type_names = _TYPE_NAMES.get(type(value), ())
    if any(each.get("type") in type_names for each in schemas) or any(value in enum for enum in enums):
        return value
    return text
