"""Reading replies and tool calls from text, however it is split."""

import time
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ling_edge.chat.calls import parse_call
from ling_edge.chat.reply import Reply, ReplyReader

PARAMETERS = {"properties": {"code": {"type": "string"}, "count": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": PARAMETERS}}]
CALL = "<tool_call>run\n<arg_key>code</arg_key>\n<arg_value>123</arg_value><arg_key>count</arg_key> <arg_value>123</arg_value>\n</tool_call>"  # noqa: E501
ARGUMENTS = {"code": "123", "count": 123}
TAGS = 'x = "</arg_value>"; y = "</tool_call>"'
CASES = [
    ("Hm.</think>\n\nYes: 1 < 2, and <b> is </think>", "Hm.", "Yes: 1 < 2, and <b> is </think>", []),
    ("never closed <", "never closed <", "", []),
    ("a</think>b<|role_end|>ignored", "a", "b", []),
    (f"I will call.{CALL}", "I will call.", "", [ARGUMENTS]),
    (f"Early.{CALL}</think>Done.", "Early.", "Done.", [ARGUMENTS]),
    (f"</think>{CALL}\n<tool_call>run\\n</tool_call>After.", "", "After.", [ARGUMENTS, {}]),
    (f"Hm.\n</think>Sure.\n{CALL}\n{CALL}\nDone.\n", "Hm.", "Sure.\nDone.", [ARGUMENTS] * 2),
    ("a\n\nb\n</think>c\n\nd\n", "a\n\nb", "c\n\nd\n", []),
    ("A <tool_call> or\n</think>The <tool_call> tag.<|role_end|>", "A <tool_call> or", "The <tool_call> tag.", []),
    ('</think><tool_call>{"name": "run"}</tool_call>', "", '<tool_call>{"name": "run"}</tool_call>', []),
    (f"</think>{CALL.removesuffix('</tool_call>')}<|role_end|>", "", "", [ARGUMENTS]),
    ("</think><tool_call>run<|role_end|>", "", "", [{}]),
    ("</think>" + CALL.replace("</arg_value>", "</arg_value>\\n."), "", "", [ARGUMENTS]),
    ("</think>" + CALL.replace("123", TAGS, 1), "", "", [{"code": TAGS, "count": 123}]),
    ("Only this.<|role_end|>", "", "Only this.", []),
    (f"</think>{CALL.replace('123', 'a </tool_call> b', 1)}", "", "", [{"code": "a </tool_call> b", "count": 123}]),
    (f"</think>Cut.{CALL[:-3]}", "", "Cut.", []),
    (
        "</think><tool_call>run<arg_key>code</arg_key><arg_value>a\n</think></arg_value>b</arg_value></tool_call>",
        "",
        "",
        [{"code": "a\n</think></arg_value>b"}],
    ),
]


@pytest.mark.parametrize(("text", "reasoning", "content", "calls"), CASES)
@settings(max_examples=15)
@given(cuts=st.sets(st.integers(0, 200), max_size=60))
def test_any_split_of_a_reply_reads_the_same(text, reasoning, content, calls, cuts):
    edges = [0, *sorted(cuts), None]
    reply = Reply()
    deltas = list(ReplyReader(reply, True, TOOLS).read(text[a:b] for a, b in pairwise(edges)))
    assert (reply.reasoning, reply.content) == (reasoning, content)
    assert [call["function"] for call in reply.tool_calls] == [{"name": "run", "arguments": call} for call in calls]
    assert "".join(delta.text for delta in deltas if delta.kind == "content") == content


def test_without_tools_a_call_is_plain_text():
    reply = Reply()
    list(ReplyReader(reply, False, ()).read([CALL]))
    assert (reply.content, reply.tool_calls) == (CALL, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"oneOf": [{"type": "string"}]}, "true", "true"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "string"}, "null", "null"),
        ({"$ref": "#/properties/y"}, "123", "123"),
        ({"anyOf": [{"$ref": "#/properties/x"}, {"type": "array"}]}, "[1]", [1]),
        ({"type": "number"}, "NaN", "NaN"),
        ({"anyOf": [{"type": "integer"}, {"type": "string", "enum": ["auto"]}]}, "5", 5),
        ({"type": ["boolean", "string"]}, "false", False),
        ({"type": "string", "anyOf": [{"minLength": 1}]}, "123", "123"),
        (True, '{"a": [1]}', {"a": [1]}),
    ],
)
def test_values_are_typed_by_their_schema(schema, text, value):
    assert argument(text, {"properties": {"x": schema, "y": {"type": "string"}}}) == value


def argument(text, parameters):
    call = parse_call(f"run<arg_key>x</arg_key><arg_value>{text}</arg_value>", {"run": {"parameters": parameters}})
    return call["function"]["arguments"]["x"]


def test_a_value_is_typed_through_a_long_chain_that_branches_at_every_link():
    links = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"} for _ in range(2)]} for n in range(3000)}
    parameters = {"properties": {"x": links["d0"]}, "$defs": links | {"d3000": {"type": "string"}}}
    assert argument("123", parameters) == "123"


def test_many_branches_that_inherit_much_are_read_in_linear_time():
    numbers = range(10_000)
    annotations = {f"x-{number}": 0 for number in numbers}
    shared = {"type": ["integer"] * len(numbers), "enum": list(numbers)}
    schema = annotations | shared | {"anyOf": [{"minimum": number} for number in numbers]}
    started = time.thread_time()
    assert argument("7", {"properties": {"x": schema}}) == 7
    assert time.thread_time() - started < 3


def test_a_value_that_is_nested_too_deeply_to_send_back_stays_text():
    text = "[" * 200 + "]" * 200
    assert argument(text, {}) == text


@given(st.text("ab\n", max_size=12), st.lists(st.text("ab\n", min_size=1, max_size=3), max_size=3), st.data())
def test_text_ends_before_the_stop_string_that_is_complete_first(text, strings, data):
    edges = [0, *sorted(data.draw(st.sets(st.integers(0, 12)))), None]
    reply = Reply()
    list(ReplyReader(reply, False, (), strings).read(f"x{text}"[a:b] for a, b in pairwise(edges)))
    ends = [(end, end - len(s)) for end in range(len(text) + 1) for s in strings if text[:end].endswith(s)]
    assert reply.content == "x" + text[: min(ends)[1] if ends else None]
    assert reply.usage.finish == ("stop" if ends else None)


def test_parameters_behind_a_reference_and_a_call_that_loops():
    functions = {"run": {"parameters": {"$ref": "#/$defs/all", "$defs": {"all": PARAMETERS}}}}
    looping = "run\n" + "<arg_key>code</arg_key><arg_value>123</arg_value>\\n" * 5000
    assert parse_call(looping, functions)["function"]["arguments"] == {"code": "123"}
