"""Arguments get the types that their schemas allow."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling_edge.chat.parsing.values import spelling
from tests.chat.scripts import TEXT, call, encode, parse, tool

INTEGER = {"type": "integer"}


def arguments(parameters, **written):
    replies = [
        parse(encode(call(**written), bytewise), think=False, tools=[tool("run", parameters)])
        for bytewise in (False, True)
    ]
    assert replies[0].calls == replies[1].calls
    [(_, found)] = replies[0].calls
    return found


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT, "null", "null"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": ["1", "2"]}, "3", "3"),
        ({"enum": [1, 2]}, "1", 1),
        ({"enum": ["low"]}, '"low"', "low"),
        ({"oneOf": [TEXT]}, "true", "true"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": ["string", "null"]}, "None", "None"),
        ({"type": ["boolean", "string"]}, "false", False),
        ({"type": "string", "nullable": True}, "null", None),
        ({"$ref": "#/$defs/a~1b", "nullable": True}, "null", None),
        ({"$ref": "#/$defs/a~1b"}, "123", "123"),
        ({"type": "STRING"}, "123", "123"),
        ({"type": "str"}, "123", "123"),
        ({"maxLength": 5}, "123", "123"),
        ({"type": "string", "anyOf": [{"minLength": 1}]}, "123", "123"),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": ["string", "null"]}]}, "5", "5"),
        ({"allOf": [{"type": "number"}, {"anyOf": [TEXT, INTEGER]}]}, "5", 5),
        ({"anyOf": [{"$ref": "#/properties/x"}, {"type": "array"}]}, "[1]", [1]),
        ({"anyOf": [INTEGER, {"type": "string", "enum": ["auto"]}]}, "5", 5),
        ({"type": "number"}, "NaN", "NaN"),
        (INTEGER, "5.0", 5),
        (INTEGER, '"5"', 5),
        (INTEGER, "five", "five"),
        ({"type": "BOOLEAN"}, "False", False),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "object"}, "{'a': (True, None)}", {"a": [True, None]}),
        ({"type": "array"}, '["a\n\tb"]', ["a\n\tb"]),
        ({"type": "array"}, json.dumps('["a"]'), ["a"]),
        ({"type": "array"}, '["\\ud800"]', '["\\ud800"]'),
        (True, '{"a": [1]}', {"a": [1]}),
        (True, '"quoted"', '"quoted"'),
        pytest.param(True, "[" * 200 + "]" * 200, "[" * 200 + "]" * 200, id="too deep to come back"),
    ],
)
def test_a_value_is_typed_by_its_schema(schema, text, value):
    found = arguments({"properties": {"x": schema}, "$defs": {"a/b": TEXT}}, x=text)["x"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(("unit", "size"), [("name", "7"), ("bytes", 7)])
def test_a_constant_chooses_the_branch_whether_it_comes_first_or_last(unit, size):
    named = {"properties": {"unit": {"const": "name"}, "size": TEXT}}
    counted = {"properties": {"unit": {"enum": ["bytes"]}, "size": INTEGER}}
    parameters = {"anyOf": [named, counted]}
    assert arguments(parameters, unit=unit, size=7) == {"unit": unit, "size": size}
    assert arguments(parameters, size=7, unit=unit) == {"unit": unit, "size": size}


def test_other_keys_are_typed_by_their_patterns():
    assert arguments({"patternProperties": {"^.*$": TEXT}}, port=80) == {"port": "80"}


def test_the_parts_of_an_all_of_are_merged():
    parts = [{"$ref": "#/$defs/base"}, {"properties": {"a": TEXT, "b": TEXT}, "required": ["b"]}]
    parameters = {"allOf": parts, "$defs": {"base": {"properties": {"a": {"type": ["integer", "string"]}}}}}
    assert arguments(parameters, a=1, b=2) == {"a": "1", "b": "2"}
    assert not parse(call(a=1), think=False, tools=[tool("run", parameters)]).calls


def test_schemas_that_branch_without_end_are_read_in_bounded_time():
    links = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"} for _ in range(2)]} for n in range(3000)}
    chain = {"properties": {"x": links["d0"]}, "$defs": links | {"d3000": TEXT}}
    assert arguments(chain, x=123) == {"x": "123"}
    product = TEXT | {"allOf": [{"anyOf": [{"minLength": n}, {"maxLength": n}]} for n in range(60)]}
    assert parse(call(x=123), think=False, tools=[tool("run", {"properties": {"x": product}})]).calls[0][1] == {
        "x": "123"
    }
    numbers = range(3000)
    wide = {"enum": list(numbers), "anyOf": [{"minimum": number} for number in numbers]}
    assert arguments({"properties": {"x": wide}}, x=7) == {"x": 7}


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text("a\"\\'\n é")
)
TYPE_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text("ab"), inner), max_leaves=5))
def test_any_value_comes_back_as_the_template_would_write_it(value):
    schema = {"type": TYPE_NAMES.get(type(value), "object")}
    assert arguments({"properties": {"x": schema}}, x=spelling(value)) == {"x": value}
