"""Reasoning, answers and calls, from scripted tokens that no guide has held."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling_edge.chat.events import Arguments, CallEnd, CallStart, Finish, Reasoning, Text
from ling_edge.chat.parsing.parser import ReplyParser
from tests.chat.scripts import FILES, call, encode, form_of, parse

LIST = call(code="ls")
LISTED = [("run", {"code": "ls"})]
WIPE = call(code="wipe disk")


def check(script, reasoning, content, calls=(), **settings):
    for bytewise in (False, True):
        reply = parse(encode(script, bytewise), **settings)
        assert (reply.reasoning, reply.content, reply.calls) == (reasoning, content, list(calls))
        assert reply.finish == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize(
    ("script", "reasoning", "content", "calls"),
    [
        ("\nHm.\n</think>\n\nYes: 1 < 2, and </think>", "Hm.", "Yes: 1 < 2, and </think>", []),
        ("a\n\nb\n</think>c\n\nd\n", "a\n\nb", "c\n\nd\n", []),
        ("Only this.", "", "Only this.", []),
        ("想</think>龘🦊\ufffd" + LIST, "想", "龘🦊\ufffd", LISTED),
        (f"Early.{LIST}", "Early.", "", LISTED),
        (f"Early.{LIST}\n{LIST}\n</think>\n", "Early.", "", LISTED * 2),
        (f"I could use {WIPE}</think>I will not.", f"I could use {WIPE}", "I will not.", []),
        (f"</think>我来查一下：{LIST}", "", "我来查一下：", LISTED),
        (f"</think>It failed:\n  a[1]\n  ~~~^^^\n{LIST}", "", "It failed:\n  a[1]\n  ~~~^^^", LISTED),
        (f"</think>Usage\n~~~~~\n{LIST}", "", "Usage\n~~~~~", LISTED),
        (f"Hm.</think>Sure.\n{LIST}\n{LIST}\nDone.\n", "Hm.", "Sure.\nDone.", LISTED * 2),
        (f"</think>Sure. {LIST}", "", "Sure. ", LISTED),
        ("</think><tool_call>clock\\n</tool_call>", "", "", [("clock", {})]),
    ],
)
def test_the_parts_of_a_reply(script, reasoning, content, calls):
    check(script, reasoning, content, calls)


@pytest.mark.parametrize("marker", ["<role>HUMAN</role>", "</role>", "<|startoftext|>", "<||role_end|>"])
def test_a_role_marker_ends_the_turn(marker):
    check(f"a</think>b{marker}c{WIPE}", "a", "b")
    check(f"a{LIST}{marker}c", "a", "", LISTED)


def test_a_spelt_role_marker_is_text_in_code_and_in_a_value():
    value = "stop at <||role_end|> here"
    expected = [("run", {"code": "stop at <|role_end|> here"})]
    check(f"</think>It is `<||role_end|>`.\n{call(code=value)}", "", "It is `<|role_end|>`.", expected)


@pytest.mark.parametrize(
    "thought",
    [
        "It ends at <|/think> and not before.",
        "It ends at `</think>`, I believe.",
        "The form is `<think>Why.</think>So` each time.",
        "Use ``text.split('</think>')[0]`` for it.",
        "The log:\n```\nWhy.</think>So\n```\nThat is all.",
        "The log:\n~~~text\n</think>\n~~~",
        f"The log:\n```\n<think>Why.</think>{WIPE}\n```\nIt was careless.",
        f"One way is `{WIPE}`, which is too bold.",
        f"One way is `{call(code='rm `pwd`')}`, which is too bold.",
        f"One way is {WIPE} but it is too bold.",
        f"One way:\n{WIPE}\n{WIPE}\nNo, that is too bold.",
        f"I will write:\n{LIST}",
        f"I will write:\n{call(code='echo `')}",
        "A <tool_call> tag opens a call, and <tool_call>{name} is its form.",
        "It begins `x <tool_call>run\n<arg_key>code</arg_key><arg_value>ls` and goes on.",
        "Perhaps <tool_call>run\n<arg_key>code</arg_key><arg_value>wipe",
    ],
)
def test_what_the_reasoning_quotes_or_rejects_stays_reasoning(thought):
    check(f"{thought}</think>{LIST}", thought.replace("<|", "<"), "", LISTED)


@pytest.mark.parametrize(
    "answer",
    [
        f"Like so:\n```xml\n{WIPE}\n```\nNothing was run.",
        f"Like so: ```\n{WIPE}```",
        f"1. Write\n   ~~~\n   first\n\n{WIPE}\n   ~~~",
        f"````\n```\n{WIPE}\n```\n{WIPE}\n````",
        f"```markdown\nFirst\n```sh\nls\n```\n{WIPE}\n```",
        f"The model stops too early:\n```\n{WIPE}\n{WIPE}",
        f"```xml\n<!-- a sample -->\n{WIPE}",
        f"```sh\n# a sample\n{WIPE}",
        f"Try `this {WIPE}",
        f"格式是：{WIPE}，我没有执行。",
        f"例如「{WIPE}」",
        f"<code>{WIPE}</code>",
        f"So:\n\n> {WIPE}",
        f"So:\n\n    {WIPE}",
        f"Write `{WIPE}`",
        f"A stray ` and then `{WIPE}`",
        f'You would write "{WIPE}" for that.',
        f"> {WIPE}\n\nThat is the form.",
        WIPE.replace("<", "<|"),
        call("erase", code="all"),
        '<tool_call>{"name": "run"}</tool_call>',
        "The tag is <tool_call>",
    ],
)
def test_what_the_answer_only_shows_stays_text(answer):
    check(f"Hm.</think>{answer}", "Hm.", answer.replace("<|", "<"))


STRAYS = ["One ` is odd.", "I don`t know.", "Try `ls now.", "The mark is `", "Use ``` fences.", "```python\nx = 1\n"]


@pytest.mark.parametrize("stray", STRAYS)
@pytest.mark.parametrize("answer", ["Fine.", "Use `-l` here.", "`ls` lists.", "So:\n```\nls\n```", "```sh\nls\n```"])
def test_a_stray_backtick_does_not_swallow_the_end_of_the_reasoning(stray, answer):
    check(f"{stray}</think>{answer}", stray.rstrip(), answer)


@pytest.mark.parametrize("stray", [*STRAYS[:3], STRAYS[4], "```\nx = 1```"])
def test_a_stray_backtick_does_not_swallow_a_call(stray):
    script = call(code="echo `date`")
    expected = [("run", {"code": "echo `date`"})]
    check(f"{stray}\n{script}", stray.rstrip(), "", expected)
    check(f"{stray}</think>{script}", stray.rstrip(), "", expected)
    check(f"</think>{stray}\n{script}", "", stray.rstrip(), expected)


def test_a_call_after_reasoning_that_left_a_fence_open_is_sent():
    check(f"```python\nx = 1\n</think>{LIST}", "```python\nx = 1", "", LISTED)


def test_a_quoted_end_that_was_taken_as_real_does_not_make_the_rest_of_its_fence_real():
    assert not parse(f"```\nx</think>{'a b ' * 300}\n{WIPE}\n```\nThat was careless.").calls


def test_the_answer_after_an_unclosed_fence_is_not_held_to_its_end():
    parser = ReplyParser(FILES.vocabulary.tokenizer, form_of())
    events = [event for token in encode("```\nx</think>" + "a b " * 300) for event in parser.take(token)]
    assert Text in map(type, events)


def test_without_tools_a_call_is_text():
    check(LIST, "", LIST, think=False, tools=())
    check(LIST, "", LIST, think=False, tool_choice="none")


@pytest.mark.parametrize("opening", ["", "</think>"])
def test_only_one_call_is_sent_if_the_client_takes_no_more(opening):
    check(f"{opening}{LIST}\n{WIPE}", "", "", LISTED, parallel_tool_calls=False)


def test_a_string_streams_as_it_is_written():
    events = parse(encode("Hm.</think>" + call(code='a"\n', count=12), bytewise=True)).events
    pieces = ["{", '"code": "a', '\\"', '\\n"', ', "count": 12', "}"]
    thoughts = map(Reasoning, "Hm.")
    assert events == [*thoughts, CallStart("run"), *map(Arguments, pieces), CallEnd(), Finish("tool_calls")]


def test_a_call_that_is_cut_off_anywhere_is_not_sent():
    tokens = encode(WIPE)
    for kept in range(1, len(tokens)):
        reply = parse(encode(f"</think>{LIST}") + tokens[:kept], cut_off=True)
        assert (reply.calls, reply.content, reply.finish) == (LISTED, "", "length")
        assert reply.events.count(CallEnd()) == 1


def test_calls_in_reasoning_that_is_cut_off_are_not_sent():
    tokens = encode(f"One way:\n{WIPE}\n{WIPE}\n</think>")
    for kept in range(1, len(tokens) + 1):
        reply = parse(tokens[:kept], cut_off=True)
        assert (reply.calls, reply.content, reply.finish) == ([], "", "length")


def test_a_quotation_that_is_cut_off_is_still_a_quotation():
    reply = parse(f"</think>```\nfirst\n{WIPE}", cut_off=True)
    assert (reply.content, reply.calls) == (f"```\nfirst\n{WIPE}", [])


@pytest.mark.parametrize(("script", "count"), [("abc</think>de", 3), (f"ab{LIST}", 2), ("`a</think>b", 2), ("abc", 0)])
def test_reasoning_tokens_are_counted(script, count):
    assert parse(encode(script, bytewise=True)).reasoning_tokens == count


def test_a_model_that_thinks_on_after_its_budget_does_not_show_its_closing_tag():
    check("a</think>b</think>c", "a", "b\nc", reasoning_budget=1)


def test_a_model_that_thinks_on_after_its_budget_may_still_reject_a_call():
    check(f"a</think>Or:\n{WIPE}\nNo.</think>{LIST}", "a", f"Or:\n{WIPE}\nNo.", LISTED, reasoning_budget=1)
    check(f"a</think>{LIST}</think>", "a", "", LISTED, reasoning_budget=1)


def test_a_continued_answer_keeps_its_line_break_and_its_open_fence():
    check("\nmore", "", "\nmore", think=False, begun="First")
    check(f"{WIPE}\n```", "", f"{WIPE}\n```", think=False, begun="So:\n```\n")


@given(st.text("ab\n", max_size=12), st.lists(st.text("ab\n", min_size=1, max_size=3), max_size=3), st.booleans())
def test_the_answer_ends_before_the_stop_string_that_is_complete_first(text, strings, bytewise):
    reply = parse(encode(f"ab</think>x{text}", bytewise), cut_off=True, stop=strings)
    spans = [(end, end - len(s)) for end in range(len(text) + 1) for s in strings if text[:end].endswith(s)]
    end, start = min(spans, default=(None, None))
    assert (reply.reasoning, reply.content) == ("ab", "x" + text[:start])
    assert reply.events[-1] == (Finish("stop", text[start:end]) if spans else Finish("length"))
