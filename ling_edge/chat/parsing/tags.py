"""Tells Ling's tags from text by their tokens, so that a tag which is spelt in ordinary tokens stays text."""

from enum import StrEnum
from typing import NamedTuple

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Tag(StrEnum):
    """Each tag is one token."""

    THINK = "<think>"
    THINK_END = "</think>"
    CALL = "<tool_call>"
    CALL_END = "</tool_call>"
    KEY = "<arg_key>"
    KEY_END = "</arg_key>"
    VALUE = "<arg_value>"
    VALUE_END = "</arg_value>"
    ROLE = "<role>"
    ROLE_END = "</role>"
    TEXT_START = "<|startoftext|>"
    TEXT_END = "<|endoftext|>"
    TURN_END = "<|role_end|>"


ROLE_MARKERS = frozenset({Tag.ROLE, Tag.ROLE_END, Tag.TEXT_START, Tag.TEXT_END, Tag.TURN_END})  # each ends a turn


class Piece(NamedTuple):
    """A piece is a tag, or the text that a token completes."""

    text: str
    tag: Tag | None
    position: int  # how many tokens of the reply come before it


def tag_tokens(tokenizer: Tokenizer) -> dict[Tag, int]:
    return {tag: token for tag in Tag if (token := tokenizer.token_to_id(tag.value)) is not None}


class PieceDecoder:
    """This turns the tokens of one reply into pieces."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tags = {token: tag for tag, token in tag_tokens(tokenizer).items()}
        self._stream = DecodeStream(skip_special_tokens=False)
        self._undecoded: list[int] = []
        self.count = 0

    @property
    def in_character(self) -> bool:
        """Whether the last token ended in the middle of a character's bytes."""
        return bool(self._undecoded)

    def take(self, token: int) -> list[Piece]:
        position = self.count
        self.count += 1
        if token in self.tags:
            tag = self.tags[token]
            return [*self._flush(position), Piece(tag.value, tag, position)]
        text = self._stream.step(self._tokenizer, token)
        if not text:
            self._undecoded.append(token)
            return []
        self._undecoded.clear()
        return [Piece(text, None, position)]

    def _flush(self, position: int) -> list[Piece]:
        """The stream holds back text that ends in U+FFFD, even where the model meant that character."""
        if not self._undecoded:
            return []
        text = self._tokenizer.decode(self._undecoded, skip_special_tokens=False)
        self._undecoded.clear()
        self._stream = DecodeStream(skip_special_tokens=False)
        return [Piece(text, None, position)] if text else []
