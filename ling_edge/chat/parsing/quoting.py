"""Follows text as it is written, to tell whether a tag at its end would be quoted."""

from copy import copy
from dataclasses import dataclass, replace

_FENCE_LENGTH = 3
_SENTENCE_ENDS = frozenset(".!?。！？")
_CODE_INDENT = 4
_LONGEST_TILDE_FENCE = 4
_LONGEST_LABEL = 30
_LONGEST_RUN = 30


@dataclass(frozen=True)
class _Code:
    """This is an open code span or code fence."""

    mark: str  # a backtick or a tilde
    length: int
    begins_line: bool
    is_fence: bool = False  # a run of three opens a span until its line ends
    label: str = ""  # the rest of the line that opened it
    depth: int = 1  # models nest fences of the same length
    is_empty: bool = True
    holds_call: bool = False


class Markdown:
    """This follows the code spans and code fences of reasoning or an answer, as loosely as a model writes them."""

    def __init__(self) -> None:
        self._code: _Code | None = None
        self._run = ""  # the marks at the end of the text, whose meaning depends on what follows them
        self._before_run = "\n"
        self._line_is_blank = True  # before the run
        self._margin: str | None = ""  # the line so far, while it has only indentation and the marks of a block quote
        self._last_visible = ""  # the last character that is neither white space nor a mark
        self.last = "\n"  # character
        self.closed = 0  # counts the spans and fences that were closed
        self.abandoned = 0  # counts the signs that an opening mark was a stray one

    def take(self, text: str) -> None:
        for character in text:
            if self._run and character != self._run[0]:
                self._end_run(character)
            if character in "`~":
                if not self._run:
                    self._before_run = self.last
                self._run = self._run[:_LONGEST_RUN] + character
            elif character == "\n":
                self._end_line()
            else:
                self._take_plain(character)
            self._extend_margin(character)
            self.last = character

    def at_tag(self) -> "Markdown":
        """Returns a copy that knows that a tag comes next."""
        following = copy(self)
        if following._run:
            following._end_run("<")
        return following

    def note_quoted_call(self) -> None:
        if self._code:
            self._code = replace(self._code, holds_call=True)

    @property
    def in_code(self) -> bool:
        return self._code is not None

    @property
    def in_fence(self) -> bool:
        return self._code is not None and self._code.is_fence

    @property
    def begins_sentence(self) -> bool:
        """Whether the text ends where a line begins or a sentence has ended."""
        return self._line_is_blank or (self._last_visible in _SENTENCE_ENDS and self.last not in "`~")

    @property
    def quotes_call(self) -> bool:
        """Whether a call here is quoted, whatever follows it. In a span, whose mark may be stray, it need not be."""
        if self._margin and (">" in self._margin or len(self._margin.expandtabs(_CODE_INDENT)) >= _CODE_INDENT):
            return True
        code = self._code
        return code is not None and (code.is_fence or code.is_empty or code.holds_call or not self.begins_sentence)

    def _extend_margin(self, character: str) -> None:
        if character == "\n":
            self._margin = ""
        elif self._margin is not None:
            self._margin = self._margin[:_LONGEST_RUN] + character if character in " \t>" else None

    def _take_plain(self, character: str) -> None:
        code = self._code
        is_space = character.isspace()
        if not is_space:
            self._line_is_blank = False
            self._last_visible = character
        if code is None:
            return
        if not code.is_fence and code.length >= _FENCE_LENGTH and len(code.label) < _LONGEST_LABEL:
            self._code = replace(code, label=code.label + character)
        elif code.is_empty and not is_space:
            self._code = replace(code, is_empty=False)

    def _end_line(self) -> None:
        code = self._code
        if code and not code.is_fence:
            if code.length >= _FENCE_LENGTH and (code.begins_line or " " not in code.label.rstrip()):
                self._code = replace(code, is_fence=True)
            elif self._line_is_blank or code.length >= _FENCE_LENGTH:  # a span ends with its paragraph
                self._code = None
                self.abandoned += 1
        self._line_is_blank = True

    def _end_run(self, following: str) -> None:
        run = _Code(self._run[0], len(self._run), begins_line=self._line_is_blank)
        self._run = ""
        self._line_is_blank = False
        code = self._code
        could_be_fence = run.length >= _FENCE_LENGTH and run.begins_line
        if code and code.is_fence:
            if run.mark == code.mark and run.length >= code.length:
                self._meet_fence_mark(code, run, following)
        elif run.mark == "~" and not (could_be_fence and _opens_tilde_fence(run, following)):
            return
        elif code is None:
            self._code = run
        elif could_be_fence or (run.length == code.length and self._could_only_open(following)):
            self._code = run
            self.abandoned += 1
        elif run.length == code.length:
            self._code = None
            self.closed += 1

    def _could_only_open(self, following: str) -> bool:
        starts_word = following.isascii() and following.isalnum()
        return starts_word or (self._before_run == " " and not following.isspace())

    def _meet_fence_mark(self, fence: _Code, run: _Code, following: str) -> None:
        ends_code_line = following in "\r\n<" and self._before_run != " "
        if run.begins_line and following.isascii() and following.isalpha():
            self._code = replace(fence, depth=fence.depth + 1)
            self.abandoned += 1
        elif run.begins_line or ends_code_line:
            self._code = replace(fence, depth=fence.depth - 1) if fence.depth > 1 else None
            self.closed += 1
            self.abandoned += self._last_visible in (":", "：")  # a colon more likely introduces a new fence


def _opens_tilde_fence(run: _Code, following: str) -> bool:
    """Tracebacks, compilers and reStructuredText underline with tildes, and those runs are never closed."""
    return run.length <= _LONGEST_TILDE_FENCE and (following.isspace() or following.isalpha())


class SourceText:
    """This follows the string literals and code fences in an argument, which is often source code or a command."""

    def __init__(self) -> None:
        self._quote = ""  # the mark of the literal that is open on this line
        self._block = ""  # the mark that, three times over, has opened a literal or a fence of many lines
        self._repeats = 0  # of the last character
        self._is_escaped = False
        self.last = "\n"  # character

    def take(self, text: str) -> None:
        for character in text:
            self._repeats = self._repeats + 1 if character == self.last else 1
            if character == "\n":
                self._quote = ""
            elif character in "\"'`" and not self._is_escaped:
                self._take_mark(character)
            self._is_escaped = character == "\\" and not self._is_escaped
            self.last = character

    @property
    def quotes(self) -> bool:
        """Whether a tag would be part of the text here. The tags of the call itself never follow a space."""
        return bool(self._quote or self._block) or self.last in " \t([|="

    def _take_mark(self, mark: str) -> None:
        if self._repeats == _FENCE_LENGTH and self._block in ("", mark):
            self._block = "" if self._block else mark
            self._quote = ""
        elif self._quote == mark:
            self._quote = ""
        elif not self._quote and not (mark == "'" and self.last.isalnum() and self.last not in "rfb"):
            self._quote = mark  # an apostrophe opens nothing, except after the prefix of a Python string
