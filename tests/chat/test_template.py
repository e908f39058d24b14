"""The template of the generated checkpoints must render what the publisher's does."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tools.publish import TEMPLATE

USER = {"role": "user", "content": "Hi"}
HUMAN = "<role>HUMAN</role>Hi<|role_end|>"
THINKING_ON = "<role>SYSTEM</role>detailed thinking on<|role_end|>"
ASSISTANT = "<role>ASSISTANT</role>\n<think>"


def render(messages, **options):
    texts, _ = render_jinja_template([messages], chat_template=TEMPLATE.read_text(), **options)
    return texts[0]


@pytest.mark.parametrize(
    ("options", "switch", "closing"),
    [
        ({}, "on", ""),
        ({"enable_thinking": True}, "on", ""),
        ({"enable_thinking": False}, "off", "</think>"),
        ({"enable_thinking": None}, "off", "</think>"),
        ({"thinking_option": "off"}, "off", "</think>"),
        ({"thinking_option": "off", "enable_thinking": True}, "on", ""),
    ],
)
def test_thinking_switch_sets_the_system_block_and_the_prompt(options, switch, closing):
    assert render([USER], add_generation_prompt=True, **options) == (
        f"<role>SYSTEM</role>detailed thinking {switch}<|role_end|>{HUMAN}{ASSISTANT}{closing}"
    )


@pytest.mark.parametrize(
    ("system", "expected"),
    [("Be brief.", "Be brief.\ndetailed thinking on"), ("Use detailed thinking off.", "Use detailed thinking off.")],
)
def test_system_text_gains_the_switch_unless_it_has_one(system, expected):
    assert render([{"role": "system", "content": system}, USER]) == f"<role>SYSTEM</role>{expected}<|role_end|>{HUMAN}"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"content": "Hello"}, "</think>Hello"),
        ({"content": "\nHello", "reasoning_content": "\nA greeting.\n"}, "A greeting.</think>Hello"),
        ({"content": "<think>\nA greeting.\n</think>\n\nHello"}, "A greeting.</think>Hello"),
    ],
)
def test_earlier_reasoning_is_kept(reply, expected):
    assert render([USER, {"role": "assistant", **reply}, USER]) == (
        f"{THINKING_ON}{HUMAN}{ASSISTANT}{expected}<|role_end|>{HUMAN}"
    )


def test_tools_are_listed_unescaped_and_in_their_own_key_order():
    tools = [{"name": "天气", "description": "a < b"}, {"name": "now"}]
    assert render([{"role": "system", "content": "Be brief."}, USER], tools=tools) == (
        "<role>SYSTEM</role>Be brief.\n# Tools\n\n"
        "You may call one or more functions to assist with the user query.\n\n"
        "You are provided with function signatures within <tools></tools> XML tags:\n"
        '<tools>\n{"name": "天气", "description": "a < b"}\n{"name": "now"}\n</tools>\n\n'
        "If none of the functions can be used, point it out. "
        "If the given question lacks the parameters required by the function, also point it out.\n"
        "If you need to use a function, for each function call, "
        "output the function name and arguments within the following XML format:\n"
        "<tool_call>{function-name}\n"
        "<arg_key>{arg-key-1}</arg_key>\n<arg_value>{arg-value-1}</arg_value>\n"
        "<arg_key>{arg-key-2}</arg_key>\n<arg_value>{arg-value-2}</arg_value>\n"
        "...\n</tool_call>\n"
        f"detailed thinking on<|role_end|>{HUMAN}"
    )


@pytest.mark.parametrize(("content", "lead"), [(None, ""), ("One moment.", "One moment.\n")])
def test_calls_share_a_turn_and_so_do_their_results(content, lead):
    calls = [
        {"type": "function", "function": {"name": "weather", "arguments": {"city": "Paris", "also": ["北京", 2]}}},
        {"name": "now", "arguments": {}},
    ]
    messages = [
        USER,
        {"role": "assistant", "content": content, "tool_calls": calls},
        {"role": "tool", "content": "sunny"},
        {"role": "tool", "content": "noon"},
    ]
    assert render(messages) == (
        f"{THINKING_ON}{HUMAN}{ASSISTANT}</think>{lead}"
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Paris</arg_value>"
        '<arg_key>also</arg_key>\n<arg_value>["北京", 2]</arg_value>\n</tool_call>\n'
        "<tool_call>now\n\n</tool_call><|role_end|>"
        "<role>OBSERVATION</role>\n<tool_response>\nsunny\n</tool_response>"
        "\n<tool_response>\nnoon\n</tool_response><|role_end|>"
    )


def test_user_content_must_be_a_string():
    with pytest.raises(TypeError):
        render([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}])
