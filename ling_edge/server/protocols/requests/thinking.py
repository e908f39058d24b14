"""The many ways in which clients switch thinking and limit it. Every protocol understands all of them."""

import sys
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, model_validator

from ling_edge.server.defaults import RequestDefaults
from ling_edge.server.protocols.requests.tolerance import Tolerant, ignored

# The model lowers any budget so that an answer still fits, and this one has no other limit.
LARGEST_BUDGET = sys.maxsize
_EFFORT_BUDGETS = {
    **dict.fromkeys(("none", "minimal", "off"), 0),
    "low": 1024,
    "medium": 4096,
    "high": 16384,
    **dict.fromkeys(("xhigh", "max"), LARGEST_BUDGET),
}
_UNLIMITED = -1
_Budget = Annotated[int, Field(ge=_UNLIMITED)]
_BUDGET_NAMES = AliasChoices(
    "thinking_budget_tokens", "thinking_budget", "thinking_token_budget", "reasoning_budget_tokens", "reasoning_budget"
)


class ThinkingConfig(Tolerant):
    """This is Anthropic's `thinking`, or the `reasoning` of OpenAI and OpenRouter."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: _Budget | None = Field(default=None, validation_alias=AliasChoices("budget_tokens", "max_tokens"))
    display: str | None = None
    summary: str | None = Field(default=None, validation_alias=AliasChoices("summary", "generate_summary"))

    @model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, value: Any) -> Any:
        match value:
            case bool():
                return {"enabled": value}
            case "enabled" | "disabled" | "adaptive":
                return {"type": value}
            case str():
                return {"effort": value}
        return value

    @property
    def switch(self) -> bool | None:
        return self.enabled if self.type is None else self.type not in ("disabled", "none", "off")


class ThinkingFields(Tolerant):
    """These fields may stand in a request itself, or in its `chat_template_kwargs`."""

    enable_thinking: bool | None = None
    thinking_option: Literal["on", "off"] | None = None
    thinking: ThinkingConfig = Field(default=ThinkingConfig(), validation_alias=AliasChoices("thinking", "think"))
    reasoning: ThinkingConfig = ThinkingConfig()
    reasoning_effort: str | None = None
    thinking_budget: _Budget | None = Field(default=None, validation_alias=_BUDGET_NAMES)

    def switches(self) -> list[bool | None]:
        option = None if self.thinking_option is None else self.thinking_option == "on"
        return [self.enable_thinking, self.thinking.switch, self.reasoning.switch, option]

    def budgets(self) -> list[int | None]:
        return [self.thinking_budget, self.thinking.budget_tokens, self.reasoning.budget_tokens]

    def efforts(self) -> list[str | None]:
        return [self.reasoning_effort, self.reasoning.effort, self.thinking.effort]


def thinking_settings(sources: list[ThinkingFields], defaults: RequestDefaults) -> tuple[bool, int | None]:
    """Returns whether the model thinks, and its budget. An earlier source wins over a later one.

    A switch wins over a budget in tokens, and that wins over an effort level.
    """
    think = _first(switch for source in sources for switch in source.switches())
    budgets = [budget for source in sources for budget in source.budgets()]
    by_effort = [_effort_budget(effort.lower()) for source in sources for effort in source.efforts() if effort]
    if think:  # a switch that is on overrules a level that would switch thinking off
        by_effort = [budget for budget in by_effort if budget != 0]
    budget = _first(budgets + by_effort)
    if think is None:
        think = defaults.think if budget in (None, _UNLIMITED) else budget != 0
    if budget is None:
        budget = defaults.reasoning_budget
    return think, budget if think and budget != _UNLIMITED else None


def _effort_budget(effort: str) -> int | None:
    if effort not in _EFFORT_BUDGETS:
        ignored.add("effort level", effort)
    return _EFFORT_BUDGETS.get(effort)


def _first[T](values: Iterable[T | None]) -> T | None:
    return next((value for value in values if value is not None), None)
