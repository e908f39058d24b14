"""Works out which keys a tool takes, and which of them a call may still write."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from ling_edge.chat.parsing.values import ValueType
from ling_edge.chat.schemas import MOST_STEPS, Schema, alternatives, listed, properties

_MOST_VARIANTS = 500


class Variant:
    """A variant is one of the objects that a tool's parameters allow. Most tools have only one."""

    def __init__(self, schema: Schema, root: Schema, strict: bool, most_steps: int) -> None:
        self._schema = schema
        self._root = root
        self._strict = strict
        self._most_steps = most_steps  # for reading the schema of one value
        self._types: dict[str | None, ValueType] = {}
        self.required = dict.fromkeys(key for key in listed(schema, "required") if isinstance(key, str))
        self.keys = dict.fromkeys(map(str, properties(schema))) | self.required
        # JSON Schema allows other keys by default, but a tool that lists its keys reads no others.
        others = schema.get("additionalProperties", not properties(schema) and not strict)
        self.takes_other_keys = others is not False or "patternProperties" in schema

    def value_type(self, key: str) -> ValueType:
        named = key if key in properties(self._schema) else None
        if named not in self._types:
            schema = self._other_values() if named is None else properties(self._schema)[key]
            self._types[named] = ValueType(list(alternatives(schema, self._root, self._most_steps)), self._strict)
        return self._types[named]

    def _other_values(self) -> Schema:
        """Keys are not matched against patterns, which could take any time. A value may follow any pattern's schema."""
        patterns = self._schema.get("patternProperties")
        schemas = [self._schema.get("additionalProperties"), *(patterns.values() if isinstance(patterns, dict) else ())]
        return {"anyOf": [each for each in schemas if isinstance(each, Mapping)]}

    def next_keys(self, written: frozenset[str]) -> Iterator[str]:
        """A strict tool's keys come in the schema's order, so none may pass a required one."""
        keys = list(self.keys)
        if self._strict:
            last = max((place for place, key in enumerate(keys) if key in written), default=-1)
            keys = [key for place, key in enumerate(keys) if place > last or key in self.required]
        for key in keys:
            if key not in written:
                yield key
                if self._strict and key in self.required:
                    return


class Signature:
    """A signature is a tool on offer. Its schema is read only once the tool is called."""

    def __init__(self, function: Schema) -> None:
        self.function = function
        self.name: str = function["name"]
        self.strict = bool(function.get("strict"))

    @cached_property
    def variants(self) -> tuple[Variant, ...]:
        root = self.function.get("parameters") or {}
        objects = [each for each in alternatives(root, root) if each.get("type", "object") == "object"]
        if not 0 < len(objects) <= _MOST_VARIANTS:
            objects = [{**root, "additionalProperties": True}]
        return tuple(Variant(each, root, self.strict, MOST_STEPS // len(objects)) for each in objects)


class Filled(NamedTuple):
    """This says which keys a call has written, and which variants of its tool agree with its arguments so far."""

    variants: tuple[Variant, ...]
    keys: frozenset[str] = frozenset()

    @property
    def is_complete(self) -> bool:
        return any(self.keys.issuperset(variant.required) for variant in self.variants)

    @property
    def takes_other_keys(self) -> bool:
        return any(variant.takes_other_keys for variant in self.variants)

    def next_keys(self) -> set[str]:
        return {key for variant in self.variants for key in variant.next_keys(self.keys)}

    def value_types(self, key: str) -> list[ValueType]:
        return [variant.value_type(key) for variant in self.variants]

    def with_key(self, key: str) -> "Filled":
        fitting = tuple(variant for variant in self.variants if key in variant.keys or variant.takes_other_keys)
        return Filled(fitting or self.variants, self.keys | {key})

    def with_value(self, key: str, text: str) -> "Filled":
        if len(self.variants) == 1:
            return self
        pairs = zip(self.variants, self.value_types(key), strict=True)
        fitting = tuple(variant for variant, value_type in pairs if value_type.allows(value_type.read(text)))
        return Filled(fitting or self.variants, self.keys)
