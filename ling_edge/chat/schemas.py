"""Reads what a tool's JSON schema says about its arguments, in the dialects that clients use."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = Mapping[str, Any]

# A schema without a type is taken to mean the type that its keywords apply to.
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains"),
    },
    "object": {
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    },
}
# The keywords that constrain a value, apart from those that `alternatives` resolves. The rest are annotations.
_CONSTRAINTS = {"enum", "format", "not", "if", "then", "else", "$dynamicRef", "$recursiveRef", "$schema"}
_CONSTRAINTS.update(*_KEYWORDS.values())
_TYPES = {name: name for name in ("string", "number", "integer", "boolean", "null", "array", "object")}
_TYPES |= dict(str="string", float="number", int="integer", bool="boolean", list="array", dict="object")
MOST_STEPS = 100_000  # unions within an allOf multiply, so a small schema can have any number of alternatives


class _Conjunction(NamedTuple):
    """This is a linked list of schemas that a value must all follow."""

    first: Any
    rest: "_Conjunction | None"


def alternatives(schema: Any, root: Schema, most_steps: int = MOST_STEPS) -> Iterator[Schema]:
    """Yields the schemas that a value may follow, with references, unions and `allOf` resolved.

    Each has one type at most, and its constants in `enum`. If there are too many, the last stands for all the rest.
    """
    pending: list[tuple[Schema, _Conjunction | None]] = [({}, _Conjunction(schema, None))]
    seen: dict[tuple[int, int, int], object] = {}  # the values keep the ids in use
    steps = 0
    while pending and steps < most_steps:
        known, remaining = pending.pop()
        steps += 1
        if remaining is None:
            yield from _by_type(known)
            continue
        part, rest = remaining
        visit = (id(known), id(part), id(rest))
        if not isinstance(part, Mapping):
            pending.append((known, rest))
        elif visit not in seen:
            seen[visit] = (known, part, rest)
            own = _constraints(part)
            steps += _size(own) + sum(_size(known[key]) + _size(own[key]) for key in own.keys() & known.keys())
            choices = [(_intersection(known, own), each) for each in _continuations(part, rest, root)]
            if part.get("nullable") is True:
                choices.append((_intersection(known, {"type": ["null"]}), rest))
            steps += len(choices) + len(listed(part, "allOf"))
            pending += reversed(choices)
    if pending:
        yield from _by_type(pending[0][0])


def _size(value: Any) -> int:
    return len(value) if isinstance(value, Mapping | list | tuple) else 0


def _constraints(schema: Schema) -> Schema:
    """Returns the schema's own constraints, with its types in a list and a constant as an `enum`."""
    own = {key: schema[key] for key in _CONSTRAINTS if key in schema}
    if "const" in schema:
        own["enum"] = [schema["const"]]
    names = [_TYPES.get(str(name).lower()) for name in listed(schema, "type") or [schema.get("type")]]
    if all(names):
        own["type"] = list(dict.fromkeys(names))
    return own


def _continuations(schema: Schema, rest: _Conjunction | None, root: Schema) -> list[_Conjunction | None]:
    """Returns what a value must follow beside the schema's own constraints, once for each branch of its union."""
    for part in reversed(listed(schema, "allOf")):
        rest = _Conjunction(part, rest)
    if isinstance(schema.get("$ref"), str):
        rest = _Conjunction(_target(schema["$ref"], root), rest)
    branches = [*listed(schema, "anyOf"), *listed(schema, "oneOf")]
    return [_Conjunction(branch, rest) for branch in branches] or [rest]


def _target(reference: str, root: Schema) -> Any:
    target: Any = root
    for escaped in unquote(reference).split("/")[1:]:
        key = escaped.replace("~1", "/").replace("~0", "~")
        if isinstance(target, Mapping):
            target = target.get(key)
        elif isinstance(target, list) and key.isdecimal() and len(key) < 10 and int(key) < len(target):
            target = target[int(key)]
        else:
            return None
    return target


def _intersection(first: Schema, second: Schema) -> Schema:
    if not second:
        return first
    both = {**second, **first}
    for key in sorted(first.keys() & second.keys()):
        if first[key] is second[key]:
            continue
        if key == "type":
            both[key] = _common_types(first[key], second[key])
        elif key == "enum":
            spellings = set(map(repr, listed(second, key)))
            both[key] = [value for value in listed(first, key) if repr(value) in spellings]
        elif key == "required":
            both[key] = [*listed(first, key), *listed(second, key)]
        elif key == "properties":
            ours, theirs = properties(first), properties(second)
            shared = {name: {"allOf": [ours[name], theirs[name]]} for name in ours if name in theirs}
            both[key] = {**ours, **theirs, **shared}
        elif first[key] != second[key]:
            both["allOf"] = [*listed(both, "allOf"), {key: second[key]}]  # only a grammar reads these
    return both


def _common_types(first: Sequence[str], second: Sequence[str]) -> list[str]:
    def allows(names: Sequence[str], name: str) -> bool:
        return name in names or (name == "integer" and "number" in names)

    return [name for name in dict.fromkeys([*first, *second]) if allows(first, name) and allows(second, name)]


def _by_type(schema: Schema) -> list[Schema]:
    if "type" in schema:
        return [{**schema, "type": name} for name in schema["type"]]
    implied: list[Schema] = [
        {**schema, "type": name} for name, keywords in _KEYWORDS.items() if not keywords.isdisjoint(schema)
    ]
    return implied or [schema]


def properties(schema: Schema) -> Schema:
    found = schema.get("properties")
    return found if isinstance(found, Mapping) else {}


def constants(schema: Schema) -> Sequence[Any]:
    """Returns all the values that an alternative allows, or nothing if they cannot be listed."""
    return listed(schema, "enum") or {"boolean": (True, False), "null": (None,)}.get(schema.get("type", ""), ())


def allows_text(schema: Schema) -> bool:
    """Says whether an alternative allows strings that it does not list."""
    return schema.get("type", "string") == "string" and not constants(schema)


def is_plain_text(schema: Schema) -> bool:
    """Says whether any text of the right length will do. A strict tool's other strings are written as JSON."""
    return allows_text(schema) and not schema.keys() & {"pattern", "format", "allOf", "not"}


def is_free_text(schema: Schema) -> bool:
    return is_plain_text(schema) and not schema.keys() & {"minLength", "maxLength"}


def listed(schema: Schema, key: str) -> Sequence[Any]:
    value = schema.get(key)
    return value if isinstance(value, list | tuple) else ()
