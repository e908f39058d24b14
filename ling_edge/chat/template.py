"""Renders a checkpoint's chat template as transformers does, without the seconds that importing it takes."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from ling_edge.errors import LingEdgeError

Message = Mapping[str, Any]
Tool = Mapping[str, Any]


class Template:
    """A template turns a conversation into the text that the model reads. It runs in Jinja's sandbox."""

    def __init__(
        self, default: str, tool_use: str | None = None, special_tokens: Mapping[str, str] | None = None
    ) -> None:
        """`tool_use` takes the place of `default` where there are tools. Each special token becomes a variable."""
        self._default = _compile(default)
        self._tool_use = self._default if tool_use is None else _compile(tool_use)
        self._special_tokens = dict(special_tokens or {})

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], think: bool, open_reply: bool = True) -> str:
        """Returns the conversation, and with `open_reply` what follows it up to where the model starts its reply."""
        template = self._tool_use if tools else self._default
        try:
            text = template.render(
                self._special_tokens,
                messages=list(map(_as_templates_expect, messages)),
                tools=tools or None,
                documents=None,
                enable_thinking=think,
                add_generation_prompt=open_reply,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise LingEdgeError(f"The chat template cannot render these messages ({_cause(error)}).") from None
        if not text.strip():
            raise LingEdgeError("The chat template renders these messages as nothing.")
        return text


def _as_templates_expect(message: Message) -> Message:
    """Templates test for missing keys rather than None, and some read the reasoning as `thinking`."""
    present = {key: value for key, value in message.items() if value is not None}
    if "reasoning_content" in present:
        return {"thinking": present["reasoning_content"]} | present
    return present


def _compile(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {
        "raise_exception": _refuse,
        "strftime_now": _strftime_now,
        "namespace": _PublicNamespace,
        "dict": _DictMaker(),
    }
    try:
        return sandbox.from_string(source)
    except Exception as error:  # beside Jinja's own errors, Python's compiler can refuse the generated code
        raise LingEdgeError(f"The chat template is damaged ({_cause(error)}).") from None


def _cause(error: Exception) -> str:
    if isinstance(error, jinja2.TemplateSyntaxError):
        return f"line {error.lineno}: {error.message}"
    if isinstance(error, jinja2.TemplateError):
        return str(error)
    return f"{type(error).__name__}: {error}"


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Its body renders in a scope of its own."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        tag = next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_render_body"), [], [], body, lineno=tag.lineno)

    def _render_body(self, caller: Callable[[], str]) -> str:
        return caller()


class _PublicNamespace(Namespace):
    """Python and Jinja call some attributes whose names begin with an underscore, so a template may set none."""

    def __init__(self, /, *arguments: Any, **attributes: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*arguments, **attributes).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name}")
        Namespace.__setitem__(self, name, value)


class _DictMaker:
    """Stands in for `dict`, whose unbound methods would let a template change its input."""

    fromkeys = dict.fromkeys

    def __call__(self, *arguments: Any, **items: Any) -> dict[Any, Any]:
        return dict(*arguments, **items)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which the model was not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
