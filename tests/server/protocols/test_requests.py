"""Reading the bodies of requests, without a server."""

import json
import logging
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling_edge.chat.messages import checked_messages, functions
from ling_edge.errors import LingEdgeError
from ling_edge.server.defaults import RequestDefaults
from ling_edge.server.protocols.completions import CompletionRequest
from ling_edge.server.protocols.requests import tolerance
from ling_edge.server.protocols.requests.chat_completions import ChatRequest
from ling_edge.server.protocols.requests.messages import MessagesRequest
from ling_edge.server.protocols.requests.responses import ResponsesRequest
from ling_edge.server.protocols.requests.thinking import LARGEST_BUDGET
from tests.server.harness import user

KINDS = {ChatRequest: "messages", MessagesRequest: "messages", ResponsesRequest: "input"}


def parse(kind=ChatRequest, /, **fields):
    return kind.from_body(json.dumps({KINDS[kind]: user("Hi")} | fields).encode())


@pytest.mark.parametrize(
    ("fields", "think", "budget"),
    [
        ({}, True, 77),
        ({"enable_thinking": False}, False, None),
        ({"think": False}, False, None),
        ({"think": "low"}, True, 1024),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, False, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}, "reasoning_effort": "high"}, True, 9),
        ({"reasoning": {"enabled": False}}, False, None),
        ({"reasoning": {"effort": "minimal"}}, False, None),
        ({"reasoning": {"effort": "medium"}}, True, 4096),
        ({"reasoning": {"max_tokens": 9}}, True, 9),
        ({"reasoning_effort": "LOW"}, True, 1024),
        ({"reasoning_effort": "max"}, True, LARGEST_BUDGET),
        ({"reasoning_effort": "heroic"}, True, 77),
        ({"reasoning_budget": 0}, False, None),
        ({"reasoning_budget": 0, "enable_thinking": True}, True, 0),
        ({"reasoning_budget": -1}, True, None),
        ({"thinking_token_budget": 9}, True, 9),
        ({"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "none"}, True, 77),
        ({"chat_template_kwargs": {"thinking": False}, "enable_thinking": True}, False, None),
        ({"chat_template_kwargs": {"thinking_option": "off"}}, False, None),
        ({"extra_body": {"chat_template_kwargs": {"thinking_budget": 9}}}, True, 9),
    ],
)
def test_the_spellings_of_thinking_mean_the_same_in_every_protocol(fields, think, budget):
    for kind in KINDS:
        settings = parse(kind, **fields).settings(RequestDefaults(reasoning_budget=77))
        assert (settings.think, settings.reasoning_budget) == (think, budget)


def test_a_level_switches_thinking_on_and_a_summary_does_not():
    defaults = RequestDefaults(think=False)
    assert parse(MessagesRequest, output_config={"effort": "low"}).settings(defaults).reasoning_budget == 1024
    assert not parse(ResponsesRequest, reasoning={"summary": "auto"}).settings(defaults).think


def test_samplers_that_are_off_and_their_companions_are_accepted():
    off = {"typical_p": 1.0, "top_n_sigma": -1, "dynatemp_range": 0, "dynatemp_exponent": 1, "grammar": "", "lora": []}
    request = parse(**off, repeat_penalty=1.1, repetition_penalty=1.1, n_predict=5, modalities=["text"])
    options = request.options({"temperature": 0.5, "max_tokens": 9})
    assert (options["repetition_penalty"], options["max_tokens"], options["temperature"]) == (1.1, 5, 0.5)


@pytest.mark.parametrize("fields", [{"typical_p": 0.9}, {"top_n_sigma": 1}, {"grammar": "x"}, {"functions": [{}]}])
def test_a_field_that_would_change_the_answer_is_refused(fields):
    with pytest.raises(LingEdgeError, match=f"{next(iter(fields))} is not supported"):
        parse(**fields)


@pytest.mark.parametrize("empty", ["", [], {}])
def test_an_empty_option_counts_as_left_out_whatever_its_type(empty):
    for kind, conversation in KINDS.items():
        options = dict.fromkeys(kind.model_fields.keys() - {conversation}, empty)
        assert parse(kind, **options) == parse(kind)


def test_a_field_of_another_protocol_is_honoured_or_refused_if_it_changes_the_answer():
    as_json = {"response_format": {"type": "json_object", "schema": {}}}
    for kind in KINDS:
        assert parse(kind, **as_json, n=1).settings(RequestDefaults()).schema == {}
    for kind in (MessagesRequest, ResponsesRequest):
        with pytest.raises(LingEdgeError, match="n is not supported"):
            parse(kind, n=2)
    with pytest.raises(LingEdgeError, match="response_format is not supported"):
        CompletionRequest.from_body(json.dumps({"prompt": "a"} | as_json).encode())


def test_ignored_fields_are_logged_once_by_name_and_within_bounds(monkeypatch, caplog):
    monkeypatch.setattr(tolerance, "ignored", tolerance.IgnoredNames())
    caplog.set_level(logging.INFO, "ling_edge.server")
    for _ in range(2):
        parse(sessionKey="private", unset=None, reasoning={"tone": "private"}, **{"a\n\x1b" * 500: 1})
    assert [record.args[1][:14] for record in caplog.records] == ["reasoning.tone", "sessionKey", "a\n\x1b" * 4 + "a\n"]
    assert all(line.isprintable() and len(line) < 400 and "private" not in line for line in caplog.messages)
    parse(**{f"field{number}": 1 for number in range(1000)})
    assert len(caplog.records) == 256


_WORDS = (
    *("type", "role", "content", "text", "thinking", "signature", "name", "namespace", "input", "arguments", "output"),
    *("source", "data", "tools", "function", "custom", "mode", "allowed_tools", "format", "description", "tool_calls"),
    *("user", "assistant", "system", "message", "reasoning", "tool_use", "tool_result", "document", "search_result"),
    *("function_call", "function_call_output", "custom_tool_call", "additional_tools"),
)
_WORD = st.sampled_from(_WORDS)
_VALUES = st.recursive(
    st.none() | st.integers(0, 1) | _WORD,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORD, inner, max_size=3),
    max_leaves=5,
)
_BLOCKS = st.builds(dict.__or__, st.dictionaries(_WORD, _VALUES, max_size=3), st.fixed_dictionaries({"type": _WORD}))


@given(_BLOCKS)
def test_any_block_is_read_or_refused_with_a_message(block):
    for kind, conversation in KINDS.items():
        places = [{conversation: [{"role": role, "content": [block]}]} for role in ("user", "assistant", "system")]
        for fields in (*places, {conversation: [block]}, {"tools": [block]}, {"tool_choice": block}):
            with suppress(LingEdgeError):  # any other error would be a 500
                request = parse(kind, **fields)
                messages = checked_messages(request.conversation())
                assert all(isinstance(message["content"], str) for message in messages)
                offered = functions(request.settings(RequestDefaults()).tools)
                assert offered.keys() == request.toolbox.client_tools.keys()
