"""Turns the text of reasoning and answers into events."""

from collections.abc import Sequence
from itertools import groupby

from ling_edge.chat.events import Event, Reasoning, Text
from ling_edge.chat.parsing.stops import StopStrings


class ProseWriter:
    """A writer applies stop strings, and leaves out the line breaks around reasoning and calls."""

    def __init__(self, stop: Sequence[str], is_continued: bool) -> None:
        self.stops = StopStrings(stop)
        self._is_opening = not is_continued
        self._breaks = 0  # held back until text follows them
        self._has_answered = False

    def write(self, text: str, is_reasoning: bool) -> list[Event]:
        if self._is_opening:
            text = text.lstrip("\n")
        body = text.rstrip("\n")
        if not body:
            self._breaks += len(text)
            return []
        shown = "\n" * self._breaks + body
        self._breaks = len(text) - len(body)
        self._is_opening = False
        if is_reasoning:
            return [Reasoning(shown)]
        self._has_answered = True
        return _text(self.stops.take(shown))

    def end_section(self) -> list[Event]:
        """Ends the reasoning, or the text before a call. One line break parts that text from any that follows."""
        self._is_opening = True
        self._breaks = int(self._has_answered)
        return _text(self.stops.flush())

    def end_answer(self, keeps_breaks: bool) -> list[Event]:
        breaks = "\n" * self._breaks if keeps_breaks else ""
        return _text(self.stops.take(breaks) + self.stops.flush())


def merged(events: list[Event]) -> list[Event]:
    """Joins neighbouring pieces of the same kind of prose."""
    joined: list[Event] = []
    for kind, run in groupby(events, type):
        if kind is Reasoning or kind is Text:
            joined.append(kind("".join(event.text for event in run if isinstance(event, Reasoning | Text))))
        else:
            joined += run
    return joined


def _text(text: str) -> list[Event]:
    return [Text(text)] if text else []
