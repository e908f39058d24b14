"""Conversations in the forms, and at the sizes, in which clients send them."""

import time

import pytest

from ling_edge.chat.messages import checked_messages
from ling_edge.errors import LingEdgeError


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


def test_arguments_that_are_nested_too_deeply_are_refused():
    arguments = '{"a": ' * 200 + "1" + "}" * 200
    with pytest.raises(LingEdgeError, match="more than 100 levels"):
        checked_messages([{"role": "assistant", "tool_calls": [{"name": "run", "arguments": arguments}]}])
