"""Writes grammars in llguidance's dialect of Lark, for an answer in JSON and for the values of strict tools."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ling_edge.chat.parsing.signatures import Signature
from ling_edge.chat.parsing.values import spelling
from ling_edge.chat.schemas import Schema, constants, is_free_text, is_plain_text

# Left free, whitespace is where a model that would rather write something else goes on for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def answer_grammar(schema: Schema) -> str:
    return "\n".join(["start: BREAKS? answer", r"BREAKS: /\n{1,2}/", f"answer: {_json(schema)}"])


def value_grammars(signature: Signature) -> Iterator[tuple[int, str, str]]:
    """Yields the number of a variant, a key and the grammar of its value, for each value that is not free text."""
    root = signature.function.get("parameters") or {}
    for number, variant in enumerate(signature.variants):
        for key in variant.keys:
            value_type = variant.value_type(key)
            if not value_type.is_listed and not any(map(is_free_text, value_type.schemas)):
                yield number, key, _value_grammar(value_type.schemas, root)


def _value_grammar(schemas: Sequence[Schema], root: Schema) -> str:
    rules = {}
    for number, schema in enumerate(schemas):
        name = "V" if constants(schema) else "v"  # one terminal, whose name is in capitals, holds any number of them
        rules[f"{name}{number}"] = _value(schema, root)
    return "\n".join([f"start: {' | '.join(rules)}", *(f"{name}: {rule}" for name, rule in rules.items())])


def _json(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}"


def _value(schema: Schema, root: Schema) -> str:
    if known := constants(schema):
        return " | ".join(json.dumps(spelling(value), ensure_ascii=False) for value in known)
    if not is_plain_text(schema):
        return _json(_standalone(schema, root))
    return f"/(?s:.{{{_length(schema, 'minLength') or 0},{_length(schema, 'maxLength')}}})/"


def _length(schema: Schema, key: str) -> str:
    value = schema.get(key)
    return str(value) if isinstance(value, int) else ""


def _standalone(part: Schema, root: Schema) -> Schema:
    """A part of a schema is compiled alone, so one that has references takes the whole along as a definition."""
    rerooted = _rerooted(part)
    if rerooted == part:
        return part
    return rerooted | {"$defs": {"root": _rerooted(root)}}


def _rerooted(node: Any) -> Any:
    """Returns a copy whose local references lead into the definition `root`."""
    if isinstance(node, list):
        return [_rerooted(item) for item in node]
    if not isinstance(node, Mapping):
        return node
    copy = {key: _rerooted(value) for key, value in node.items()}
    reference = node.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        copy["$ref"] = f"#/$defs/root{reference[1:]}"
    return copy
