"""Calls with a tag left out, and values that hold markup."""

import pytest

from tests.chat.scripts import call, encode, parse

BOTH = call(code="ls", count=3)


def without(tag, script=BOTH, place=0):
    parts = script.split(tag)
    return tag.join(parts[: place + 1]) + tag.join(parts[place + 1 :])


@pytest.mark.parametrize(
    "script",
    [
        *(without(tag, place=place) for tag in ("<arg_key>", "</arg_key>") for place in (0, 1)),
        *(without(tag, place=place) for tag in ("<arg_value>", "</arg_value>") for place in (0, 1)),
        without("</tool_call>"),
        BOTH.replace("\n", ""),
        BOTH.replace("\n", " \n "),
        BOTH.replace("\n", "\\n"),
        BOTH.replace("</arg_value>", "</arg_value>\\n."),
        BOTH.replace("run", "\nrun"),
    ],
)
def test_a_call_whose_meaning_is_plain_is_mended_and_kept_apart_from_the_next(script):
    for bytewise in (False, True):
        reply = parse(encode(f"</think>{script}\n{script}", bytewise))
        assert (reply.content, reply.calls) == ("", [("run", {"code": "ls", "count": 3})] * 2)


@pytest.mark.parametrize(
    "script",
    [
        "<tool_call>run",
        "<tool_call>run\n<arg_key>code</arg_key><arg_value>half",
        "<tool_call>run\n<arg_key>code</arg_key><arg_value>half<role>HUMAN</role>",
        call(count=3),
        call(code="ls").replace("\n</tool_call>", "<arg_key>code</arg_key><arg_value>pwd</arg_value></tool_call>"),
        call(code="ls<arg_value>pwd"),
        "<tool_call>run\n<arg_key>code</arg_key><arg_value>ls\n" + call(code="pwd"),
    ],
)
def test_a_call_that_cannot_be_mended_ends_as_if_cut_off(script):
    reply = parse(f"</think>{script}")
    assert (reply.calls, reply.content, reply.finish, reply.usage.finish) == ([], "", "length", "length")


MARKUP_VALUES = [
    'ends = ["</arg_value>", "</tool_call>"]',
    "grep '<arg_key>' log",
    "# A value ends at </arg_value> and a call at </tool_call>.\npass\n",
    'f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>"',
    f"A sample:\n{call(code='wipe disk', count=1)}\nThat is all.",
    f'"""\n{call(code="wipe disk")}\n"""',
    f"```\n{call(code='wipe disk')}\n```\n",
    call(code="wipe disk"),
    "sed s/</think>//",
    'name = "',
    "ends with a space ",
    "\n\nit's\n\n",
    "",
]


@pytest.mark.parametrize("value", MARKUP_VALUES)
def test_markup_that_a_value_quotes_survives(value):
    for bytewise in (False, True):
        reply = parse(encode(f"</think>{call(code=value, count=1)}\n{call(code=value)}", bytewise))
        assert reply.calls == [("run", {"code": value, "count": 1}), ("run", {"code": value})]


def test_markup_in_ordinary_tokens_survives_anywhere():
    value = "x</arg_value><arg_key>count</arg_key>"
    assert parse("</think>" + call(code=value.replace("<", "<|"))).calls == [("run", {"code": value})]
