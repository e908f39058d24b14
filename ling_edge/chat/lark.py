"""Writes the grammar of a reply in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ling_edge.chat.schemas import Schema, alternatives, constants, is_plain_text, listed, properties
from ling_edge.errors import LingEdgeError

# Left free, whitespace is where a model that would rather write something else goes on for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_COMMON_RULES = (
    "TEXT: /(?s:.+)/",
    r"NL: /\n{1,2}/",
    "text: TEXT? ((<think> | </think> | <tool_call> | <tool_response> | </tool_response>) TEXT?)*",
)


class ReplyForm(NamedTuple):
    """A reply of this form calls some of the functions or, unless it must call one, is text or JSON of the schema."""

    think: bool
    schema: Schema | None
    functions: list[Schema]
    must_call: bool


def write_grammar(form: ReplyForm) -> str:
    rules = list(_COMMON_RULES)
    answers = []
    if form.functions:
        names = [f"f{number}" for number in range(len(form.functions))]
        for name, function in zip(names, form.functions, strict=True):
            rules += _call_rules(name, function)
        rules.append(f"call: <tool_call> ({' | '.join(names)}) </tool_call>")
        rules.append("calls: call (NL? call)*")
        answers.append("calls")
    if not form.must_call and form.schema is None:
        answers.append("TEXT? (call TEXT?)*")
    if not form.must_call and form.schema is not None:
        rules.append(f"answer: {_json(form.schema)}")
        answers.append("answer")
    start = f"NL? ({' | '.join(answers)})"
    if form.think:
        start = f"TEXT? </think> {start}"
    if form.think and form.functions:  # a call may come before the reasoning is closed
        start += " | TEXT? calls"
    return "\n".join([f"start: {start}", *rules])


def _json(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}"


def _literal(value: Any) -> str:
    """Returns the terminal for a value as a call spells it: a string raw, and anything else as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return json.dumps(text, ensure_ascii=False)


def _call_rules(rule: str, function: Schema) -> list[str]:
    """Only a strict tool's arguments are held to their schema, and they come in its order."""
    heading = f"{_literal(function['name'])} NL?"
    if not function.get("strict"):
        return [f"{rule}: {heading} ({_argument('TEXT', 'text')})*"]
    root = function.get("parameters") or {}
    value_rules: list[str] = []

    def add_value_rule(schema: Schema) -> str:
        name = f"{rule}_{len(value_rules)}"
        if constants(schema):  # one terminal, whose name is in capitals, holds any number of constants
            name = name.upper()
        value_rules.append(f"{name}: {_value(schema, root)}")
        return name

    forms = []
    for parameters in alternatives(root, root):
        if "allOf" in parameters:
            raise LingEdgeError(f"The strict tool {function['name']} has an allOf as its parameters. Merge its parts.")
        required = {key for key in listed(parameters, "required") if isinstance(key, str)}
        arguments = []
        for key, schema in properties(parameters).items():
            names = [add_value_rule(each) for each in alternatives(schema, root)]
            argument = _argument(_literal(key), " | ".join(names))
            arguments.append(f"({argument})" if key in required else f"({argument})?")
        forms.append(f"{heading} {' '.join(arguments)}")
    return [f"{rule}: {' | '.join(forms)}", *value_rules]


def _argument(key: str, value: str) -> str:
    return f"<arg_key> {key} </arg_key> NL? <arg_value> ({value}) </arg_value> NL?"


def _value(schema: Schema, root: Schema) -> str:
    if known := constants(schema):
        return " | ".join(map(_literal, known))
    if not is_plain_text(schema):
        return _json(_standalone(schema, root))
    least = _length(schema, "minLength")
    most = _length(schema, "maxLength")
    if most is not None:
        return f"/(?s:.{{{least or 0},{most}}})/"
    if least:
        return f"/(?s:.{{{least},}})/"
    return "text"


def _length(schema: Schema, key: str) -> int | None:
    value = schema.get(key)
    return value if isinstance(value, int) else None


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
