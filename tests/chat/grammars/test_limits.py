"""Schemas that are large, deep or explosive. Each is enforced or refused, and the model works afterwards."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ling_edge
from ling_edge import LingEdgeError

BOOLEAN = {"type": "boolean"}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def model(quantized):
    return ling_edge.load(quantized("miniature"))


def chained(count, link=lambda reference: reference):
    """Returns a schema of `count` definitions, each of which is `link` of a reference to the next."""
    definitions = {f"d{number}": link({"$ref": f"#/$defs/d{number + 1}"}) for number in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{count}": BOOLEAN}}


def holding(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"], "additionalProperties": False}


def doubled(reference):
    merged = {"allOf": [reference], "type": ["object", "boolean"]}
    return {"type": "object", "properties": {"a": merged, "b": merged}}


def nested(count, wrap):
    schema = BOOLEAN
    for _ in range(count):
        schema = wrap(schema)
    return schema


def tool(parameters, strict):
    return {"type": "function", "function": {"name": "run", "parameters": parameters, "strict": strict}}


def test_a_long_chain_of_definitions_is_enforced_even_from_a_small_stack(model):
    usual = threading.stack_size(512 << 10)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # this starts the thread
        threading.stack_size(usual)
        stream = pool.submit(model.stream, "Hello", think=False, schema=chained(1000, holding), max_tokens=20).result()
    assert "".join(text for _, text in stream).startswith('{"a": {"a": ')


@slow
def test_a_strict_tool_follows_a_chain_of_references(model):
    chain = chained(150)
    parameters = holding({"$ref": chain["$ref"]}) | {"$defs": chain["$defs"]}
    settings = dict(think=False, tool_choice="required", parallel_tool_calls=False)
    [call] = model.chat("Hello", tools=[tool(parameters, strict=True)], **settings).tool_calls
    assert type(call["function"]["arguments"]["a"]) is bool


@pytest.mark.parametrize(
    "schema",
    [
        pytest.param({"enum": [f"v{number}" for number in range(10_000)]}, id="enum"),
        pytest.param(chained(500, lambda reference: {"anyOf": [reference, reference]}), id="fan-out", marks=slow),
        pytest.param({"type": "array", "items": BOOLEAN, "maxItems": 10**9}, id="maxItems", marks=slow),
        pytest.param({"type": "string", "pattern": "^a$", "maxLength": 10**9}, id="maxLength", marks=slow),
    ],
)
def test_large_schemas_within_the_limits_are_enforced(model, schema):
    closing = {model.encode("]")[0]: 100}
    reply = model.chat("Hello", think=False, schema=schema, logit_bias=closing, max_tokens=50, temperature=0)
    json.loads(reply.content)
    assert reply.usage.finish == "stop"


def containing_itself():
    schema = {}
    schema["items"] = schema
    return schema


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chained(2001), "more than 2,000 different"),
        (nested(5000, lambda inner: {"items": inner}), "more than 100 levels"),
        (containing_itself(), "more than 100 levels"),
        (nested(40, lambda inner: {"anyOf": [inner, inner]}), "more than 200,000 JSON values"),
        ({"pattern": "a?" * 5001}, "over 10,000 characters"),
        ({"patternProperties": {"a?" * 5001: True}}, "over 10,000 characters"),
        ({"const": {1, 2}}, "only JSON"),
        ("object", "must be a dict"),
        (chained(40, doubled), "more than 3 s or 300 MB"),
        ({"$ref": "#"}, "cannot be enforced|allows no token"),
        pytest.param({"pattern": "(" * 4000 + ")" * 4000}, "cannot be enforced", marks=slow),
        pytest.param({"type": "string", "pattern": "^a{1000000000}$"}, "cannot be enforced", marks=slow),
        pytest.param({"type": "array", "items": {"const": 1}, "minItems": 10**9}, "cannot be enforced", marks=slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_schemas_past_the_limits_are_refused_and_spare_the_prefix_cache(model, schema, cause):
    model.chat("My name is Alice.", max_tokens=1)
    with pytest.raises(LingEdgeError, match=cause):
        model.chat("Hello", think=False, schema=schema)
    usage = model.chat("My name is Alice.", max_tokens=1).usage
    assert usage.cached_tokens == usage.prompt_tokens


@pytest.mark.parametrize("strict", [False, True])
def test_tools_have_the_same_limits(model, strict):
    with pytest.raises(LingEdgeError, match="list of tools is nested"):
        model.chat("Hello", tools=[tool(nested(2000, holding), strict)])
    with pytest.raises(LingEdgeError, match="list of tools has more than"):
        model.chat("Hello", tools=[tool(holding(BOOLEAN), strict)] * 20_000)


def test_a_strict_tool_past_the_limits_is_still_held_to_its_keys(model, caplog):
    parameters = holding(BOOLEAN)
    parameters["properties"]["b"] = {"pattern": " the" * 2501}
    closing = {model.encode("</tool_call>")[0]: 100}
    settings = dict(think=False, tool_choice="required", parallel_tool_calls=False, logit_bias=closing)
    [call] = model.chat("Hello", tools=[tool(parameters, strict=True)], **settings).tool_calls
    assert list(call["function"]["arguments"]) == ["a"]
    assert "only to their names and keys" in caplog.text


def answer_with(model, constant):
    """Returns the reply under a schema that allows only the constant. Each new constant needs a child process."""
    return json.loads(model.chat("Hello", think=False, schema={"const": constant}).content)


@pytest.mark.parametrize("entry", [pytest.param("", id="working directory"), pytest.param(Path("absent"), id="Path")])
def test_the_child_process_does_not_depend_on_the_import_path(model, tmp_path, monkeypatch, entry):
    answer_with(model, "imported")
    for name in ("json", "llguidance", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('The wrong module was imported.')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry, *sys.path])
    assert answer_with(model, f"in {entry}") == f"in {entry}"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell script")
def test_a_schema_is_tried_again_after_its_child_process_was_killed(model, tmp_path, monkeypatch):
    killed = tmp_path / "python"
    killed.write_text("#!/bin/sh\nkill -KILL $$\n")
    killed.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(killed))
        with pytest.raises(LingEdgeError, match="cannot be enforced"):
            answer_with(model, "again")
    assert answer_with(model, "again") == "again"
