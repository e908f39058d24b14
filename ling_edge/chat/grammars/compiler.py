"""Compiles the JSON schemas of answers and of strict tools, through llguidance."""

import json
import logging
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache, partial

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from ling_edge.chat.bounds import require_bounded, require_enforceable
from ling_edge.chat.files import ChatFiles
from ling_edge.chat.grammars import trial
from ling_edge.chat.grammars.masks import Masks
from ling_edge.chat.parsing.form import ReplyForm
from ling_edge.chat.schemas import Schema
from ling_edge.errors import LingEdgeError

_log = logging.getLogger(__name__)
_TOO_COSTLY = (
    f"compiling it takes more than {trial.MOST_SECONDS} s or {trial.MOST_BYTES // 10**6} MB, or recurses too deeply"
)

type ValueGrammars = Mapping[tuple[str, int, str], str]  # by the tool's name, the variant's number and the key


class Matcher:
    """A matcher follows one text through a compiled grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    @property
    def error(self) -> str | None:
        """Why the text has left the grammar, or why the grammar cannot be followed."""
        if not self._matcher.is_error():
            return None
        first_line = self._matcher.get_error().strip().splitlines()[0]
        return re.sub(r"^at \S+ ", "", first_line[:300])

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def forbidden(self) -> NDArray[np.bool_]:
        return np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) == 0

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    """This compiles grammars for one model's vocabulary. Any thread may use it."""

    def __init__(self, files: ChatFiles, vocabulary: int) -> None:
        self.files = files
        self._vocabulary = vocabulary
        # An agent sends the same tools with every turn, and must not wait each time for a trial that fails.
        self._cached_value_grammars = lru_cache(8)(_value_grammars)
        self._cached_matcher = lru_cache(64)(self._compile)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self.files.vocabulary.tokenizer.to_str(), self._vocabulary, sorted(self.files.stops))

    @cached_property
    def masks(self) -> Masks:
        return Masks(self.files.vocabulary.tokenizer, self.tokenizer, self.files.stops)

    def answer_matcher(self, form: ReplyForm) -> Matcher | None:
        """Returns a matcher that stands where the reply's answer begins, if that has a schema."""
        if form.schema is None:
            return None
        if not isinstance(form.schema, Mapping):
            raise LingEdgeError("schema must be a dict that holds a JSON schema.")
        require_bounded(form.schema, "The schema of the answer")
        require_enforceable([form.schema])
        try:
            matcher = self._compile(trial.tried_answer_grammar(form.schema))
        except trial.TooCostly:
            raise unenforceable_answer(_TOO_COSTLY) from None
        if matcher.error:
            raise unenforceable_answer(matcher.error)
        for token in () if form.reasoning_open else form.begun:
            matcher.accept(token)
        if matcher.error:
            raise LingEdgeError(
                "The last assistant message does not begin JSON of the schema, so it cannot be continued. "
                "Write it on one line, with a space after each colon and comma, or leave it out."
            )
        return matcher

    def value_grammars(self, form: ReplyForm) -> ValueGrammars:
        strict = [signature.function for signature in form.tools.values() if signature.strict]
        return self._cached_value_grammars(trial.as_json(strict)) if strict else {}

    def value_matcher(self, grammar: str) -> Matcher:
        """Returns a new matcher for one of the `value_grammars`."""
        return self._cached_matcher(grammar).copy()

    def _compile(self, grammar: str) -> Matcher:
        return Matcher(trial.on_large_stack(partial(LLMatcher, self.tokenizer, grammar, log_level=0)).result())


def _value_grammars(encoded_functions: str) -> ValueGrammars:
    """A value whose schema cannot be enforced has no grammar, and is held no more than any other tool's."""
    functions: list[Schema] = json.loads(encoded_functions)
    try:
        require_enforceable(functions)
        tried = trial.tried_value_grammars(functions)
    except (LingEdgeError, trial.TooCostly) as error:
        _log.warning("Strict tools are held only to their names and keys: %s", str(error) or _TOO_COSTLY)
        return {}
    if failed := sorted({name for name, _, _, grammar in tried if grammar is None}):
        _log.warning("The schemas of some values cannot be enforced, in the strict tools %r.", failed)
    return {(name, variant, key): grammar for name, variant, key, grammar in tried if grammar}


def unenforceable_answer(cause: str) -> LingEdgeError:
    return LingEdgeError(f"The schema of the answer cannot be enforced ({cause}). Simplify it.")
