"""Parses a body tolerantly. Only a field that is known to change the answer, and cannot be honoured, is refused."""

import json
import logging
import re
import threading
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ling_edge.chat.messages import map_strings
from ling_edge.errors import LingEdgeError

Json = dict[str, Any]

_MOST_NAMES = 256
_LONGEST_NAME = 100
_SURROGATE = re.compile("[\ud800-\udfff]")

_log = logging.getLogger(__name__)


class IgnoredNames:
    """This logs each thing that is ignored, once. The names come from clients, so it escapes and bounds them."""

    def __init__(self) -> None:
        self._seen = set[tuple[str, str]]()
        self._lock = threading.Lock()

    def add(self, kind: str, name: str) -> None:
        name = name[:_LONGEST_NAME]
        with self._lock:
            if (kind, name) in self._seen or len(self._seen) == _MOST_NAMES:
                return
            self._seen.add((kind, name))
        _log.info("Ignoring the %s %a in this request and in later ones.", kind, name)


ignored = IgnoredNames()


class Tolerant(BaseModel):
    """A tolerant object takes null for "left out", and ignores the fields that it does not know."""

    model_config = ConfigDict(extra="allow")

    # These fields would change the answer. Each is refused, with its remedy, unless it is switched off.
    unsupported: ClassVar[dict[str, str]] = {}
    # Zero, false and anything empty mean "off". So do these values.
    off_values: ClassVar[Json] = {}

    @model_validator(mode="before")
    @classmethod
    def _present_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if isinstance(fields.get("extra_body"), dict):  # the SDKs merge this into the body, and some clients forget to
            fields = fields["extra_body"] | fields | {"extra_body": None}
        for name, remedy in cls.unsupported.items():
            value = fields.get(name)
            if value and value != cls.off_values.get(name):
                raise LingEdgeError(f"{name} is not supported, and ignoring it would change the answer. {remedy}")
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def from_body(cls, body: bytes) -> Self:
        """Parses and checks a body. JavaScript may cut an emoji in two, so a lone surrogate is read as U+FFFD."""
        try:
            fields = map_strings(json.loads(body), lambda text: _SURROGATE.sub("\ufffd", text))
        except ValueError as error:
            raise LingEdgeError(f"The body is not JSON ({error}).") from None
        except RecursionError:
            raise LingEdgeError("The request is nested too deeply.") from None
        try:
            parsed = cls.model_validate(fields)
        except ValidationError as error:
            raise LingEdgeError(cls._explain(error)) from None
        parsed._log_ignored_fields()
        return parsed

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        """A field that has several forms fails once for each, so its description stands in for those errors."""
        first = error.errors(include_input=False)[0]
        field = cls.model_fields.get(str(first["loc"][0])) if first["loc"] else None
        if field and field.description:
            return f"{first['loc'][0]} must be {field.description}."
        place = ".".join(map(str, first["loc"]))[:_LONGEST_NAME]
        return f"{place or 'The body'}: {first['msg']}."

    def _log_ignored_fields(self, prefix: str = "") -> None:
        for name, value in self:
            if isinstance(value, Tolerant):
                value._log_ignored_fields(f"{prefix}{name}.")
        for name in self.model_extra or ():
            ignored.add("field", prefix + name)
