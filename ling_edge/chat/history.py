"""Encodes conversations so that a turn which the model wrote comes back as the very tokens that it generated.

A template does not reproduce the model's own white space, and KDA's state cannot be rewound to where the two differ.
Without this, each turn would read the previous reply again.
"""

import hashlib
import json
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from ling_edge.chat.files import END_OF_TURN, ChatFiles
from ling_edge.chat.messages import THINK_END, checked_messages, functions
from ling_edge.chat.settings import ChatSettings
from ling_edge.chat.template import Message
from ling_edge.chat.turns import Meaning, meaning_of
from ling_edge.errors import LingEdgeError

MOST_BYTES = 64_000_000
_ENTRY_BYTES = 500  # what Python needs for an entry, beside its tokens and text
_REASONING_SHARE = 8  # reasoning that a client dropped may take up one part in so many of the context
_NO_MESSAGES = [{"role": "system", "content": ""}]  # templates expect at least one


class EncodedConversation(NamedTuple):
    """An encoded conversation is a prompt, with what a reply's parser must know about its end."""

    tokens: list[int]
    begun: list[int]  # what follows the generation prompt in `tokens`, if a last assistant message is continued
    reasoning_open: bool  # where the reply's own tokens begin
    continued: Message | None = None  # the message that `begun` spells


class _Reply(NamedTuple):
    """A remembered reply is a whole turn's tokens, from its role marker on, and its answer."""

    tokens: "array[int]"
    text: str
    has_reasoning: bool

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + 4 * (len(self.tokens) + len(self.text))


class _Turn(NamedTuple):
    """A turn is one or more assistant messages, since clients may split a reply, and their place among the tokens."""

    messages: list[Message]
    start: int
    end: int


class History:
    """A history remembers recent replies, each under its salt, its prompt and its meaning. Any thread may use it."""

    def __init__(self, files: ChatFiles, context: int, most_bytes: int = MOST_BYTES) -> None:
        self._files = files
        self._context = context
        self._most_bytes = most_bytes
        self._end_of_turn = files.vocabulary.encode(END_OF_TURN)
        self._assistant = files.vocabulary.encode("<role>ASSISTANT</role>")
        self._replies = OrderedDict[bytes, _Reply]()  # the least recently used first
        self._bytes = 0
        self._lock = threading.Lock()

    def encode(self, messages: str | Sequence[Message], settings: ChatSettings) -> EncodedConversation:
        """Returns the prompt for a reply, or for the rest of a last assistant message. It may exceed the context."""
        checked = checked_messages(messages)
        continued = None
        if checked[-1]["role"] == "assistant" and "tool_calls" not in checked[-1]:
            continued = checked.pop()
        rendered = self._files.encode_checked(checked or _NO_MESSAGES, settings.tools, settings.think)
        begun, reasoning_open = self._begun(continued or {}, settings.think)
        runs = list(self._runs(checked, rendered))
        tokens = self._with_replies(rendered, runs, settings, self._context // _REASONING_SHARE)
        added = len(tokens) - len(rendered)
        if added > 0 and len(tokens) + len(begun) + added >= self._context:
            # What the client did not send must not crowd out the reply.
            tokens = self._with_replies(rendered, runs, settings, allowance=0)
            if len(tokens) + len(begun) >= self._context:
                tokens = rendered
        if continued:
            begun = self._generated_start(tokens, continued, settings) or begun
        return EncodedConversation(tokens + begun, begun, reasoning_open, continued)

    def remember(
        self, encoded: EncodedConversation, settings: ChatSettings, message: Message, generated_tokens: Sequence[int]
    ) -> None:
        """Notes that the tokens, which lack the stop token, were given to the client as that message."""
        written = "".join(self._files.vocabulary.decode([*encoded.begun, *generated_tokens]))
        whole = _joined(encoded.continued or {}, message)
        try:
            meaning = meaning_of(checked_messages([whole]), functions(settings.tools))
        except LingEdgeError:  # it is past the limits on a message, which must not fail a reply that is already sent
            return
        if not meaning.accounts_for(written) or self._files.boundaries(generated_tokens):
            return
        prefix, opening = self._split_at_last_turn(encoded.tokens, settings)
        tokens = array("i", [*opening, *generated_tokens, *self._end_of_turn])
        reply = _Reply(tokens, meaning.answer, bool(meaning.reasoning))
        for each in (meaning, meaning._replace(reasoning="")):
            self._store(_key(prefix, each), reply)

    def _begun(self, message: Message, think: bool) -> tuple[list[int], bool]:
        """Returns the tokens of a message that is continued, and whether they leave the reasoning open."""
        vocabulary = self._files.vocabulary
        answer = vocabulary.quote(message.get("content", ""))
        if not think:
            return vocabulary.encode(answer), False
        reasoning = vocabulary.quote(message.get("reasoning_content", ""))
        if not answer:
            return vocabulary.encode(reasoning), True
        return vocabulary.encode(reasoning + THINK_END + answer), False

    def _generated_start(self, prompt: list[int], continued: Message, settings: ChatSettings) -> list[int]:
        """Returns the tokens of a reply that was cut off in its answer, if the continued message is that reply."""
        prefix, opening = self._split_at_last_turn(prompt, settings)
        meaning = meaning_of([continued], {})
        reply = self._find(_key(prefix, meaning))
        if reply is None or not meaning.parts or reply.has_reasoning != bool(meaning.reasoning):
            return []
        turn = reply.tokens[: -len(self._end_of_turn)].tolist()
        written = "".join(self._files.vocabulary.decode(turn))
        # The model goes on from the last character, so here the white space at the end counts too.
        is_same = turn[: len(opening)] == opening and THINK_END in written and written.endswith(continued["content"])
        return turn[len(opening) :] if is_same else []

    def _split_at_last_turn(self, prompt: list[int], settings: ChatSettings) -> tuple["hashlib._Hash", list[int]]:
        """Returns the hash of what precedes the reply's role marker, and the tokens from that marker on."""
        start = max(self._files.boundaries(prompt), default=0)
        prefix = _salted(settings.cache_salt)
        prefix.update(array("i", prompt[:start]))
        return prefix, prompt[start:]

    def _runs(self, messages: list[Message], rendered: list[int]) -> Iterator[list[_Turn]]:
        """Yields each run of assistant messages, or nothing if the template is not of Ling's kind."""
        boundaries = self._files.boundaries(rendered)
        spans = [
            (start, end)
            for start, end in pairwise(boundaries)
            if rendered[start : start + len(self._assistant)] == self._assistant
        ]
        if len(spans) != sum(message["role"] == "assistant" for message in messages):
            return
        places = iter(spans)
        for role, run in groupby(messages, key=lambda message: message["role"]):
            if role == "assistant":
                yield [_Turn([message], *next(places)) for message in run]

    def _with_replies(
        self, rendered: list[int], runs: list[list[_Turn]], settings: ChatSettings, allowance: int
    ) -> list[int]:
        """Puts remembered replies in place of their turns. Dropped reasoning may add `allowance` tokens in all."""
        offered = functions(settings.tools)
        tokens = array("i")
        prefix = _salted(settings.cache_salt)
        done = 0  # how many rendered tokens have been copied or replaced

        def append(piece: "array[int]") -> None:
            tokens.extend(piece)
            prefix.update(piece)

        def replace(turn: _Turn) -> bool:
            nonlocal done, allowance
            append(array("i", rendered[done : turn.start]))
            done = turn.start
            meaning = meaning_of(turn.messages, offered)
            reply = self._find(_key(prefix, meaning))
            if reply is None or not meaning.spells(reply.text):
                return False
            added = len(reply.tokens) - (turn.end - turn.start)
            if reply.has_reasoning and not meaning.reasoning:
                if added > allowance:
                    return False
                allowance -= added
            append(reply.tokens)
            done = turn.end
            return True

        for run in runs:
            whole = _Turn([turn.messages[0] for turn in run], run[0].start, run[-1].end)
            if not replace(whole) and len(run) > 1:
                for turn in run:
                    replace(turn)
        return tokens.tolist() + rendered[done:]

    def _find(self, key: bytes) -> _Reply | None:
        with self._lock:
            if key in self._replies:
                self._replies.move_to_end(key)
            return self._replies.get(key)

    def _store(self, key: bytes, reply: _Reply) -> None:
        with self._lock:
            if key in self._replies:
                self._bytes -= self._replies.pop(key).size
            self._replies[key] = reply
            self._bytes += reply.size
            while self._bytes > self._most_bytes:
                _, oldest = self._replies.popitem(last=False)
                self._bytes -= oldest.size


def _joined(begun: Message, rest: Message) -> Message:
    """Returns the message that a continued one has become."""
    texts = {key: begun.get(key, "") + (rest.get(key) or "") for key in ("content", "reasoning_content")}
    return {**rest, **texts}


def _salted(salt: str) -> "hashlib._Hash":
    """Starts the hash of a prompt. The salt is quoted, so that it cannot run into the tokens."""
    return hashlib.sha256(json.dumps(salt).encode())


def _key(prefix: "hashlib._Hash", meaning: Meaning) -> bytes:
    return prefix.digest() + meaning.digest()
