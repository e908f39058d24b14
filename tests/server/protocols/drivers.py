"""One driver for each protocol for conversations, so that a test can ask the same of all three.

A driver checks every body and event strictly against the types of the official SDK.
"""

import json
from functools import cache
from typing import NamedTuple

import anthropic.types
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.harness import user

PROPERTIES = {"code": {"type": "string"}, "count": {"type": "integer"}, "deep": {"type": "object"}}
RUN = {"name": "run", "parameters": {"type": "object", "properties": PROPERTIES}}


def call(name="run", **arguments):
    """Returns a call as the model writes it."""
    pairs = (f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}\n{''.join(pairs)}\n</tool_call>"


def last_prompt(model):
    prompt, _ = model.engine.calls[-1]
    return "".join(model.files.vocabulary.decode(prompt))


class Outcome(NamedTuple):
    """An outcome is what a reply means, in any protocol."""

    reasoning: str
    text: str
    calls: list
    ending: str  # as Chat Completions names it


@cache
def _type_adapter(kind):
    return TypeAdapter(kind)


def validate(kind, data):
    _type_adapter(kind).validate_json(json.dumps(data), strict=True)
    return data


def parse_events(text):
    """Returns the data of a stream's events, having checked that each is named after its type if it has one."""
    events = []
    for lines in text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in lines.split("\n"))
        if "data" in fields:
            events.append(json.loads(fields["data"]))
            assert fields.get("event") == events[-1].get("type")
    return events


class Driver:
    def __init__(self, client):
        self.client = client

    def post(self, body, **fields):
        return self.client.raw.post(self.route, json=body | fields)

    def whole(self, body):
        response = self.post(body)
        assert response.status_code == 200, response.text
        return validate(self.whole_type, response.json())

    def events(self, body):
        response = self.post(body, stream=True)
        assert response.status_code == 200, response.text
        return parse_events(response.text)

    def ask(self, body):
        """Returns the outcome of the whole reply, having checked that the streamed one is the same."""
        outcome = self.outcome(self.whole(body))
        assert self.outcome(self.joined(self.events(body))) == outcome
        return outcome


class ChatDriver(Driver):
    route = "/v1/chat/completions"
    whole_type = ChatCompletion
    conversation = "messages"

    def body(self, question, tools=(), max_tokens=300, **fields):
        messages = user(question) if isinstance(question, str) else question
        tools = [{"type": "function", "function": tool} for tool in tools]
        return {"model": "any", "messages": messages, "tools": tools, "max_tokens": max_tokens} | fields

    def answer_format(self, schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}

    def named_choice(self, name):
        return {"type": "function", "function": {"name": name}}

    def accumulated(self, body):
        with self.client.chat.completions.stream(model="any", messages=[], extra_body=body) as stream:
            stream.until_done()
            return stream.current_completion_snapshot.to_dict(warnings=False)

    def joined(self, events):
        choices = [validate(ChatCompletionChunk, event)["choices"][0] for event in events]
        deltas = [choice["delta"] for choice in choices]
        assert deltas[0]["role"] == "assistant"
        message = {key: "".join(delta.get(key, "") for delta in deltas) for key in ("content", "reasoning_content")}
        calls = {}
        for piece in (piece for delta in deltas for piece in delta.get("tool_calls", ())):
            if "id" in piece:
                assert piece["index"] == len(calls)
                calls[piece["index"]] = piece
            else:
                calls[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
        [reason] = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
        message["tool_calls"] = list(calls.values())
        if reason == "length" and calls and not _is_json(message["tool_calls"][-1]["function"]["arguments"]):
            assert message["tool_calls"].pop()["function"]["arguments"]  # clients take none at all for {}
        return {"choices": [{"message": message, "finish_reason": reason}]}

    def outcome(self, whole):
        [choice] = whole["choices"]
        message = choice["message"]
        functions = [each["function"] for each in message.get("tool_calls") or ()]
        calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
        return Outcome(message.get("reasoning_content", ""), message["content"] or "", calls, choice["finish_reason"])

    def tokens(self, whole):
        """Returns the counts of the prompt's tokens, the cached ones, the reply's and the reasoning's."""
        usage = whole["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        reasoning = usage["completion_tokens_details"]["reasoning_tokens"]
        return usage["prompt_tokens"], cached, usage["completion_tokens"], reasoning

    def with_results(self, body, whole, result):
        """Returns the request that follows a reply with calls."""
        message = whole["choices"][0]["message"]
        results = [{"role": "tool", "tool_call_id": each["id"], "content": result} for each in message["tool_calls"]]
        return body | {"messages": [*body["messages"], message, *results]}


class MessagesDriver(Driver):
    route = "/v1/messages"
    whole_type = anthropic.types.Message
    conversation = "messages"
    _ENDINGS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
    _DELTA_KEYS = {
        "text_delta": "text",
        "thinking_delta": "thinking",
        "signature_delta": "signature",
        "input_json_delta": "partial_json",
    }

    def body(self, question, tools=(), max_tokens=300, **fields):
        messages = user(question) if isinstance(question, str) else question
        tools = [{"input_schema" if key == "parameters" else key: tool[key] for key in tool} for tool in tools]
        return {"model": "any", "messages": messages, "tools": tools, "max_tokens": max_tokens} | fields

    def answer_format(self, schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def named_choice(self, name):
        return {"type": "tool", "name": name}

    def accumulated(self, body):
        with self.client.anthropic.messages.stream(model="any", messages=[], max_tokens=1, extra_body=body) as stream:
            return stream.get_final_message().to_dict(warnings=False)

    def joined(self, events):
        events = [validate(anthropic.types.RawMessageStreamEvent, each) for each in events if each["type"] != "ping"]
        start, *middle, ending, stop = events
        assert [start["type"], ending["type"], stop["type"]] == ["message_start", "message_delta", "message_stop"]
        content = []
        block = None
        for event in middle:
            assert event["index"] == len(content)
            if event["type"] == "content_block_start":
                assert block is None
                block = event["content_block"]
            elif event["type"] == "content_block_delta":
                key = self._DELTA_KEYS[event["delta"]["type"]]
                block[key] = block.get(key, "") + event["delta"][key]
            else:
                if block["type"] == "tool_use":
                    block["input"] = json.loads(block.pop("partial_json"))
                assert block["type"] != "thinking" or block["signature"]
                content.append(block)
                block = None
        return start["message"] | ending["delta"] | {"content": content, "usage": ending["usage"]}

    def outcome(self, whole):
        blocks = whole["content"]
        reasoning, text = ("".join(block.get(key, "") for block in blocks) for key in ("thinking", "text"))
        calls = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
        return Outcome(reasoning, text, calls, self._ENDINGS[whole["stop_reason"]])

    def tokens(self, whole):
        usage = whole["usage"]
        cached = usage["cache_read_input_tokens"]
        reasoning = usage["output_tokens_details"]["thinking_tokens"]
        return usage["input_tokens"] + cached, cached, usage["output_tokens"], reasoning

    def with_results(self, body, whole, result):
        ids = [block["id"] for block in whole["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": each, "content": result} for each in ids]
        turn = {"role": "assistant", "content": whole["content"]}
        return body | {"messages": [*body["messages"], turn, *user(results)]}


class ResponsesDriver(Driver):
    route = "/v1/responses"
    whole_type = Response
    conversation = "input"

    def body(self, question, tools=(), max_tokens=300, **fields):
        items = user(question) if isinstance(question, str) else question
        tools = [{"type": "function"} | tool for tool in tools]
        return {"model": "any", "input": items, "tools": tools, "max_output_tokens": max_tokens} | fields

    def answer_format(self, schema):
        return {"text": {"format": {"type": "json_schema", "name": "answer", "schema": schema}}}

    def named_choice(self, name):
        return {"type": "function", "name": name}

    def accumulated(self, body):
        with self.client.responses.stream(model="any", input="", extra_body=body) as stream:
            return stream.get_final_response().to_dict(warnings=False)

    def joined(self, events):
        for event in events:
            validate(ResponseStreamEvent, event)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert events[0]["type"] == "response.created"
        response = events[-1]["response"]
        assert events[-1]["type"] == f"response.{response['status']}"
        assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == response["output"]
        for index, item in enumerate(response["output"]):
            added, *own, _ = [event for event in events if event.get("output_index") == index]
            assert {event["item_id"] for event in own} == {added["item"]["id"]} == {item["id"]}
            assert "".join(event.get("delta", "") for event in own) == _item_text(item)
        for event in events:  # a call that was cut off
            assert not (event["type"].endswith(".done") and event["output_index"] >= len(response["output"]))
        return response

    def outcome(self, whole):
        items = whole["output"]
        reasoning = "".join(_item_text(item) for item in items if item["type"] == "reasoning")
        text = "".join(_item_text(item) for item in items if item["type"] == "message")
        calls = [
            (item["name"], item["input"] if "input" in item else json.loads(item["arguments"]))
            for item in items
            if "call_id" in item
        ]
        if whole["status"] == "completed":
            return Outcome(reasoning, text, calls, "tool_calls" if calls else "stop")
        assert (whole["status"], whole["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
        return Outcome(reasoning, text, calls, "length")

    def tokens(self, whole):
        usage = whole["usage"]
        cached = usage["input_tokens_details"]["cached_tokens"]
        reasoning = usage["output_tokens_details"]["reasoning_tokens"]
        return usage["input_tokens"], cached, usage["output_tokens"], reasoning

    def with_results(self, body, whole, result):
        calls = [item for item in whole["output"] if "call_id" in item]
        results = [{"type": f"{each['type']}_output", "call_id": each["call_id"], "output": result} for each in calls]
        return body | {"input": [*body["input"], *whole["output"], *results]}


DRIVERS = {"chat": ChatDriver, "messages": MessagesDriver, "responses": ResponsesDriver}


def _item_text(item):
    parts = item.get("content") or item.get("summary") or ()
    return item.get("arguments") or item.get("input") or "".join(part["text"] for part in parts)


def _is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
