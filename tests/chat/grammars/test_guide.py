"""What the guide forbids, and what it leaves free."""

import pytest

from ling_edge import LingEdgeError
from tests.chat.parsing.test_call import MARKUP_VALUES
from tests.chat.scripts import CLOCK, RUN, STOP, TEXT, allows, call, encode, new_guide, parse, tool

END = "<|role_end|>"
OPEN_VALUE = "<tool_call>run\n<arg_key>code</arg_key>\n<arg_value>"
LIST = call(code="ls")
OBJECT = {"type": "object"}


def follow(script, bytewise=False, **settings):
    """Returns the guide after the script, all of which it must allow."""
    guide = new_guide(**settings)
    for token in encode(script, bytewise):
        assert allows(guide, token)
        guide.accept(token)
    return guide


def check(script, **settings):
    """The guide must allow the script up to its `^`, and forbid the token after that."""
    allowed, _, forbidden = script.partition("^")
    for bytewise in (False, True):
        guide = follow(allowed, bytewise, **settings)
        assert not forbidden or not allows(guide, encode(forbidden, bytewise=True)[0])


def test_prose_and_quoted_calls_are_left_free():
    guide = new_guide()
    script = f"A <tool_call> tag, or `{call('erase')}`.</think>So:\n```\n{call('erase')}\n```\nDone."
    for token in encode(script):
        assert guide.forbidden() is None
        guide.accept(token)
    assert follow(f"</think>{LIST}").forbidden() is None


def test_a_value_keeps_one_mask():
    guide = follow(f"</think>{OPEN_VALUE}")
    masks = []
    for token in encode("the quick brown fox"):
        guide.accept(token)
        masks.append(guide.forbidden())
    assert len(set(map(id, masks))) <= 2  # the other is for after a space


@pytest.mark.parametrize("opening", ["</think>Sure. ", "Use `dict`s.</think>", "</think>Use `dict`s.\n"])
def test_a_call_after_a_space_or_a_stray_backtick_is_held(opening):
    check(f"{opening}<tool_call>^erase")
    check(f"{opening}<tool_call>run\n^</tool_call>")


@pytest.mark.parametrize("opening", ["Hm.", "Hm.</think>", "```\nHm.\n```</think>Sure.\n"])
@pytest.mark.parametrize(
    "script",
    [
        "<tool_call>^erase",
        "<tool_call>^\nerase",
        "<tool_call>^{",
        f"<tool_call>^{END}",
        "<tool_call>ru^<arg_key>",
        "<tool_call>run^s",
        "<tool_call>run\n^</tool_call>",
        f"<tool_call>run\n^{END}",
        "<tool_call>run\n^code",
        "<tool_call>run\n\n^\n",
        "<tool_call>clock\n^<arg_key>",
        "<tool_call>run<arg_key>^path",
        "<tool_call>run<arg_key>co^</arg_key>",
        "<tool_call>run<arg_key>code</arg_key>^ls",
        "<tool_call>run<arg_key>count</arg_key><arg_value>1</arg_value>^</tool_call>",
        f"{OPEN_VALUE}ls^<arg_key>",
        f"{OPEN_VALUE}it's\n^</tool_call>",
        f"{OPEN_VALUE}ls^<tool_call>",
        f"{OPEN_VALUE}ls^{END}",
        f"{OPEN_VALUE}ls ^<role>",
        f"{OPEN_VALUE}ls</arg_value>^{END}",
        f"{OPEN_VALUE}ls </arg_value>^{END}",
        f"{OPEN_VALUE}ls</arg_value>\n^<tool_call>",
        f"{OPEN_VALUE}ls</arg_value><arg_key>co^de",
        f"{LIST}\n{call('clock')}{END}",
        "<tool_call> is the tag." + END,
    ],
)
def test_a_real_call_is_held_to_its_tool(opening, script):
    check(opening + script)


@pytest.mark.parametrize("value", MARKUP_VALUES)
def test_a_value_may_quote_markup(value):
    check(f"</think>{call(code=value, count=1)}{END}")


def test_listed_values_and_the_keys_of_the_chosen_branch_are_held():
    file = {"properties": {"kind": {"const": "file"}, "路径": TEXT}, "required": ["kind", "路径"]}
    switch = {"properties": {"kind": {"const": "switch"}, "on": {"type": "boolean"}}, "required": ["kind"]}
    settings = dict(think=False, tools=[tool("run", {"oneOf": [file, switch]})])
    kind = "<tool_call>run<arg_key>kind</arg_key><arg_value>"
    check(f"{kind}^other", **settings)
    check(f"{kind}file</arg_value>^</tool_call>", **settings)
    check(f"{kind}file</arg_value><arg_key>^on", **settings)
    check(f"{kind}switch</arg_value><arg_key>on</arg_key><arg_value>^yes", **settings)
    check(call(kind="file", 路径="a"), **settings)


def test_a_tool_that_lists_no_keys_takes_any_but_each_only_once():
    script = "<tool_call>run<arg_key>any</arg_key><arg_value>1</arg_value><arg_key>any^</arg_key>"
    check(script, think=False, tools=[tool("run", OBJECT)])


def test_the_choice_of_tools():
    check(f"Hm.^{END}", tool_choice="required")
    check("Hm.</think>\n^No", tool_choice="required")
    check(f"Hm.</think>{LIST}\n{LIST}{END}", tool_choice="required")
    check(f"Maybe {LIST} No.^{END}", tool_choice="required")
    check(f"Hm.{LIST}^<tool_call>", parallel_tool_calls=False)
    check(f"Hm.{LIST}</think>\n{LIST}{END}", tool_choice="required", parallel_tool_calls=False)
    check(f"Hm.{LIST}</think>{END}", tool_choice="required")
    check(f"Hm.{LIST}</think>^No", tool_choice="required")
    check("</think><tool_call>^run", tool_choice=CLOCK)
    check("</think><tool_call>^clock", tool_choice={"allowed_tools": {"mode": "auto", "tools": [RUN]}})


@pytest.mark.parametrize("thought", ["Not `</think>` yet.", "Not <|/think> yet.", "A stray `mark.", "```\nopen\n"])
def test_an_answer_with_a_schema_begins_where_the_parser_ends_the_reasoning(thought):
    script = f'{thought}</think>{{"a": "`"}}'
    check(f"{thought}</think>^No", schema=OBJECT)
    check(script + END, schema=OBJECT)
    assert parse(script, schema=OBJECT).content == '{"a": "`"}'


def test_an_answer_with_a_schema_may_be_calls_instead():
    check(f"</think>\n{LIST}{END}", schema=OBJECT)
    check(f"</think>{LIST}^{{", schema=OBJECT)
    check('</think>{"a": "^<tool_call>', schema=OBJECT)
    check(f'</think>{{"a": 1^{END}', schema=OBJECT)


def test_a_continued_answer_is_held_from_where_it_stands():
    check("^{", think=False, schema=OBJECT, begun='{"a"')
    check(": 1}" + END, think=False, schema=OBJECT, begun='{"a"')
    with pytest.raises(LingEdgeError, match="cannot be continued"):
        new_guide(think=False, schema=OBJECT, begun="Sure")


def test_a_strict_tool_is_held_as_far_as_its_schema_can_be_enforced(caplog):
    properties = {
        "code": {"type": "string", "pattern": "^[0-9]+$"},
        "count": {"type": "integer", "maximum": 5},
        "odd": {"type": "array", "contains": {"not": {"const": 1}}},
        "note": TEXT,
    }
    strict = tool("run", {"properties": properties, "required": ["code", "count"]}, strict=True)
    settings = dict(think=False, tools=[strict])
    check("<tool_call>run<arg_key>co^unt", **settings)
    check(f'{OPEN_VALUE}"^x', **settings)
    check(f'{OPEN_VALUE}"1^</arg_value>', **settings)
    check(f'{OPEN_VALUE}"1"</arg_value><arg_key>count</arg_key><arg_value>^7', **settings)
    script = call(code='"12"', count=3, odd="[2]", note="a </arg_value> b")
    check(script + END, **settings)
    assert parse(script, **settings).calls == [("run", dict(code="12", count=3, odd=[2], note="a </arg_value> b"))]
    assert "cannot be enforced" in caplog.text


@pytest.mark.parametrize("thought", ["abcde", "`abcd", "```\na", "abcd龘"])
def test_a_spent_budget_ends_the_reasoning_even_in_code(thought):
    guide = follow(thought, bytewise=True, reasoning_budget=5)
    assert guide.forbidden().logical_not().nonzero().flatten().tolist() == encode("</think>")
    reply = parse(encode(f"{thought}</think>`\n```", bytewise=True), reasoning_budget=5)
    assert (reply.reasoning, reply.content) == (thought, "`\n```")


def test_a_spent_budget_neither_breaks_a_call_nor_makes_one_real():
    assert allows(follow(f"Hm.{LIST}", reasoning_budget=5), STOP)
    check(f"Hm.{LIST}N^o", reasoning_budget=5)
    check(f"Hm.{LIST}N</think>", reasoning_budget=5)
