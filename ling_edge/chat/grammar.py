"""Holds a reply to a JSON schema, or to tool calls that follow theirs, through llguidance."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from ling_edge.chat.files import ChatFiles
from ling_edge.chat.schemas import Schema, alternatives, constants, is_plain_text, listed, properties
from ling_edge.errors import LingEdgeError

# Left free, whitespace is where a model that would rather write something else goes on for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_COMMON_RULES = (
    "TEXT: /(?s:.+)/",
    r"NL: /\n{1,2}/",
    "text: TEXT? ((<think> | </think> | <tool_call> | <tool_response> | </tool_response>) TEXT?)*",
)


class GrammarGuide:
    def __init__(self, matcher: LLMatcher, subject: str) -> None:
        self._matcher = matcher
        self._subject = subject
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
            cause = re.sub(r"^at \S+ ", "", self._matcher.get_error().strip().splitlines()[0][:300])
            raise LingEdgeError(f"The schema of {self._subject} cannot be enforced ({cause}). Simplify it.")


class Grammars:
    def __init__(self, files: ChatFiles, vocabulary: int) -> None:
        self._files = files
        self._vocabulary = vocabulary

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._files.vocabulary.tokenizer.to_str(), self._vocabulary, sorted(self._files.stops))

    def guide(
        self, think: bool, schema: Schema | None, callable_: Mapping[str, Schema], must_call: bool
    ) -> GrammarGuide:
        """For a reply that calls some of those functions or, unless it must, is text or JSON of the schema."""
        rules = [*_COMMON_RULES]
        answers = []
        if callable_:
            rules += [rule for n, function in enumerate(callable_.values()) for rule in _call_rules(f"f{n}", function)]
            rules.append(f"call: <tool_call> ({' | '.join(f'f{n}' for n in range(len(callable_)))}) </tool_call>")
            rules.append("calls: call (NL? call)*")
            answers.append("calls")
        if not must_call:
            rules += [] if schema is None else [f"answer: {_json(schema)}"]
            answers.append("answer" if schema is not None else "TEXT? (call TEXT?)*")
        start = f"start: {'TEXT? </think>' if think else ''} NL? ({' | '.join(answers)})"
        start += " | TEXT? calls" if think and callable_ else ""
        subjects = ["the answer"] * (schema is not None) + [name for name, f in callable_.items() if f.get("strict")]
        matcher = LLMatcher(self.tokenizer, "\n".join([start, *rules]), log_level=0)
        return GrammarGuide(matcher, " or ".join(subjects) or "a tool")


def _json(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _call_rules(rule: str, function: Schema) -> list[str]:
    """Only a strict tool's arguments are held to their schema, and they come in its order."""
    root = function.get("parameters") or {}
    rules = list[str]()
    forms = []
    if not function.get("strict"):
        return [f"{rule}: {_literal(function['name'])} NL? ({_argument('TEXT', 'text')})*"]
    for whole in alternatives(root, root):
        if "allOf" in whole:
            raise LingEdgeError(f"The strict tool {function['name']} has an allOf as its parameters. Merge its parts.")
        arguments = []
        for key, schema in properties(whole).items():
            names = []
            for each in alternatives(schema, root):
                # One terminal, whose name is in capitals, holds any number of constants.
                names.append(f"{rule}_{len(rules)}".upper() if constants(each) else f"{rule}_{len(rules)}")
                rules.append(f"{names[-1]}: {_value(each, root)}")
            arguments.append(
                f"({_argument(_literal(key), ' | '.join(names))}){'?' * (key not in listed(whole, 'required'))}"
            )
        forms.append(f"{_literal(function['name'])} NL? {' '.join(arguments)}")
    return [f"{rule}: {' | '.join(forms)}", *rules]


def _argument(key: str, value: str) -> str:
    return f"<arg_key> {key} </arg_key> NL? <arg_value> ({value}) </arg_value> NL?"


def _value(schema: Schema, root: Schema) -> str:
    if known := constants(schema):
        return " | ".join(
            _literal(each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)) for each in known
        )
    if not is_plain_text(schema):
        return _json({**_rerooted(schema), "$defs": {"root": _rerooted(root)}})
    least, most = (value if isinstance(value := schema.get(key), int) else "" for key in ("minLength", "maxLength"))
    return f"/(?s:.{{{least or 0},{most}}})/" if least or most != "" else "text"


def _rerooted(node: Any) -> Any:
    """For a part of a schema that is compiled alone, with the whole among its definitions."""
    if isinstance(node, Mapping):
        inner = {key: _rerooted(value) for key, value in node.items()}
        is_local = isinstance(node.get("$ref"), str) and node["$ref"].startswith("#")
        return inner | {"$ref": f"#/$defs/root{node['$ref'][1:]}"} if is_local else inner
    return list(map(_rerooted, node)) if isinstance(node, list | tuple) else node
