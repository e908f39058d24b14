"""Holds a reply to a JSON schema, or to tool calls that follow theirs, through llguidance."""

import re
from collections.abc import Mapping
from functools import cached_property, partial

import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from ling_edge.chat.bounds import require_bounded, require_enforceable
from ling_edge.chat.files import ChatFiles
from ling_edge.chat.lark import ReplyForm
from ling_edge.chat.schemas import Schema
from ling_edge.chat.trial import MOST_BYTES, MOST_SECONDS, TooCostly, on_large_stack, tried_grammar
from ling_edge.errors import LingEdgeError

_MOST_NAMED = 5  # tools in an error message


class GrammarGuide:
    """This guide follows one reply through a compiled grammar."""

    def __init__(self, matcher: LLMatcher, subject: str) -> None:
        self._matcher = matcher
        self._subject = subject
        self._check()

    def copy(self) -> "GrammarGuide":
        return GrammarGuide(self._matcher.deep_copy(), self._subject)

    def forbidden(self) -> Tensor:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._check()
        return allowed == 0

    def accept(self, token: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)

    def _check(self) -> None:
        if self._matcher.is_error():
            first_line = self._matcher.get_error().strip().splitlines()[0]
            cause = re.sub(r"^at \S+ ", "", first_line[:300])
            raise _unenforceable(self._subject, cause)


class Grammars:
    """This compiles grammars for one model's vocabulary. Any thread may use it."""

    def __init__(self, files: ChatFiles, vocabulary: int) -> None:
        self._files = files
        self._vocabulary = vocabulary

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._files.vocabulary.tokenizer.to_str(), self._vocabulary, sorted(self._files.stops))

    def guide(self, form: ReplyForm) -> GrammarGuide:
        if not isinstance(form.schema, Mapping | None):
            raise LingEdgeError("schema must be a dict that holds a JSON schema.")
        require_bounded(form.schema, "The schema of the answer")
        strict_tools = [function for function in form.functions if function.get("strict")]
        require_enforceable([form.schema, *strict_tools])
        subject = _subject(form.schema, strict_tools)
        try:
            grammar = tried_grammar(form)
        except TooCostly:
            cause = f"compiling it takes more than {MOST_SECONDS} s or {MOST_BYTES // 10**6} MB, or recurses too deeply"
            raise _unenforceable(subject, cause) from None
        compiling = on_large_stack(partial(LLMatcher, self.tokenizer, grammar, log_level=0))
        return GrammarGuide(compiling.result(), subject)


def _subject(schema: Schema | None, strict_tools: list[Schema]) -> str:
    """Names the schemas that an error may lie in."""
    names = [function["name"] for function in strict_tools]
    if len(names) > _MOST_NAMED:
        names = ["a strict tool"]
    if schema is not None:
        names.insert(0, "the answer")
    return " or ".join(names) or "a tool"


def _unenforceable(subject: str, cause: str) -> LingEdgeError:
    return LingEdgeError(f"The schema of {subject} cannot be enforced ({cause}). Simplify it.")
