"""Keeps a reply well formed, by forbidding the tokens that would spoil it."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ling_edge.chat.grammars.compiler import Grammars, Matcher, ValueGrammars, unenforceable_answer
from ling_edge.chat.grammars.masks import Masks, Words
from ling_edge.chat.parsing.call import CallReader, Place
from ling_edge.chat.parsing.form import ReplyForm
from ling_edge.chat.parsing.parser import ReplyParser
from ling_edge.chat.parsing.signatures import Filled
from ling_edge.chat.parsing.tags import ROLE_MARKERS, Tag
from ling_edge.chat.parsing.values import spelling

_BREAKS = b"\n\n"  # the most that may part two tags
_GAP = frozenset({_BREAKS})
_MARKUP = frozenset(Tag) - ROLE_MARKERS


def prepare_guides(grammars: Grammars, form: ReplyForm) -> Callable[[ReplyForm], "ReplyGuide"]:
    """Compiles the form's schemas. Returns a function that makes a guide for one reply, given its final form."""
    answer = grammars.answer_matcher(form)
    return partial(ReplyGuide, grammars, grammars.masks, answer, grammars.value_grammars(form))


class ReplyGuide:
    """A guide follows one reply with a parser of its own, and forbids nothing while the model writes prose.

    In a call it allows only offered names, unwritten keys and listed values, and no end before the required keys.
    Grammars hold an answer that has a schema, and the values of strict tools.
    """

    def __init__(
        self, grammars: Grammars, masks: Masks, answer: Matcher | None, values: ValueGrammars, form: ReplyForm
    ) -> None:
        self._grammars = grammars
        self._form = form
        self._value_grammars = values
        self._parser = ReplyParser(grammars.files.vocabulary.tokenizer, form)
        self._masks = masks
        self._tag_tokens = frozenset(self._masks.tags.values())
        self._names = frozenset(name.encode() + _BREAKS for name in form.tools)
        self._written = bytearray()  # since the last tag
        self._answer = answer.copy() if answer and not form.must_call else None
        self._has_answered = bool(form.begun) and not form.reasoning_open
        self._value = _ValueRule()
        self._last_mask: Tensor | None = None

    def accept(self, token: int) -> None:
        parser = self._parser
        call = parser.call
        place = call.place if call else None
        is_tag = token in self._tag_tokens
        if is_tag:
            self._written.clear()
        elif token not in self._masks.endings:
            self._written += self._masks.spellings[token]
            if place is Place.VALUE:
                self._value.accept(token)
            elif self._answer and not (call or parser.in_reasoning or parser.call_count):
                self._answer.accept(token)
                self._has_answered |= not self._masks.spellings[token].isspace()
        parser.take(token)
        if call and place is Place.BEFORE_VALUE and call.place is Place.VALUE:
            self._value = self._rule_for_value(call) if is_tag else _ValueRule()

    def forbidden(self) -> Tensor | None:
        parser = self._parser
        if parser.has_ended:
            return None
        if call := parser.call:
            return self._in_call(call)
        if parser.must_end_reasoning:
            return self._masks.allowing(Words.NONE, [Tag.THINK_END])
        if parser.has_closed_after_call:
            return self._after_breaks([Tag.CALL], ends=True) if self._form.is_forced else None
        if parser.follows_tentative_call:
            if self._form.one_call:
                return self._masks.allowing(Words.ALL, _MARKUP - {Tag.CALL}, ends=True)
            return None
        if not self._form.is_forced:
            return None
        if parser.in_reasoning:
            return self._masks.allowing(Words.ALL, _MARKUP)
        if self._answer and not parser.call_count:
            return self._in_answer(self._answer)
        return self._after_breaks([Tag.CALL], ends=parser.call_count > 0)

    def _in_answer(self, answer: Matcher) -> Tensor:
        forbidden = answer.forbidden()
        if answer.error:
            raise unenforceable_answer(answer.error)
        if self._form.tools and not self._has_answered:
            forbidden[self._masks.tags[Tag.CALL]] = False
        return self._as_mask(forbidden)

    def _in_call(self, call: CallReader) -> Tensor | None:
        match call.place:
            case Place.NAME:
                return self._in_name()
            case Place.KEY:
                return self._in_key(call.filled)
            case Place.BEFORE_VALUE:
                return self._after_breaks([Tag.VALUE])
            case Place.VALUE:
                return self._in_value(call)
            case Place.AFTER_QUOTED_END if self._value.is_free:
                return self._masks.allowing(Words.ALL, [Tag.VALUE_END, *_after_argument(call.filled)])
        return self._after_breaks(_after_argument(call.filled))

    def _in_name(self) -> Tensor | None:
        written = bytes(self._written)
        tokens = self._masks.continuations(self._names, written)
        signature = self._form.tools.get(written.rstrip(b"\n").decode(errors="replace"))
        tags = _after_argument(Filled(signature.variants)) if signature else []
        may_be_prose = self._parser.in_reasoning or not self._form.is_forced
        if not written and may_be_prose:
            return self._masks.allowing(Words.NO_NAME, tokens=tokens)
        if tokens or tags:
            return self._masks.allowing(Words.NONE, tags, tokens)
        return self._masks.allowing(Words.ALL, _MARKUP) if self._form.is_forced else None

    def _in_key(self, filled: Filled) -> Tensor:
        written = bytes(self._written)
        keys = frozenset(key.encode() for key in filled.next_keys())
        tokens = self._masks.continuations(keys, written)
        if not filled.takes_other_keys and (tokens or written in keys):
            return self._masks.allowing(Words.NONE, [Tag.KEY_END] if written in keys else [], tokens)
        key = written.decode(errors="replace").strip()
        return self._masks.allowing(Words.ONE_LINE, [Tag.KEY_END] if key and key not in filled.keys else [])

    def _in_value(self, call: CallReader) -> Tensor:
        rule = self._value
        if rule.choices:
            written = bytes(self._written)
            tokens = self._masks.continuations(rule.choices, written)
            if tokens or written in rule.choices:
                return self._masks.allowing(Words.NONE, [Tag.VALUE_END] if written in rule.choices else [], tokens)
        forbidden = rule.forbidden()
        if forbidden is not None:
            forbidden[[*self._tag_tokens, *self._masks.endings]] = True
            forbidden[self._masks.tags[Tag.VALUE_END]] = not rule.may_end
            return self._as_mask(forbidden)
        quoted = [] if self._parser.in_character else [tag for tag in _MARKUP if call.is_text_in_value(tag)]
        # A model that wants to stop here took the quoted `</tool_call>` for a real one. Made to go on, it would close
        # the value around that markup, so it is better that the call is cut off.
        return self._masks.allowing(Words.ALL, [Tag.VALUE_END, *quoted], ends=call.ends_in_quoted_call)

    def _after_breaks(self, tags: Iterable[Tag], ends: bool = False) -> Tensor:
        return self._masks.allowing(Words.NONE, tags, self._masks.continuations(_GAP, bytes(self._written)), ends)

    def _as_mask(self, forbidden: NDArray[np.bool_]) -> Tensor:
        """The engine skips its update if it gets the same tensor as before, as it often can within a JSON string."""
        if self._last_mask is None or not np.array_equal(self._last_mask.numpy(), forbidden):
            self._last_mask = torch.from_numpy(forbidden)
        return self._last_mask

    def _rule_for_value(self, call: CallReader) -> "_ValueRule":
        signature = call.signature
        key = call.arguments.key
        value_types = call.filled.value_types(key)
        if all(each.is_listed for each in value_types):
            return _ValueRule(spelling(value) for each in value_types for value in each.constants)
        places = [(signature.name, signature.variants.index(each), key) for each in call.filled.variants]
        if not all(place in self._value_grammars for place in places):
            return _ValueRule()
        grammars = {self._value_grammars[place] for place in places}
        return _ValueRule(matchers=map(self._grammars.value_matcher, grammars))


class _ValueRule:
    """A rule holds one value to a list of spellings, or to any of some grammars, or leaves it free."""

    def __init__(self, choices: Iterable[str] = (), matchers: Iterable[Matcher] = ()) -> None:
        self.choices = frozenset(each.encode() for each in choices)
        self._matchers = list(matchers)

    @property
    def is_free(self) -> bool:
        return not (self.choices or self._matchers)

    @property
    def may_end(self) -> bool:
        return any(matcher.may_end for matcher in self._matchers)

    def accept(self, token: int) -> None:
        for matcher in self._matchers:
            matcher.accept(token)

    def forbidden(self) -> NDArray[np.bool_] | None:
        """A grammar drops out once the value has left it, or once it exceeds llguidance's limits."""
        masks = {matcher: matcher.forbidden() for matcher in self._matchers}
        self._matchers = [matcher for matcher in masks if not matcher.error]
        return np.logical_and.reduce([masks[matcher] for matcher in self._matchers]) if self._matchers else None


def _after_argument(filled: Filled) -> list[Tag]:
    """Returns the tags that may follow a name or a value."""
    tags = [Tag.CALL_END] if filled.is_complete else []
    if filled.takes_other_keys or filled.next_keys():
        tags.append(Tag.KEY)
    return tags
