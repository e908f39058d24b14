"""Whatever the model writes, with or without the guide, no wrong call is sent."""

import json
import re
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from ling_edge.chat.events import Arguments, CallEnd, CallStart, Finish, Reasoning, Text
from ling_edge.chat.parsing.tags import Tag
from tests.chat.scripts import ANY_TAG, FILES, GRAMMARS, STOP, allows, call, encode, new_guide, parse

KEYS = {"run": ({"code"}, {"code", "count"}), "clock": (set(), set())}  # the required ones, and all
LETTERS = {Reasoning: "r", Text: "t", CallStart: "S", Arguments: "a", CallEnd: "E", Finish: "F"}
CALL_TAGS = [Tag.CALL, Tag.CALL_END, Tag.KEY, Tag.KEY_END, Tag.VALUE, Tag.VALUE_END]
ANY_CALL_TAG = re.compile("|".join(CALL_TAGS))
WORDS = ["run", "clock", "erase", "code", "count", "ls", "7", "\n", "🦊", "."]
QUOTES = ["`", "```", "\n```\n", '"', " ", "\\n"]
CALLS = [call(code="ls"), call(count=7, code="ls"), call("clock"), call("erase", code="ls"), call(count=7)]
OPEN_VALUE = "<tool_call>run\n<arg_key>code</arg_key><arg_value>"
FRAGMENTS = st.sampled_from([*CALL_TAGS, Tag.THINK, Tag.THINK_END, *WORDS, *QUOTES, *CALLS, OPEN_VALUE, OPEN_VALUE])
REQUESTS = st.fixed_dictionaries(
    {"think": st.booleans(), "parallel_tool_calls": st.booleans(), "reasoning_budget": st.none() | st.integers(0, 30)}
)
often = settings(max_examples=120)


@st.composite
def damaged_calls(draw, insertions=FRAGMENTS):
    """Draws well-formed calls, and then removes or adds a few parts."""
    parts = ANY_TAG.split("\n".join(draw(st.lists(st.sampled_from(CALLS), min_size=1, max_size=3))))
    parts = [part for part in parts if part]
    for _ in range(draw(st.integers(0, 3))):
        place = draw(st.integers(0, len(parts)))
        parts[place : place + draw(st.integers(0, 1))] = draw(st.lists(insertions, max_size=1))
    return "".join(parts)


SCRIPTS = st.lists(FRAGMENTS | damaged_calls(), max_size=12).map("".join)


def check_calls(reply):
    assert re.fullmatch("r*(t|Sa+E)*(Sa*)?F", "".join(LETTERS[type(event)] for event in reply.events))
    for name, arguments in reply.calls:
        assert KEYS[name][0] <= arguments.keys()
        assert not ANY_CALL_TAG.search("".join(arguments))
        for value in arguments.values():
            if isinstance(value, str) and (tag := ANY_CALL_TAG.search(value)):
                before = value[: tag.start()]
                begins_sample = tag[0] == Tag.CALL and before[-1:] in ("", "\n")
                assert begins_sample or re.search(r"[`\"']|think>|[ \t(\[|=]\Z", before), "markup has leaked"
    if sum(isinstance(event, CallStart) for event in reply.events) > len(reply.calls):
        assert reply.finish == "length"


@often
@given(SCRIPTS, REQUESTS, st.booleans())
def test_every_call_that_is_sent_is_offered_complete_and_clean(script, request_settings, cut_off):
    check_calls(parse(script, cut_off, **request_settings))


@often
@given(damaged_calls(st.sampled_from(CALL_TAGS[1:])))
def test_missing_and_extra_tags_put_no_markup_into_a_value(script):
    reply = parse(script, think=False)
    check_calls(reply)
    assert not ANY_TAG.search(json.dumps(reply.calls))


@often
@given(SCRIPTS, st.booleans())
def test_a_reply_is_the_same_however_its_text_is_split_into_tokens(script, think):
    whole = parse(script, think=think)
    bytewise = parse(encode(script, bytewise=True), think=think)
    assert (whole.message, whole.finish) == (bytewise.message, bytewise.finish)
    if not whole.calls and whole.finish == "stop":
        shown = whole.reasoning + whole.content
        assert re.sub("\n|</think>", "", shown) == re.sub("\n|</think>", "", script)


@often
@given(st.lists(st.sampled_from([*CALLS, *WORDS, "`", " ", '"', Tag.THINK_END])).map("".join), st.booleans())
def test_nothing_in_a_fence_is_sent(script, think):
    assert not parse(f"So:\n~~~\n{script}", think=False).calls
    assert not parse(f"So:\n~~~\n{script}\n~~~\nDone.", think=think).calls


@often
@given(SCRIPTS, REQUESTS, st.sampled_from(["auto", "required"]), st.integers())
def test_under_the_guide_every_call_that_opens_is_finished(script, request_settings, choice, seed):
    """The model writes the script where it may, and otherwise something that the guide allows."""
    request_settings = request_settings | {"tool_choice": choice}
    guide = new_guide(**request_settings)
    closers = [GRAMMARS.masks.tags[tag] for tag in (Tag.CALL_END, Tag.VALUE_END, Tag.KEY, Tag.KEY_END, Tag.THINK_END)]
    tokens = []
    random = Random(seed)

    def write(token):
        tokens.append(token)
        guide.accept(token)

    def improvise():
        allowed = [token for token in closers if allows(guide, token)]
        write(random.choice(allowed or guide.forbidden().logical_not().nonzero().flatten().tolist()))

    for token in encode(script):
        if not allows(guide, token):
            improvise()
        if allows(guide, token):
            write(token)
    while not allows(guide, STOP):
        improvise()
        assert len(tokens) < 1000, "the guide does not let the turn end"
    is_guided = guide.forbidden() is not None
    reply = parse(tokens, **request_settings)
    check_calls(reply)
    assert all(arguments.keys() <= KEYS[name][1] for name, arguments in reply.calls)
    if reply.finish == "length":
        # The one way out of a call is after a value has quoted a closing tag.
        # Open code may hide a call from the guide.
        assert re.search(r"</tool_call>\s*\Z" if is_guided else "`", "".join(FILES.vocabulary.decode(tokens)))
    else:
        assert reply.calls or choice == "auto"
