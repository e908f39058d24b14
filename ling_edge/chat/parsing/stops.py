"""Ends a text at a stop string, however the text is split."""

from collections.abc import Sequence

from ling_edge.errors import LingEdgeError


def stop_strings(stop: str | Sequence[str]) -> list[str]:
    """Checks the option `stop`, and returns it as a list."""
    strings = [stop] if isinstance(stop, str) else list(stop)
    if not all(isinstance(string, str) and 0 < len(string) <= 1000 for string in strings):
        raise LingEdgeError("Each stop string must be text of 1 to 1,000 characters.")
    return strings


class StopStrings:
    """This filter ends a text at its first stop string, and holds back text that may turn out to begin one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._pending = ""
        self.met: str | None = None

    def take(self, text: str) -> str:
        """Takes the next piece, and returns the text that can be shown."""
        if self.met:
            return ""
        text = self.flush() + text
        spans = []
        for string in self._strings:
            start = text.find(string)
            if start >= 0:
                spans.append((start + len(string), start))
        if spans:
            end, start = min(spans)  # the one that is complete first, so that it does not matter how the text was split
            self.met = text[start:end]
            return text[:start]
        end = self._unfinished(text)
        self._pending = text[end:]
        return text[:end]

    def flush(self) -> str:
        """Returns the text that was held back."""
        pending = self._pending
        self._pending = ""
        return pending

    def _unfinished(self, text: str) -> int:
        """Returns where the text's tail could be the start of a stop string, or else the text's length."""
        longest = max(map(len, self._strings), default=0)
        for start in range(max(len(text) - longest + 1, 0), len(text)):
            tail = text[start:]
            if any(string.startswith(tail) for string in self._strings):
                return start
        return len(text)
