"""The benchmark of the guide runs, on the miniature, and its scripts are where they claim to be. No speed is judged."""

import pytest

from benchmarks import tool_calls
from tests.chat.scripts import allows, encode, new_guide


def test_every_row_is_measured(miniature):
    lines = list(tool_calls.measure(miniature.engine, miniature.files, tool_count=5, tokens=30, rounds=1))
    assert sum("the speed without tools" in line for line in lines) == 3


@pytest.mark.parametrize(("row", "least", "most"), [(0, 0, 0), (1, 190, 200), (2, 170, 200)])
def test_a_script_obeys_the_guide_and_is_masked_as_its_row_says(row, least, most):
    tools = tool_calls.agent_tools(5)
    guide = new_guide(think=False, tools=tools)
    masked = 0
    for token in encode(list(tool_calls.scripts(tools).values())[row])[:200]:
        assert allows(guide, token)
        masked += guide.forbidden() is not None
        guide.accept(token)
    assert least <= masked <= most
