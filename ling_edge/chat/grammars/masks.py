"""Makes and caches the masks that need no grammar: a choice among a few spellings, or free text with some tags."""

import re
from collections.abc import Collection, Iterable
from enum import Enum, auto
from functools import lru_cache

import numpy as np
import torch
from llguidance import LLTokenizer
from tokenizers import Tokenizer
from torch import Tensor

from ling_edge.chat.parsing.tags import ROLE_MARKERS, Tag, tag_tokens

_CACHED_MASKS = 128  # of 157 kB each
_STARTS_CALL = re.compile(rb"[\w<{\r\n]")  # a name, one on the next line, or a call in another model's format


class Words(Enum):
    """These are the sets of ordinary tokens that a mask can start from."""

    NONE = auto()
    ALL = auto()
    ONE_LINE = auto()
    NO_NAME = auto()  # those that show a `<tool_call>` before them to be only mentioned


class Masks:
    """This makes masks, in which True forbids a token. Any thread may use it. Equal requests get one tensor."""

    def __init__(self, tokenizer: Tokenizer, byte_tokenizer: LLTokenizer, stops: Collection[int]) -> None:
        self.tags = tag_tokens(tokenizer)
        self.endings = frozenset({*stops, *(token for tag, token in self.tags.items() if tag in ROLE_MARKERS)})
        self.spellings = [byte_tokenizer.decode_bytes([token]) for token in range(byte_tokenizer.vocab_size)]
        added = tokenizer.get_added_tokens_decoder()
        size = tokenizer.get_vocab_size()
        self._tokens = {self.spellings[token]: token for token in range(size) if token not in added}
        self._longest = max(map(len, self._tokens))
        is_word = np.arange(len(self.spellings)) < size
        is_word[[*self.tags.values(), *self.endings]] = False
        self._words = {
            Words.NONE: np.zeros_like(is_word),
            Words.ALL: is_word,
            Words.ONE_LINE: is_word & np.array([b"\n" not in each for each in self.spellings]),
            Words.NO_NAME: is_word & np.array([not _STARTS_CALL.match(each) for each in self.spellings]),
        }
        self._cached = lru_cache(_CACHED_MASKS)(self._make)
        self.continuations = lru_cache(_CACHED_MASKS)(self._continuations)

    def allowing(
        self, words: Words, tags: Iterable[Tag] = (), tokens: Iterable[int] = (), ends: bool = False
    ) -> Tensor:
        """Returns the mask that allows those words, tags and tokens, and with `ends` the end of the turn."""
        return self._cached(words, frozenset(tags), frozenset(tokens), ends)

    def _make(self, words: Words, tags: frozenset[Tag], tokens: frozenset[int], ends: bool) -> Tensor:
        forbidden = ~self._words[words]
        forbidden[[*tokens, *(token for tag, token in self.tags.items() if tag in tags)]] = False
        forbidden[list(self.endings)] = not ends
        return torch.from_numpy(forbidden)

    def _continuations(self, choices: frozenset[bytes], written: bytes) -> frozenset[int]:
        """Returns the tokens after which what is written is still the start of one of the choices."""
        rests = {each[len(written) :][: self._longest] for each in choices if each.startswith(written)}
        starts = {rest[:length] for rest in rests for length in range(1, len(rest) + 1)}
        return frozenset(self._tokens[start] for start in starts if start in self._tokens)
