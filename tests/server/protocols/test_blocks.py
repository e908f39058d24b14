"""Grouping events into blocks, at splits that no tokenizer would make."""

import json

from hypothesis import given
from hypothesis import strategies as st

from ling_edge.chat.events import Arguments, CallEnd, CallStart, Finish
from ling_edge.server.protocols.blocks import Blocks
from ling_edge.server.protocols.requests.tools import Toolbox


def steps_of(*events):
    return list(Blocks(Toolbox([{"type": "custom", "name": "patch"}])).steps(events))


@given(st.text('a"\\\n\x00ué🦊}'), st.booleans(), st.integers(1, 7))
def test_the_text_of_a_custom_tool_is_streamed_however_its_json_is_split(text, ascii_only, width):
    arguments = json.dumps({"input": text}, ensure_ascii=ascii_only)
    pieces = [Arguments(arguments[start : start + width]) for start in range(0, len(arguments), width)]
    steps = steps_of(CallStart("patch"), *pieces)
    assert "".join(step.piece for step in steps) == text
    assert steps_of(CallStart("patch"), *pieces, CallEnd())[-1].block.text == text


def test_the_text_of_a_custom_tool_is_found_after_another_argument():
    steps = steps_of(CallStart("patch"), Arguments('{"why": "x", "input": "y"}'), CallEnd())
    assert [(step.action, step.piece) for step in steps] == [("open", ""), ("grow", "y"), ("close", "")]


def test_a_call_that_is_cut_off_before_its_arguments_never_opens():
    assert not steps_of(CallStart("patch"), Finish("length"))
