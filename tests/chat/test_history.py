"""A returned turn is encoded as it was generated, unless it has been edited."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ling_edge
from ling_edge.chat.files import ChatFiles
from ling_edge.chat.history import History
from ling_edge.chat.settings import ChatSettings

FILES = ChatFiles(ling_edge.MINIATURE, {"vocab_size": 1792})
PARAMETERS = {"type": "object", "properties": {"path": {}, "size": {}, "force": {"default": False}}}
PLAIN = ChatSettings(tools=[{"type": "function", "function": {"name": "save", "parameters": PARAMETERS}}])
QUESTION = {"role": "user", "content": "Save it."}
NEXT = {"role": "user", "content": "Thanks."}
CALL = (
    "<tool_call>save\n<arg_key>path</arg_key>\n<arg_value>a</arg_value>\n"
    "<arg_key>size</arg_key>\n<arg_value>1.0</arg_value>\n</tool_call>"
)
WRITTEN = f"\nPlan.\n</think>\n\nFirst  this. \n{CALL}\n\nThen that.\n"


def calls(**arguments):
    return [{"id": "x", "function": {"name": "save", "arguments": json.dumps(arguments)}}]


def assistant(content, reasoning="", **rest):
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, **rest}


SENT = assistant("First  this. \nThen that.\n", "Plan.", tool_calls=calls(path="a", size=1.0))


def text(tokens):
    return "".join(FILES.vocabulary.decode(tokens))


def generate(history, messages, written, message, chat=PLAIN):
    """Plays a reply, and returns the tokens that the model has seen by its end."""
    encoded = history.encode(messages, chat)
    generated = FILES.vocabulary.encode(written)
    history.remember(encoded, chat, message, generated)
    return encoded.tokens + generated


def as_sent(messages, chat=PLAIN):
    return FILES.encode_conversation(messages, chat.tools, chat.think)


@pytest.fixture
def history():
    return History(FILES, context=8192)


def parts(*texts):
    return [{"type": "text", "text": each} for each in texts]


SAME = {
    "as it was sent": [SENT],
    "trimmed": [SENT | {"content": SENT["content"].strip(), "reasoning_content": "\nPlan. "}],
    "without reasoning": [SENT | {"reasoning_content": None}],
    "reasoning in tags": [SENT | {"reasoning_content": "", "content": "<think>Plan.</think>" + SENT["content"]}],
    "other JSON": [SENT | {"tool_calls": calls(size=1, path="a")}],
    "a default filled in": [SENT | {"tool_calls": calls(path="a", size=1, force=False)}],
    "in parts": [SENT | {"content": parts("First  this.", "Then that.")}],
    "in messages": [
        assistant("", "Plan."),
        assistant("First  this."),
        assistant(None, tool_calls=SENT["tool_calls"]),
        assistant("Then that."),
    ],
}
EDITED = {
    "text": SENT | {"content": "First  this. \nThen those."},
    "inner space": SENT | {"content": "First this. \nThen that."},
    "order of text": SENT | {"content": parts("Then that.", "First  this.")},
    "reasoning": SENT | {"reasoning_content": "Another plan."},
    "value": SENT | {"tool_calls": calls(path="a ", size=1)},
    "type": SENT | {"tool_calls": calls(path="a", size=True)},
    "not the default": SENT | {"tool_calls": calls(path="a", size=1, force=0)},
    "no call": SENT | {"tool_calls": []},
    "two calls": SENT | {"tool_calls": 2 * SENT["tool_calls"]},
}


@pytest.mark.parametrize("returned", SAME.values(), ids=SAME)
def test_a_turn_that_means_the_same_gets_the_generated_tokens(history, returned):
    seen = generate(history, [QUESTION], WRITTEN, SENT)
    tokens = history.encode([QUESTION, *returned, NEXT], PLAIN).tokens
    assert tokens[: len(seen)] == seen
    assert (
        text(tokens[len(seen) :]) == "<|role_end|><role>HUMAN</role>Thanks.<|role_end|><role>ASSISTANT</role>\n<think>"
    )


@pytest.mark.parametrize("returned", EDITED.values(), ids=EDITED)
def test_an_edited_turn_is_rendered_as_edited(history, returned):
    generate(history, [QUESTION], WRITTEN, SENT)
    assert history.encode([QUESTION, returned, NEXT], PLAIN).tokens == as_sent([QUESTION, returned, NEXT])


@pytest.mark.parametrize(("question", "salt"), [(QUESTION, "theirs"), (QUESTION, ""), (NEXT, "mine")])
def test_a_reply_is_kept_for_its_own_salt_and_prompt(history, question, salt):
    generate(
        history,
        [QUESTION],
        "A secret.</think>Done.",
        assistant("Done.", "A secret."),
        replace(PLAIN, cache_salt="mine"),
    )
    messages = [question, assistant("Done."), NEXT]
    assert history.encode(messages, replace(PLAIN, cache_salt=salt)).tokens == as_sent(messages)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("\n</think>One, two, STOP", assistant("One, two, ")),
        ("\n</think>Here is a\n<tool_call>sa", assistant("Here is a")),
        (f"\n</think>{CALL}\n<tool_call>save", assistant("", tool_calls=SENT["tool_calls"])),
        ("\nHm.</think>Yes.<role>HUMAN</role>Yes.", assistant("Yes.", "Hm.")),
    ],
)
def test_what_the_client_never_got_is_not_put_back(history, written, message):
    generate(history, [QUESTION], written, message)
    assert history.encode([QUESTION, message, NEXT], PLAIN).tokens == as_sent([QUESTION, message, NEXT])


SPACE = st.text(" \n\t", max_size=3)
WORDS = st.lists(st.sampled_from(["a", " b", "\n", "é", "🦊", "</think>", "<tool_call>"]), max_size=4).map("".join)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.tuples(SPACE, WORDS, SPACE, WORDS, SPACE, st.booleans()), min_size=1, max_size=4), st.booleans())
def test_each_prompt_begins_with_all_that_the_model_has_seen(turns, think):
    history = History(FILES, context=8192)
    chat = ChatSettings(think=think)
    messages = [QUESTION]
    for before, thought, between, words, after, returns_reasoning in turns:
        reasoning = f"Hm{thought}." if think else ""
        opening = f"{before}{reasoning}{between}</think>" if think else ""
        answer = f"So{words}."
        seen = generate(
            history, messages, opening + between + answer + after, assistant(answer + after, reasoning), chat
        )
        messages += [assistant(answer, reasoning if returns_reasoning else ""), NEXT]
        assert history.encode(messages, chat).tokens[: len(seen)] == seen


def test_a_second_reply_with_the_same_answer_leaves_the_first_its_own_reasoning(history):
    first = generate(history, [QUESTION], "\nOne.</think>Done.", assistant("Done.", "One."))
    second = generate(history, [QUESTION], "\nTwo.</think>Done.", assistant("Done.", "Two."))
    for reasoning, seen in [("One.", first), ("Two.", second), ("", second)]:
        assert history.encode([QUESTION, assistant("Done.", reasoning), NEXT], PLAIN).tokens[: len(seen)] == seen


@pytest.mark.parametrize(("context", "filler", "restored"), [(4000, 0, True), (800, 0, False), (4000, 3700, False)])
def test_dropped_reasoning_takes_neither_much_of_the_context_nor_the_room_for_a_reply(context, filler, restored):
    history = History(FILES, context)
    reasoning = "7" * 200
    generate(history, [QUESTION], f"{reasoning}</think>Done.", assistant("Done.", reasoning), ChatSettings())
    messages = [QUESTION, assistant("Done."), {"role": "user", "content": "1" * filler}]
    assert (reasoning in text(history.encode(messages, ChatSettings()).tokens)) == restored


def test_the_least_recently_used_replies_are_forgotten():
    history = History(FILES, context=8192, most_bytes=5000)

    def question(number):
        return {"role": "user", "content": str(number)}

    def is_remembered(number):
        return "Done. " in text(history.encode([question(number), assistant("Done."), NEXT], PLAIN).tokens)

    for number in range(20):
        generate(history, [question(number)], "</think>Done. ", assistant("Done. "))
        assert is_remembered(0)
    assert is_remembered(19)
    assert not is_remembered(1)


def test_threads_share_a_history_that_is_always_full():
    history = History(FILES, context=8192, most_bytes=3000)

    def converse(number):
        chat = ChatSettings(cache_salt=str(number))
        for _ in range(20):
            generate(history, [QUESTION], f"<{number}></think>Done.", assistant("Done.", f"<{number}>"), chat)
            prompt = text(history.encode([QUESTION, assistant("Done."), NEXT], chat).tokens)
            assert f"<think><{number}></think>" in prompt or "<think></think>" in prompt

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(converse, range(4)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(
    ("last", "think", "begun", "reasoning_open"),
    [
        (assistant("2 + 3 = "), True, "</think>2 + 3 = ", False),
        (assistant("2 + 3 ="), False, "2 + 3 =", False),
        (assistant("It is", "Add them."), True, "Add them.</think>It is", False),
        (assistant("", "First, "), True, "First, ", True),
        (assistant("<think>First, "), True, "First, ", True),
        (assistant(""), True, "", True),
        (assistant(None), False, "", False),
    ],
)
def test_a_last_assistant_message_is_continued(history, last, think, begun, reasoning_open):
    chat = ChatSettings(think=think)
    encoded = history.encode([QUESTION, last], chat)
    assert encoded.tokens == as_sent([QUESTION], chat) + encoded.begun
    assert text(encoded.begun) == begun
    assert encoded.reasoning_open == reasoning_open


def test_a_last_message_with_calls_is_a_whole_turn(history):
    assert history.encode([QUESTION, SENT], PLAIN).tokens == as_sent([QUESTION, SENT])


def test_an_assistant_message_alone_is_continued(history):
    assert text(history.encode([assistant("Once")], PLAIN).tokens).endswith("<think></think>Once")


@pytest.mark.parametrize("returned", [[assistant("2 + 3 = 5.")], [assistant("2 + 3 ="), assistant(" 5.\n")]])
def test_a_continued_turn_is_remembered_whole(history, returned):
    seen = generate(history, [QUESTION, assistant("2 + 3 =")], " 5.\n", assistant(" 5.\n"))
    assert history.encode([QUESTION, *returned, NEXT], PLAIN).tokens[: len(seen)] == seen


def test_a_system_message_stays_where_it_stands(history):
    seen = generate(history, [QUESTION], WRITTEN, SENT)
    tokens = history.encode([QUESTION, SENT, {"role": "system", "content": "Hurry."}], PLAIN).tokens
    assert text(tokens[len(seen) :]).startswith("<|role_end|><role>SYSTEM</role>Hurry.<|role_end|>")


@pytest.mark.parametrize(("content", "reused"), [("One, two,", True), ("One, two, ", False), ("One,  two,", False)])
def test_a_reply_that_was_cut_off_goes_on_from_its_own_tokens(history, content, reused):
    seen = generate(history, [QUESTION], "\nCount.\n</think>\nOne, two,", assistant("One, two,", "Count."))
    tokens = history.encode([QUESTION, assistant(content, "Count.")], PLAIN).tokens
    assert (tokens == seen) == reused
    assert text(tokens).endswith(content)
