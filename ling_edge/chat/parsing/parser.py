"""Splits the tokens of a reply into reasoning, answer and tool calls, as they arrive.

Most tags mean what they say at once. Where only what follows can tell a real tag from a quoted one, the parser holds
the pieces from that tag on, and reads them again once it knows. The guide runs a parser of its own, so the two agree.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from ling_edge.chat.events import CallEnd, Event, Finish, Reasoning
from ling_edge.chat.parsing.call import CallReader, Place
from ling_edge.chat.parsing.form import ReplyForm
from ling_edge.chat.parsing.prose import ProseWriter, merged
from ling_edge.chat.parsing.quoting import Markdown
from ling_edge.chat.parsing.stops import StopStrings
from ling_edge.chat.parsing.tags import ROLE_MARKERS, Piece, PieceDecoder, Tag
from ling_edge.chat.vocabulary import MOST_CONTINUATION_BYTES

_MOST_HELD = 256  # pieces after a `</think>` in code. If the code has not closed by then, its opening mark was stray.
_BEFORE_MENTION = " \t\"'“‘「『(（[【*"


@dataclass
class _HeldEnd:
    """This is a `</think>` inside code, with what has followed it. It is quoted if that code closes."""

    markdown: Markdown  # reads ahead of the parser's own
    pieces: list[Piece]
    holds_call: bool = False


@dataclass
class _Calls:
    """This is a call that is being read, or a run of calls that the model may only be quoting or considering."""

    is_tentative: bool
    pieces: list[Piece] = field(default_factory=list)  # those whose events have not been emitted
    events: list[Event] = field(default_factory=list)
    start: int = 0  # of the newest call, among the pieces
    gap: str = ""  # the text after the last whole call
    think_end: int | None = None  # the place among the pieces of a `</think>` that follows the last call


class ReplyParser:
    """A parser is fed the tokens of one chat reply, and returns its events."""

    def __init__(self, tokenizer: Tokenizer, form: ReplyForm, stop: Sequence[str] = ()) -> None:
        self._form = form
        self._decoder = PieceDecoder(tokenizer)
        self._prose = ProseWriter(stop, is_continued=bool(form.begun))
        self._markdown = Markdown()
        if form.reasoning_open or not form.is_forced:  # nothing in a forced answer is quoted
            self._markdown.take(tokenizer.decode(list(form.begun), skip_special_tokens=False))
        self._spelt_end = StopStrings([] if form.is_forced else [Tag.TURN_END.value])  # JSON may hold any text
        self._unread = deque[Piece]()
        self._events: list[Event] = []
        self._reasoning: list[str] = []
        self._held_end: _HeldEnd | None = None
        self._calls: _Calls | None = None
        self._reader: CallReader | None = None
        self._has_quoted_end = False
        self._awaits_think_end = False  # the reasoning may have been ended too early, so the model may still close it
        self._reasoning_end: int | None = None if form.reasoning_open else 0
        self._is_broken = False
        self.call_count = 0
        self.has_ended = False  # before the model's stop token

    @property
    def in_reasoning(self) -> bool:
        return self._reasoning_end is None

    @property
    def reasoning_tokens(self) -> int:
        return self._decoder.count if self._reasoning_end is None else self._reasoning_end

    @property
    def in_character(self) -> bool:
        return self._decoder.in_character

    @property
    def call(self) -> CallReader | None:
        """The open call, unless its tag may only be mentioned in a sentence."""
        calls, reader = self._calls, self._reader
        if calls is None or reader is None:
            return None
        could_be_mention = self._markdown.last in _BEFORE_MENTION and not self._markdown.begins_sentence
        return None if reader.place is Place.NAME and calls.start == 0 and could_be_mention else reader

    @property
    def follows_tentative_call(self) -> bool:
        """Whether a whole call will be sent if the turn ends here."""
        return self._calls is not None and self._reader is None

    @property
    def has_closed_after_call(self) -> bool:
        """Whether `</think>` has followed a tentative call, so that any answer shows that call to be a draft."""
        return self._calls is not None and self._calls.think_end is not None

    @property
    def must_end_reasoning(self) -> bool:
        """Whether the budget is spent. A character, a call and a `</think>` that may be real run their course."""
        grace = MOST_CONTINUATION_BYTES if self.in_character else 0
        is_spent = self._is_spent(self._decoder.count - grace)
        return self.in_reasoning and is_spent and not (self._calls or self._held_end)

    def ends_turn(self, token: int) -> bool:
        return self._decoder.tags.get(token) in ROLE_MARKERS

    def take(self, token: int) -> list[Event]:
        self._unread += self._decoder.take(token)
        self._read()
        return self._take_events()

    def finish(self, is_cut_off: bool) -> list[Event]:
        """Returns the last events. `is_cut_off` says whether a limit, and not the model, ended the tokens."""
        is_cut_off &= not self.has_ended
        self._settle(is_cut_off)
        self._flush_text()
        if self.in_reasoning and not is_cut_off:
            # The turn ended with its reasoning still open, so that was the answer.
            self._end_reasoning(0)
            self._write("".join(self._reasoning))
        if not self.in_reasoning:
            self._events += self._prose.end_answer(keeps_breaks=not (self.call_count or self._is_broken))
        stop_string = self._prose.stops.met
        if self._is_broken or (is_cut_off and not stop_string):
            return [*self._take_events(), Finish("length")]
        return [*self._take_events(), Finish("tool_calls" if self.call_count else "stop", stop_string)]

    def _take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        return merged(events) if len(events) > 1 else events

    def _read(self) -> None:
        while self._unread and not self.has_ended:
            piece = self._unread.popleft()
            if piece.tag in ROLE_MARKERS:
                self._settle(is_cut_off=False)
                self.has_ended = True
            elif self._held_end:
                self._read_after_held_end(self._held_end, piece)
            elif self._calls and self._reader:
                self._read_in_call(self._calls, self._reader, piece)
            elif self._calls:
                self._read_after_call(self._calls, piece)
            else:
                self._read_in_prose(piece)

    def _read_again(self, pieces: Sequence[Piece]) -> None:
        self._unread.extendleft(reversed(pieces))

    def _settle(self, is_cut_off: bool) -> None:
        """Decides whatever was waiting for more tokens, since none will come."""
        while not self.has_ended:
            calls, reader = self._calls, self._reader
            if self._held_end:
                self._release_end(self._held_end, is_real=not is_cut_off)
            elif calls is None:
                return
            elif is_cut_off and calls.is_tentative and (reader is None or calls.start > 0):
                self._reader = None  # so that an unfinished call is not read again
                self._retract(calls)  # the model has not shown that it meant the whole ones
            elif reader is None:
                self._confirm(calls)
            elif is_cut_off:
                self._break_off(calls)
            else:
                self._note_call_events(calls, reader, reader.end())
            self._read()

    def _is_spent(self, position: int) -> bool:
        return self._form.reasoning_budget is not None and position >= self._form.reasoning_budget

    # Prose

    def _read_in_prose(self, piece: Piece) -> None:
        if piece.tag is None:
            self._read_text(piece.text)
            return
        self._flush_text()
        self._markdown = self._markdown.at_tag()
        if piece.tag is Tag.THINK_END and self.in_reasoning:
            self._read_think_end(piece)
        elif piece.tag is Tag.THINK_END and self._awaits_think_end and not self._markdown.in_code:
            self._close_thinking(piece)
        elif piece.tag is Tag.CALL and self._form.tools and not self._markdown.quotes_call:
            self._calls = _Calls(is_tentative=self._is_call_in_doubt())
            self._open_call(self._calls, piece)
        else:
            self._show(piece.text)
            if piece.tag is Tag.CALL:
                self._markdown.note_quoted_call()

    def _read_text(self, text: str) -> None:
        """The model sometimes ends its turn by spelling the marker in ordinary tokens."""
        if self._markdown.at_tag().in_code:
            self._flush_text()
            self._show(text)
            return
        self._show(self._spelt_end.take(text))
        self.has_ended |= bool(self._spelt_end.met)

    def _flush_text(self) -> None:
        self._show(self._spelt_end.flush())

    def _show(self, text: str) -> None:
        self._markdown.take(text)
        self._write(text)

    def _write(self, text: str) -> None:
        events = self._prose.write(text, self.in_reasoning)
        self._reasoning += [event.text for event in events if isinstance(event, Reasoning)]
        self._events += events
        self.has_ended |= bool(self._prose.stops.met)

    # The end of the reasoning

    def _read_think_end(self, piece: Piece) -> None:
        markdown = self._markdown
        if not markdown.in_code or self._is_spent(piece.position):
            self._close_thinking(piece)
            self._awaits_think_end = self._is_spent(piece.position)
        elif not self._form.is_forced:
            self._held_end = _HeldEnd(markdown.at_tag(), [piece])
            self._held_end.markdown.take(piece.text)
        elif markdown.begins_sentence or (self._has_quoted_end and markdown.last != "`"):
            # A grammar holds the very next token, so it cannot wait. Ending too early does less harm than too late.
            self._end_reasoning(piece.position)
        else:
            self._has_quoted_end = True
            self._show(piece.text)

    def _read_after_held_end(self, held: _HeldEnd, piece: Piece) -> None:
        held.pieces.append(piece)
        begins_block = held.markdown.last == "\n" or len(held.pieces) == 2
        if piece.tag is Tag.CALL and begins_block and not held.markdown.in_fence:
            self._release_end(held, is_real=True)  # so that the guide holds the call
            return
        held.holds_call |= piece.tag is Tag.CALL
        for character in piece.text:
            held.markdown.take(character)
            is_stray = held.markdown.abandoned > self._markdown.abandoned
            if is_stray or held.markdown.closed > self._markdown.closed:
                self._release_end(held, is_real=is_stray)
                return
        if len(held.pieces) > _MOST_HELD and not held.holds_call:
            self._release_end(held, is_real=True)

    def _release_end(self, held: _HeldEnd, is_real: bool) -> None:
        self._held_end = None
        tag, *following = held.pieces
        if is_real:
            self._end_reasoning(tag.position)
            self._awaits_think_end = True
        else:
            self._show(tag.text)
            # All but the last piece stand in the same code, so their tags need not be weighed again.
            following[:-1] = [each._replace(tag=None) if each.tag is Tag.THINK_END else each for each in following[:-1]]
        self._read_again(following)

    def _close_thinking(self, tag: Piece) -> None:
        if self.in_reasoning:
            self._end_reasoning(tag.position)
        else:
            self._awaits_think_end = False
            self._events += self._prose.end_section()

    def _end_reasoning(self, position: int) -> None:
        self._reasoning_end = position
        self._markdown = Markdown()
        self._events += self._prose.end_section()

    # Calls

    @property
    def _may_be_thinking(self) -> bool:
        return self.in_reasoning or (self._awaits_think_end and not self._form.is_forced)

    def _is_call_in_doubt(self) -> bool:
        """Says whether a call that opens here might be one that the model only shows or considers."""
        markdown = self._markdown
        return self._may_be_thinking or markdown.in_code or markdown.last in " \t" or not markdown.begins_sentence

    def _open_call(self, calls: _Calls, tag: Piece) -> None:
        calls.start = len(calls.pieces)
        calls.pieces.append(tag)
        calls.gap = ""
        self._reader = CallReader(self._form.tools, self.in_reasoning)

    def _read_in_call(self, calls: _Calls, reader: CallReader, piece: Piece) -> None:
        events = reader.take(piece)
        if reader.place is Place.WHOLE and piece.tag is Tag.CALL:  # it stands for the missing closing tag too
            self._read_again([piece])
        else:
            calls.pieces.append(piece)
        self._note_call_events(calls, reader, events)

    def _note_call_events(self, calls: _Calls, reader: CallReader, events: list[Event]) -> None:
        calls.events += events
        if reader.place is Place.NO_CALL:
            self._retract(calls)
        elif reader.place is Place.BROKEN and calls.is_tentative and calls.pieces[-1].tag is Tag.THINK_END:
            self._retract(calls)  # the model has thought better of it
        elif reader.place is Place.BROKEN:
            self._break_off(calls)
        elif reader.place is Place.WHOLE:
            self._reader = None
            if not calls.is_tentative:
                self._confirm(calls)
        elif events and not calls.is_tentative:
            self._emit(calls)

    def _read_after_call(self, calls: _Calls, piece: Piece) -> None:
        """Tentative calls are real if they end the turn. Only a `</think>` may come after them."""
        is_adjacent = not calls.gap and calls.think_end is None
        if is_adjacent and piece.tag is Tag.CALL:
            self._open_call(calls, piece)
            return
        calls.pieces.append(piece)
        if is_adjacent and piece.tag is Tag.THINK_END and self._may_be_thinking:
            calls.think_end = len(calls.pieces) - 1
            return
        calls.gap = (calls.gap + piece.text).lstrip()
        if calls.gap.startswith(Tag.TURN_END):
            self._confirm(calls)
            self.has_ended = True
        elif not Tag.TURN_END.startswith(calls.gap):
            self._retract(calls)

    def _emit(self, calls: _Calls) -> None:
        if self.in_reasoning:
            self._end_reasoning(calls.pieces[0].position)
        self._events += self._prose.end_section()
        for event in calls.events:
            if self.has_ended:
                break
            self._events.append(event)
            if isinstance(event, CallEnd):
                self.call_count += 1
                self.has_ended = self._form.one_call
        calls.events.clear()

    def _confirm(self, calls: _Calls) -> None:
        self._emit(calls)
        self._calls = None
        self._reader = None
        self._markdown = Markdown()

    def _break_off(self, calls: _Calls) -> None:
        """Ends the reply in the middle of a call. Some of it may have been sent, so nothing can follow."""
        self._confirm(calls)
        self._is_broken = not self.has_ended
        self.has_ended = True

    def _retract(self, calls: _Calls) -> None:
        """Shows as text what was read as calls. An unfinished one may have swallowed real tags, so it is read again."""
        deciding = calls.think_end or len(calls.pieces) - 1  # the first piece that may be more than text
        end = calls.start + 1 if self._reader else deciding
        self._calls = None
        self._reader = None
        self._show("".join(piece.text for piece in calls.pieces[:end]))
        self._markdown.note_quoted_call()
        if calls.think_end:
            self._close_thinking(calls.pieces[end])
            end += 1
        self._read_again(calls.pieces[end:])
