"""Reads a tool call. Strings are written raw and other values as JSON, so only the schema tells "123" from 123."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ling_edge.chat.messages import functions
from ling_edge.chat.template import Tool

Schema = Mapping[str, Any]
_ARGUMENT = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*(?=<arg_key>|\Z)", re.DOTALL)
_NAME = re.compile(r"\s*([^\s<\\]*)")


def parse_call(text: str, tools: Sequence[Tool]) -> dict[str, Any]:
    name = _NAME.findall(text)[0]
    parameters = functions(tools).get(name, {}).get("parameters") or {}
    schemas, others = parameters.get("properties") or {}, parameters.get("additionalProperties")
    arguments = {
        key.strip(): _typed(value, list(alternatives(schemas.get(key.strip(), others), parameters)))
        for key, value in _ARGUMENT.findall(text)
    }
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def alternatives(schema: Any, root: Schema, seen: set[int] | None = None) -> Iterator[Schema]:
    """The schemas that a value may follow, each with one type at most."""
    seen = set() if seen is None else seen
    if not isinstance(schema, Mapping):
        yield {}
        return
    if id(schema) in seen:
        return
    seen.add(id(schema))
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        branches = [target]
    else:
        branches = [*_listed(schema, "anyOf"), *_listed(schema, "oneOf")]
        branches += _listed(schema, "allOf") if len(_listed(schema, "allOf")) == 1 else []
    for branch in branches:
        yield from alternatives(branch, root, seen)
    if not branches:
        kinds = _listed(schema, "type")
        yield from ({**schema, "type": kind} for kind in kinds) if kinds else [schema]


def constants(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema, "enum")


def _listed(schema: Schema, key: str) -> list[Any]:
    return list(value) if isinstance(value := schema.get(key), list | tuple) else []


def _typed(text: str, schemas: list[Schema]) -> Any:
    kinds = [schema.get("type") for schema in schemas]
    if any(text in constants(schema) for schema in schemas):
        return text
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return text
    if "string" not in kinds:
        return value
    kind = {type(None): "null", list: "array", dict: "object"}.get(type(value))
    return value if kind and kind in kinds else text
