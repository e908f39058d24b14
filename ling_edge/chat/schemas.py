"""Reads what a tool's JSON schema says about its arguments."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Schema = Mapping[str, Any]

# The keywords that constrain a value, apart from those that `alternatives` resolves. The rest are annotations.
_CONSTRAINTS = {
    *("type", "const", "enum", "allOf", "not", "if", "then", "else", "$dynamicRef", "$recursiveRef", "$schema"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
    *("contains", "minContains", "maxContains"),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("required", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}
_TYPE_COUNT = 7  # JSON Schema has no more, so a longer list repeats itself or is wrong


def alternatives(schema: Any, root: Schema) -> Iterator[Schema]:
    """Yields the schemas that a value may follow, each with one type at most. A branch inherits the keys beside it.

    Each part is visited once and passes on a bounded number of keys, so the time is linear however parts are linked.
    """
    seen = set[int]()
    pending: list[tuple[Any, dict[str, Any]]] = [(schema, {})]
    while pending:
        part, inherited = pending.pop()
        if not isinstance(part, Mapping):
            yield from _by_type(inherited)
        elif id(part) not in seen:
            seen.add(id(part))
            own, branches = _split(part, root)
            merged = inherited | own
            pending += [(branch, merged) for branch in reversed(branches)]
            if not branches:
                yield from _by_type(merged)


def _split(schema: Schema, root: Schema) -> tuple[dict[str, Any], list[Any]]:
    """Returns the schema's own constraints, and its branches."""
    own = {key: value for key, value in schema.items() if key in _CONSTRAINTS}
    reference = schema.get("$ref")
    if isinstance(reference, str):
        return own, [_target(reference, root)]
    branches = [*listed(schema, "anyOf"), *listed(schema, "oneOf")]
    if not branches and len(listed(schema, "allOf")) == 1:
        branches = list(own.pop("allOf"))
    return own, branches


def _target(reference: str, root: Schema) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        if not isinstance(target, Mapping):
            return None
        target = target.get(key)
    return target


def _by_type(schema: dict[str, Any]) -> list[Schema]:
    kinds = listed(schema, "type")[:_TYPE_COUNT]
    return [schema | {"type": kind} for kind in kinds] or [schema]


def properties(schema: Schema) -> Schema:
    found = schema.get("properties")
    return found if isinstance(found, Mapping) else {}


def constants(schema: Schema) -> Sequence[Any]:
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def is_plain_text(schema: Schema) -> bool:
    """Says whether any text of the right length will do. A strict tool's other strings are written as JSON."""
    constrained = schema.keys() & {"pattern", "format", "allOf", "not", "properties", "items", "enum", "const"}
    return schema.get("type", "string") == "string" and not constrained


def listed(schema: Schema, key: str) -> Sequence[Any]:
    value = schema.get(key)
    return value if isinstance(value, list | tuple) else ()
