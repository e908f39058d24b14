"""What a request allows its reply to be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ling_edge.chat.messages import functions
from ling_edge.chat.parsing.signatures import Signature
from ling_edge.chat.schemas import Schema
from ling_edge.chat.settings import ChatSettings
from ling_edge.errors import LingEdgeError


@dataclass(frozen=True)
class ReplyForm:
    """A reply of this form calls some of the tools or, unless it must call one, is text or JSON of the schema."""

    reasoning_open: bool  # where the reply begins
    tools: Mapping[str, Signature] = field(default_factory=dict)  # those that may be called
    must_call: bool = False
    one_call: bool = False
    schema: Schema | None = None
    reasoning_budget: int | None = None
    begun: Sequence[int] = ()  # the reasoning or the answer that the reply continues

    @property
    def is_forced(self) -> bool:
        """Whether the answer cannot be prose."""
        return self.must_call or self.schema is not None

    @property
    def needs_guide(self) -> bool:
        return bool(self.tools) or self.is_forced or (self.reasoning_open and self.reasoning_budget is not None)

    def with_reasoning_at_most(self, tokens: int) -> "ReplyForm":
        """Lowers the budget, if there is one."""
        if self.reasoning_budget is None:
            return self
        return replace(self, reasoning_budget=min(self.reasoning_budget, tokens))


def reply_form(settings: ChatSettings) -> ReplyForm:
    """Checks what the settings say about the reply."""
    budget = settings.reasoning_budget
    if budget is not None and not (type(budget) is int and budget >= 0):
        raise LingEdgeError("reasoning_budget must be a whole number of tokens from 0 up, or None for no limit.")
    if not isinstance(settings.cache_salt, str):
        raise LingEdgeError("cache_salt must be a string.")
    known = functions(settings.tools)
    names, must_call = _callable_names(list(known), settings.tool_choice)
    names_a_function = isinstance(settings.tool_choice, Mapping) and "function" in settings.tool_choice
    return ReplyForm(
        reasoning_open=settings.think,
        tools={name: Signature(known[name]) for name in names},
        must_call=must_call,
        one_call=names_a_function or not settings.parallel_tool_calls,
        schema=settings.schema,
        reasoning_budget=budget,
    )


def _callable_names(known: list[str], choice: Any) -> tuple[list[str], bool]:
    """Returns the names of the tools that may be called, and whether one must be."""
    match choice:
        case "none" | {"type": "none"}:
            return [], False
        case "auto":
            return known, False
        case "required" if known:
            return known, True
        case {"function": {"name": str(name)}} if name in known:
            return [name], True
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}}:
            return _callable_names([name for tool in tools for name in _callable_names(known, tool)[0]], mode)
        case {"type": "auto" | "required" as mode}:
            return _callable_names(known, mode)
    raise LingEdgeError(
        'tool_choice must be "auto", "none", or, given tools, "required" or '
        '{"type": "function", "function": {"name": ...}} with the name of one of them.'
    )
