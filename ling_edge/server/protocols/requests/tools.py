"""Turns the tools of any protocol into plain functions, which are all that Ling knows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ling_edge.errors import LingEdgeError
from ling_edge.server.protocols.requests.tolerance import Json, ignored

CUSTOM_ARGUMENT = "input"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}
_LONGEST_NAMESPACE = 100  # each member's name repeats it
_SKIPPED = "Those that a provider would run or describe, such as web search, do not count."
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")


class ClientTool(NamedTuple):
    """This is a tool as its client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False  # a custom tool takes free text, and not JSON arguments


class Toolbox:
    """A toolbox holds the functions that the model is shown, and knows which of the client's tools each stands for.

    It takes the forms of Chat Completions and Responses, and Messages' `tool_choice`.
    A tool that the provider would have to run is skipped.
    """

    def __init__(self, tools: Iterable[Any]) -> None:
        self.functions: list[Json] = []
        self.client_tools: dict[str, ClientTool] = {}  # by the function's name
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    if len(namespace) > _LONGEST_NAMESPACE:
                        raise LingEdgeError(f"A namespace's name may have {_LONGEST_NAMESPACE} characters. Shorten it.")
                    for place, member in enumerate(members):  # a namespace's description is worth reading only once
                        self._add(member, namespace, None if place else tool.get("description"))
                case _:
                    self._add(tool)

    def _add(self, tool: Any, namespace: str | None = None, preface: Any = None) -> None:
        match tool:
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                ignored.add("tool of type", kind)
                return
            case {"function": {"name": str(name)}} if namespace is None:
                self.functions.append(tool)  # the template shows it exactly as it came
                self.client_tools[name] = ClientTool(name)
                return
        fields = _named_fields(tool)
        if fields is None or tool.get("type") == "namespace":
            raise LingEdgeError("Each tool must be an object with a name, and a namespace needs a list of such tools.")
        client_tool = ClientTool(fields["name"], namespace, custom=tool.get("type") == "custom")
        name = function_name(client_tool.name, namespace)
        function = {key: fields[key] for key in _FUNCTION_KEYS if fields.get(key) is not None} | {"name": name}
        paragraphs = [preface, fields.get("description")]
        if client_tool.custom:
            paragraphs.append(_grammar_hint(fields.get("format")))
            function["parameters"] = _CUSTOM_PARAMETERS
        if description := "\n\n".join(text for text in paragraphs if text and isinstance(text, str)):
            function["description"] = description
        self.functions.append({"type": "function", "function": function})
        self.client_tools[name] = client_tool

    def choice(self, choice: str | Json) -> str | Json:
        """Returns a `tool_choice` as Chat Completions spells it for functions."""
        match choice:
            case {"allowed_tools": {"mode": mode, "tools": list(tools)}} | {"mode": mode, "tools": list(tools)}:
                return self._allowed(mode, tools)
            case {"type": "auto" | "none" as mode}:
                return mode
            case "required" | "any" | {"type": "required" | "any"}:
                if not self.functions:
                    raise LingEdgeError(f"tool_choice requires a call, and there is no tool to call. {_SKIPPED}")
                return "required"
        reference = _reference(choice)
        if reference and reference["function"]["name"] not in self.client_tools:
            raise LingEdgeError(f"tool_choice must name one of the request's tools. {_SKIPPED}")
        return reference or choice

    def _allowed(self, mode: Any, tools: list[Any]) -> Json:
        references = []
        namespaces = set()
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(namespace)}:
                    namespaces.add(namespace)
                case _ if reference := _reference(tool):
                    references.append(reference)
        references += [named_function(name) for name, tool in self.client_tools.items() if tool.namespace in namespaces]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": references}}


def function_name(name: str, namespace: Any) -> str:
    """Returns the name by which the model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


def named_function(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def _named_fields(entry: Any) -> Json | None:
    """Chat Completions nests a tool's fields under its type, and Responses does not."""
    match entry:
        case {"function": {"name": str()} as fields} | {"custom": {"name": str()} as fields}:
            return fields
        case {"name": str()}:
            return entry
    return None


def _reference(entry: Any) -> Json | None:
    """Returns a reference to the function that stands for the tool that an entry names, if it names one."""
    fields = _named_fields(entry)
    return fields and named_function(function_name(fields["name"], fields.get("namespace")))


def _grammar_hint(form: Any) -> str | None:
    match form:
        case {"grammar": {"definition": str(definition)}} | {"definition": str(definition)}:
            return f"Write {CUSTOM_ARGUMENT} as plain text that follows this grammar:\n{definition}"
    return None
