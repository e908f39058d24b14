"""What an assistant turn means, apart from the ways in which a client may spell it when it sends the turn back."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ling_edge.chat.messages import THINK_END, text_parts
from ling_edge.chat.template import Message

_CALL_END = "</tool_call>"


class Meaning(NamedTuple):
    """A meaning is a turn's reasoning, answer and calls, without white space at their edges."""

    reasoning: str
    parts: list[str]  # of the answer
    calls: list[tuple[str, Any]]  # each a name and its arguments

    @property
    def answer(self) -> str:
        return "".join(self.parts)

    def digest(self) -> bytes:
        """Hashes all but the answer's white space, which depends on how it was split. `spells` checks that."""
        letters = "".join(self.answer.split())
        return hashlib.sha256(json.dumps([self.reasoning, letters, self.calls], sort_keys=True).encode()).digest()

    def spells(self, answer: str) -> bool:
        """Says whether the answer consists of these parts, with nothing but white space between them."""
        place = 0
        for part in self.parts:
            while answer[place : place + 1].isspace():
                place += 1
            if not answer.startswith(part, place):
                return False
            place += len(part)
        return place == len(answer)

    def accounts_for(self, written: str) -> bool:
        """Says whether what the model wrote ends as this turn does, and not in a stop string or half of a call."""
        if self.calls:
            _, _, after_calls = written.rpartition(_CALL_END)
            return self.answer.endswith(after_calls.strip().removeprefix(THINK_END).lstrip())
        return written.rstrip().endswith(self.answer or THINK_END)


def meaning_of(messages: Sequence[Message], functions: Mapping[str, Mapping[str, Any]]) -> Meaning:
    """Reads checked assistant messages as one turn. `functions` holds the definitions on offer, by name."""
    thoughts = [message.get("reasoning_content", "").strip() for message in messages]
    parts = [part.strip() for message in messages for part in text_parts(message["content"])]
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    return Meaning(
        "".join(thoughts),
        [part for part in parts if part],
        [(call["name"], _without_defaults(call["arguments"], functions.get(call["name"], {}))) for call in calls],
    )


def _without_defaults(arguments: Mapping[str, Any], function: Mapping[str, Any]) -> dict[str, str]:
    """Returns each argument as JSON, unless it has its schema's default: some clients fill those in."""
    properties = (function.get("parameters") or {}).get("properties") or {}
    kept = {}
    for key, value in arguments.items():
        schema: Any = properties.get(key)
        spelled = _canonical_json(value)
        like_default = isinstance(schema, Mapping) and "default" in schema and value == schema["default"]
        if not like_default or spelled != _canonical_json(schema["default"]):  # in Python, 0 equals False
            kept[str(key)] = spelled
    return kept


def _canonical_json(value: Any) -> str:
    """Spells equal JSON values alike, whatever the order of their keys. JavaScript writes 1.0 as 1."""

    def number(text: str) -> float:
        parsed = float(text)
        return int(parsed) if parsed.is_integer() else parsed

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)
