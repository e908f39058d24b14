"""What a request says about its reply, apart from its messages and its sampling options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ling_edge.chat.template import Tool


@dataclass(frozen=True)
class ChatSettings:
    """These settings decide how a conversation is rendered, and what form its reply may take."""

    think: bool = True
    reasoning_budget: int | None = None  # in tokens; the reasoning is closed for the model when they are spent
    tools: Sequence[Tool] = ()
    tool_choice: str | Mapping[str, Any] = "auto"  # as Chat Completions spells it
    parallel_tool_calls: bool = True
    schema: Mapping[str, Any] | None = None  # of the answer
    stop: str | Sequence[str] = ()
    cache_salt: str = ""  # only requests with the same salt reuse each other's prompts
