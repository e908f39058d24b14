"""Holds a reply to a JSON schema, or to tool calls that follow theirs, through llguidance."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from ling_edge.chat.calls import Schema, alternatives, constants
from ling_edge.chat.files import ChatFiles
from ling_edge.errors import LingEdgeError

# Left free, whitespace is where a model that would rather write something else goes on for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


class GrammarGuide:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._check()

    def forbidden(self) -> Tensor:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._check()
        return allowed == 0

    def accept(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().splitlines()[0][:300]
            raise LingEdgeError(f"The schema cannot be enforced ({cause}). Simplify it.")


class Grammars:
    def __init__(self, files: ChatFiles, vocabulary: int) -> None:
        self._files, self._vocabulary = files, vocabulary

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._files.vocabulary.tokenizer.to_str(), self._vocabulary, sorted(self._files.stops))

    def guide(
        self, think: bool, schema: Schema | None, callable_: Mapping[str, Schema], must_call: bool
    ) -> GrammarGuide:
        """For a reply that calls some of those functions or, unless it must, is text or JSON of the schema."""
        rules, answers = [r"TEXT: /(?s:.+)/", r"NL: /\n{1,2}/"], []
        if callable_:
            rules += [rule for n, function in enumerate(callable_.values()) for rule in _call_rules(f"f{n}", function)]
            rules.append(f"call: <tool_call> ({' | '.join(f'f{n}' for n in range(len(callable_)))}) </tool_call>")
            answers.append("call (NL? call)*")
        if not must_call:
            rules += [] if schema is None else [f"answer: {_json(schema)}"]
            answers.append("answer" if schema is not None else "TEXT? (call (NL? call)*)?")
        reasoning = "TEXT? </think>" if think else ""
        start = f"start: {reasoning} NL? ({' | '.join(answers)})"
        if think and callable_:
            start += " | TEXT? call (NL? call)*"
        return GrammarGuide(LLMatcher(self.tokenizer, "\n".join([start, *rules]), log_level=0))


def _json(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else '""'


def _call_rules(rule: str, function: Schema) -> list[str]:
    """Arguments come in the order of their schema."""
    parameters, rules, arguments = function.get("parameters") or {}, [], []
    shared = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
    for number, (key, schema) in enumerate((parameters.get("properties") or {}).items()):
        options = [
            form
            for each in alternatives(schema, parameters)
            for form in _values(each, shared, bool(function.get("strict")))
        ]
        rules += [f"{rule}_{number}_{n}: {form}" for n, form in enumerate(options)]
        value = " | ".join(f"{rule}_{number}_{n}" for n in range(len(options)))
        needed = isinstance(parameters.get("required"), list) and key in parameters["required"]
        arguments.append(f"({_argument(_literal(key), value)}){'' if needed else '?'}")
    if parameters.get("additionalProperties"):
        arguments.append(f"({_argument('TEXT', 'TEXT?')})*")
    return [f"{rule}: {_literal(function['name'])} NL? {' '.join(arguments)}", *rules]


def _argument(key: str, value: str) -> str:
    return f"<arg_key> {key} </arg_key> NL? <arg_value> ({value}) </arg_value> NL?"


def _values(schema: Schema, shared: dict[str, Any], strict: bool) -> list[str]:
    if listed := constants(schema):
        return [_literal(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)) for each in listed]
    if schema.get("type", "string") != "string":
        return [_json({**schema, **shared})]
    if strict and (unmet := schema.keys() & {"pattern", "format"}):
        raise LingEdgeError(f"A strict tool cannot have a {min(unmet)} on a string argument. Remove it, or `strict`.")
    least, most = (value if isinstance(value := schema.get(key), int) else "" for key in ("minLength", "maxLength"))
    return [f"/(?s:.{{{least or 0},{most}}})/" if least or most != "" else "TEXT?"]
