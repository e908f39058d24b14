"""What a tool's JSON schema says about its arguments."""

from collections.abc import Iterator, Mapping
from typing import Any

Schema = Mapping[str, Any]
_BRANCHING = ("$ref", "anyOf", "oneOf")


def alternatives(schema: Any, root: Schema, seen: set[int] | None = None) -> Iterator[Schema]:
    """The schemas that a value may follow, each with one type at most. A branch inherits the keys beside it."""
    seen = set() if seen is None else seen
    if not isinstance(schema, Mapping):
        yield {}
        return
    if id(schema) in seen:
        return
    seen.add(id(schema))
    branches = [*listed(schema, "anyOf"), *listed(schema, "oneOf")]
    own = _without(schema, *_BRANCHING)
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        branches = [target]
    elif not branches and len(listed(schema, "allOf")) == 1:
        branches = listed(schema, "allOf")
        own = _without(own, "allOf")
    found = (
        [own | dict(each) for branch in branches for each in alternatives(branch, root, seen)] if branches else [own]
    )
    for each in found:
        yield from [each | {"type": kind} for kind in listed(each, "type")] or [each]


def properties(schema: Schema) -> Schema:
    return found if isinstance(found := schema.get("properties"), Mapping) else {}


def constants(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def is_plain_text(schema: Schema) -> bool:
    """Whether any text of the right length will do. A strict tool's other strings are written as JSON."""
    constrained = schema.keys() & {"pattern", "format", "allOf", "not", "properties", "items", "enum", "const"}
    return schema.get("type", "string") == "string" and not constrained


def listed(schema: Schema, key: str) -> list[Any]:
    return list(value) if isinstance(value := schema.get(key), list | tuple) else []


def _without(schema: Schema, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in keys}
