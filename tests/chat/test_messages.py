"""Conversations in the forms, and at the sizes, in which clients send them."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ling_edge
from ling_edge.chat.files import ChatFiles
from ling_edge.chat.messages import checked_messages
from ling_edge.errors import LingEdgeError

FILES = ChatFiles(ling_edge.MINIATURE, {"vocab_size": 1792})
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,PIXELS"}}
LOOK = {"type": "text", "text": "Look at this."}
GO_ON = {"role": "user", "content": "Go on."}


def calls_and_results(ids, result_ids):
    calls = [{"id": each, "function": {"name": "run", "arguments": ""}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": f"from {each}"} for each in result_ids]
    return [{"role": "assistant", "tool_calls": calls}, *results]


@pytest.mark.parametrize(
    ("ids", "sent", "expected"), [("ab", "ba", "ab"), ("ab", "bxa", "bxa"), ([[1], [2]], [[2], [1]], [[1], [2]])]
)
def test_tool_results_are_put_in_the_order_of_their_calls_if_all_are_known(ids, sent, expected):
    _, *results = checked_messages(calls_and_results(ids, sent))
    assert [result["tool_call_id"] for result in results] == list(expected)


def parts(count):
    thoughts = [{"type": "thinking", "thinking": str(number)} for number in range(count)]
    texts = [{"type": "text", "text": str(number)} for number in range(count)]
    return [{"role": "assistant", "content": thoughts + texts}]


def results_in_reverse(count):
    ids = [f"call_{number}" for number in range(count)]
    return calls_and_results(ids, ids[::-1])


@pytest.mark.parametrize("conversation", [parts, results_in_reverse])
def test_the_time_to_check_a_conversation_is_linear(conversation):
    def seconds(count):
        messages = conversation(count)
        started = time.thread_time()
        checked_messages(messages)
        return time.thread_time() - started

    assert seconds(25_000) < 0.5 + 75 * seconds(1000)


def prompt(*messages):
    return "".join(FILES.vocabulary.decode(FILES.encode_conversation(messages, (), True)))


def calling(arguments, name="gone"):
    return {"role": "assistant", "tool_calls": [{"id": None, "function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize("arguments", ['{"command": "ls -', "[1, 2]", '"ls"', '{"a": ' * 200 + "1" + "}" * 200])
def test_arguments_that_are_no_object_are_shown_as_they_were_sent(arguments):
    assert f"<arg_value>{arguments}</arg_value>" in prompt(calling(arguments), GO_ON)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ({"role": "user", "content": [LOOK, IMAGE]}, "Look at this.\n[An image was left out"),
        ({"role": "system", "content": [{"type": "file", "file": {"file_data": "PIXELS"}}]}, "[A file was left out"),
        ({"role": "assistant", "content": [{"type": "redacted_thinking", "data": "PIXELS"}, LOOK]}, ">Look at this.<"),
        ({"role": "assistant", "content": "Cut at </think>, then at </think>."}, "Cut at </think>, then at </think>."),
        ({"role": "assistant", "content": "<think>Hm.</think>A </think> B"}, "<think>Hm.</think>A </think> B"),
        ({"role": "tool", "content": [{"id": 7, "text": "a row"}]}, '{"id": 7, "text": "a row"}'),
        ({"role": "tool", "content": {"type": "file", "size": 3}}, '{"type": "file", "size": 3}'),
        ({"role": "tool", "content": 42}, "\n42\n"),
        ({"role": "tool"}, "<tool_response>\n\n</tool_response>"),
        ({"role": "tool", "content": "half \ud83e"}, "half \ufffd"),
        (calling('{"text": "half \\ud83e"}'), "half \ufffd"),
        ({"role": "assistant", "tool_calls": [{"custom": {"name": "patch", "input": "+a"}}]}, "<arg_value>+a<"),
        (calling({"path": "a"}, name=None), "<tool_call>unnamed"),
    ],
)
def test_an_old_message_keeps_its_text_and_is_not_refused(message, shown):
    rendered = prompt(message, GO_ON)
    assert shown in rendered
    assert "PIXELS" not in rendered


@pytest.mark.parametrize(
    "after", [[], [{"role": "system", "content": "Hurry."}], [{"role": "assistant", "content": "I"}]]
)
def test_an_image_in_the_newest_user_message_is_refused(after):
    with pytest.raises(LingEdgeError, match=r"^Could not process image\. An image is in the newest user message"):
        checked_messages([{"role": "user", "content": [LOOK, IMAGE]}, *after])


def test_images_do_not_stop_an_agent_that_is_at_work():
    result = {"role": "tool", "content": [LOOK, IMAGE]}
    assert prompt({"role": "user", "content": [IMAGE]}, calling("{}"), result).count("[An image was left out") == 2


TAGS = ["<role>", "</role>", "<|role_end|>"] + [
    f"<{slash}{name}>"
    for name in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
    for slash in ("", "/")
]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.sampled_from([*TAGS, "<", "think>", " "]), max_size=6).map("".join))
def test_quoted_tags_never_become_structure(quoted):
    def conversation(text):
        turn = calling({text: text, "list": [text]}) | {"content": text, "reasoning_content": text + "!"}
        return [{"role": role, "content": text} for role in ("system", "user")] + [
            turn,
            {"role": "tool", "content": text},
        ]

    def structure(text):
        tags = set(FILES.vocabulary.encode("".join(TAGS)))
        return [token for token in FILES.encode_conversation(conversation(text), (), True) if token in tags]

    assert structure(f"a{quoted}z") == structure("plain")
    assert prompt(*conversation(f"a{quoted}z")).count(f"a{quoted}z") == 8
