"""Parses a body tolerantly. Only a field that is known to change the answer, and cannot be honoured, is refused."""

import json
import logging
import re
import threading
from typing import Any, ClassVar, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, ValidationError, model_validator

from ling_edge.chat.messages import map_strings
from ling_edge.errors import LingEdgeError

Json = dict[str, Any]

_MOST_NAMES = 256
_LONGEST_NAME = 100
_MAY_BE_EMPTY = ("messages", "input", "prompt", "content", "tokens", "schema")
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
        _log.info("Ignoring the %s %a. This is logged only once.", kind, name)


ignored = IgnoredNames()


class Tolerant(BaseModel):
    """A tolerant object ignores the fields that it does not know, and the options that are null or empty."""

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
        return {name: value for name, value in fields.items() if not _is_left_out(name, value)}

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
        path = [str(step) for step in first["loc"]] or ["The body"]
        for name, field in cls.model_fields.items():
            spellings = field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else [name]
            if field.description and path[0] in spellings:
                return f"{path[0]} must be {field.description}."
        place = ".".join(path)[:_LONGEST_NAME]
        if first["type"] in ("model_type", "dict_type"):  # pydantic would name a class of ours
            return f"{place} must be a JSON object."
        return f"{place}: {first['msg']}."

    def _log_ignored_fields(self, prefix: str = "") -> None:
        for name, value in self:
            if isinstance(value, Tolerant):
                value._log_ignored_fields(f"{prefix}{name}.")
        for name in self.model_extra or ():
            ignored.add("field", prefix + name)


def _is_left_out(name: str, value: Any) -> bool:
    """Many clients send an empty value for an option that is not set, and not always one of the option's type."""
    return value is None or (value in ("", [], {}) and name not in _MAY_BE_EMPTY)
