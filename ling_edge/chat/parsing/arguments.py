"""Writes a call's arguments as the pieces of one JSON object."""

import json
from typing import Any

from ling_edge.chat.parsing.signatures import Filled, Signature

_TELLING_LENGTH = 64  # a value's first characters show whether it can only be a string


class ArgumentWriter:
    """A writer takes keys and values as the model spells them. Strings stream, and other values come whole."""

    def __init__(self, signature: Signature) -> None:
        self.filled = Filled(signature.variants)
        self.key = ""
        self._value: list[str] = []
        self._start = ""  # of the value
        self._streams = False
        self._breaks = 0  # the line breaks at the end of the value, which belong to it only if it is closed properly
        self._deferred: dict[str, str] = {}  # the values whose type depends on a later argument
        self._separator = ""
        self._output = ["{"]

    def take_output(self) -> str:
        output = "".join(self._output)
        self._output.clear()
        return output

    def open_value(self, key: str) -> None:
        self.filled = self.filled.with_key(key)
        self.key = key
        self._value = []
        self._start = ""
        self._streams = False
        self._breaks = 0

    def extend_value(self, text: str) -> None:
        body = text.rstrip("\n")
        if body:
            self._append("\n" * self._breaks + body)
            self._breaks = 0
        self._breaks += len(text) - len(body)

    def filled_if_closed(self) -> Filled:
        if len(self.filled.variants) == 1:
            return self.filled
        return self.filled.with_value(self.key, "".join(self._value) + "\n" * self._breaks)

    def close_value(self, by_its_tag: bool) -> None:
        if by_its_tag:
            self._append("\n" * self._breaks)
        self._breaks = 0
        self.filled = self.filled_if_closed()
        if self._streams:
            self._output.append('"')
            return
        text = "".join(self._value)
        readings = self._readings(self.key, text)
        if len(readings) == 1:
            self._write_member(self.key, readings[0])
        else:
            self._deferred[self.key] = text

    def close(self) -> None:
        """Some clients run a call as soon as its arguments parse, so the last brace waits until the call is whole."""
        complete = [each for each in self.filled.variants if self.filled.keys.issuperset(each.required)]
        self.filled = self.filled._replace(variants=tuple(complete))
        for key, text in self._deferred.items():
            self._write_member(key, self._readings(key, text)[0])
        self._output.append("}")

    def _append(self, text: str) -> None:
        self._value.append(text)
        if self._streams:
            self._output.append(_json(text)[1:-1])
        elif len(self._start) < _TELLING_LENGTH:
            self._start += text
            self._streams = all(each.is_surely_text(self._start) for each in self.filled.value_types(self.key))
            if self._streams:
                self._write_member(self.key, _json(self._start).removesuffix('"'))

    def _readings(self, key: str, text: str) -> list[str]:
        return list(dict.fromkeys(_json(each.read(text)) for each in self.filled.value_types(key)))

    def _write_member(self, key: str, value: str) -> None:
        self._output.append(f"{self._separator}{_json(key)}: {value}")
        self._separator = ", "


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
