"""Tells Ling's tags from text by their tokens, so that a tag which is spelt in ordinary tokens stays text."""

from enum import StrEnum
from typing import NamedTuple

from tokenizers import Tokenizer

from ling_edge.chat.vocabulary import TextDecoder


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
        self.tags = {token: tag for tag, token in tag_tokens(tokenizer).items()}
        self._text = TextDecoder(tokenizer)
        self.count = 0

    @property
    def in_character(self) -> bool:
        """Whether the last token ended in the middle of a character's bytes."""
        return bool(self._text.held)

    def take(self, token: int) -> list[Piece]:
        position = self.count
        self.count += 1
        tag = self.tags.get(token)
        text = self._text.flush() if tag else self._text.take(token)
        pieces = [Piece(text, None, position)] if text else []
        if tag:
            pieces.append(Piece(tag.value, tag, position))
        return pieces
