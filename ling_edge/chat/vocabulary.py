"""Turns text into tokens and back, keeping markers that someone typed apart from the template's own."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path

from tokenizers import Tokenizer

from ling_edge.errors import LingEdgeError
from ling_edge.format.integrity import refuse_pointer

MOST_CONTINUATION_BYTES = 3  # of a character in UTF-8
# A lone surrogate cannot occur in valid text, so it can mark what follows as typed by someone, not by the template.
_AS_TEXT = "\ud800"
# These tags are not special, so the tokenizer finds them in any text that is not cut inside them.
_CUT = "\ud801"
_TAG_ENDING = "/?(?:think|tool_call|tool_response|arg_key|arg_value)>"
_TAG_OPENINGS = re.compile(f"<(?={_TAG_ENDING})")


class Vocabulary:
    """A vocabulary is a model's tokenizer, read from its tokenizer.json."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise LingEdgeError(f"{path} is missing. Copy the tokenizer from the model's release.")
        refuse_pointer(path)
        self._path = path
        try:
            self.tokenizer = Tokenizer.from_buffer(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        except Exception as error:  # the library raises nothing narrower
            raise LingEdgeError(f"{path} is damaged ({error}). Download it again.") from None
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tokenizer.encode_special_tokens = True  # spell them out: `encode` finds the real ones itself
        self.size = self.tokenizer.get_vocab_size()
        added = self.tokenizer.get_added_tokens_decoder()
        self._special = {token.content: number for number, token in added.items() if token.special}
        spellings = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)"
        # Trying hundreds of spellings at every character would take as long as tokenizing, and block other threads.
        initials = re.escape("".join({spelling[:1] for spelling in self._special}))
        self._markers = re.compile(f"(?=[{initials}{_CUT}])(?<!{_AS_TEXT})({spellings}|{_CUT})")
        self._escaped_quotes = re.compile(rf"\\ud800(?={spellings})|(?<=<)\\ud801(?={_TAG_ENDING})")
        if not self.encode("Hello"):
            raise LingEdgeError(f"{path} turns text into no tokens. Copy the tokenizer from the model's release.")

    def quote(self, text: str) -> str:
        """Makes role markers and tags inside a message stay text when the rendered conversation is encoded."""
        require_unicode(text)
        marked = self._markers.sub(lambda match: _AS_TEXT + match[0], text)
        return _TAG_OPENINGS.sub(f"<{_CUT}", marked)

    def restore_quotes(self, text: str) -> str:
        """Brings back the marks of `quote` where a template escaped them, as printing a dict or ASCII JSON does."""
        return self._escaped_quotes.sub(lambda match: chr(int(match[0].removeprefix("\\u"), 16)), text)

    def encode(self, text: str) -> list[int]:
        pieces = self._markers.split(text)
        plain = [require_unicode(piece.replace(_AS_TEXT, "")) for piece in pieces[::2]]
        markers = pieces[1::2]
        try:
            # Unlike `encode`, this lets other threads run meanwhile.
            encodings = self.tokenizer.encode_batch_fast(plain, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise LingEdgeError(f"{self._path} cannot encode text ({error}). Download it again.") from None
        tokens = list[int]()
        for encoding, marker in zip_longest(encodings, markers):
            tokens += encoding.ids
            if marker in self._special:
                tokens.append(self._special[marker])
        return tokens

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yields a piece of text for each token, which is empty while a character's bytes are incomplete."""
        return map(TextDecoder(self.tokenizer).take, tokens)


class TextDecoder:
    """This decodes byte-level tokens one by one. The library's stream takes quadratic time on a run of U+FFFD."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode = partial(tokenizer.decode, skip_special_tokens=False)
        self.held: list[int] = []  # the tokens whose text ends in U+FFFD, which may be an unfinished character

    def take(self, token: int) -> str:
        self.held.append(token)
        text = self._decode(self.held)
        if not text.endswith("\ufffd"):
            self.held = []
            return text
        tail = self.held[-MOST_CONTINUATION_BYTES:]  # an unfinished character lies within these
        settled = self._decode(self.held[: -len(tail)])
        if settled + self._decode(tail) != text:  # the cut would split a character
            return ""
        self.held = tail
        return settled

    def flush(self) -> str:
        text = self._decode(self.held)
        self.held = []
        return text


def require_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LingEdgeError("The text holds bytes that are not valid UTF-8. Convert it to UTF-8.") from None
    return text
