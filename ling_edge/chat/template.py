"""Renders a checkpoint's chat template as transformers does, without the seconds that importing it takes."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ling_edge.errors import LingEdgeError

Message = Mapping[str, Any]
Tool = Mapping[str, Any]


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which the model was not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(cause: str) -> None:
    raise TemplateError(cause)


class Template:
    def __init__(self, source: str) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        try:
            self._template = sandbox.from_string(source)
        except TemplateError as error:
            raise LingEdgeError(f"The chat template is damaged ({error}). Download it again.") from None

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], think: bool, open_reply: bool = True) -> str:
        """The conversation, and with `open_reply` what follows it up to where the model starts its reply."""
        try:
            return self._template.render(
                messages=messages, tools=tools or None, enable_thinking=think, add_generation_prompt=open_reply
            )
        except (TemplateError, TypeError) as error:
            raise LingEdgeError(f"The chat template cannot render these messages ({error}).") from None
