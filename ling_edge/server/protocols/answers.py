"""From a request to the pieces of its choices. A whole answer is its streamed pieces joined, so the two agree."""

import json
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from ling_edge.chat.model import Hooks, Model, ReplyStream
from ling_edge.engine.engine import Usage
from ling_edge.server.protocols.logprobs import Logprobs
from ling_edge.server.protocols.requests import ChatRequest, CompletionRequest, Request, parse

Json = dict[str, Any]


class Answer:
    """Making one checks the request, on any thread. Only `pieces` runs the model."""

    prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, request: Request, name: str) -> None:
        self.request = request
        self._choices = list[Iterator[Json]]()
        self._usages = list[Usage]()
        self._heading = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}

    def pieces(self) -> Iterator[Json]:
        for index, choice in enumerate(self._choices):
            yield from ({"index": index, "logprobs": None, "finish_reason": None} | piece for piece in choice)

    def chunk(self, piece: Json | None) -> Json:
        """Without a piece, the last one, which holds the usage."""
        body = {"choices": [piece]} if piece else {"choices": [], "usage": self._usage()}
        return self._heading | {"object": self.chunk_object} | body

    def whole(self, pieces: Iterable[Json]) -> Json:
        choices: list[Json] = [{} for _ in self._choices]
        for piece in pieces:
            _extend(choices[piece["index"]], piece)
        return self._heading | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        prompts = self._usages[:: self.request.n]
        read, written = sum(each.prompt_tokens for each in prompts), sum(each.new_tokens for each in self._usages)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }


def _extend(whole: Json, piece: Json) -> None:
    for key, value in piece.items():
        if isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            _extend(whole[key], value)
        elif isinstance(value, str | list) and whole.get(key) is not None:
            whole[key] += value
        elif whole.get(key) is None:
            whole[key] = value


class ChatAnswer(Answer):
    prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: Model, name: str, body: bytes, check: Callable[[], object]) -> None:
        super().__init__(request := ChatRequest.model_validate(parse(body)), name)

        def choice(number: int) -> Iterator[Json]:
            scores = Logprobs(model, request.top_logprobs) if request.logprobs or request.top_logprobs else None
            stream = model.stream(
                request.messages,
                think=request.think,
                tools=request.tools,
                tool_choice=request.tool_choice,
                parallel_tool_calls=request.parallel_tool_calls,
                schema=request.answer_schema,
                stop=request.stops,
                hooks=Hooks(check, scores.on_logits if scores else None),
                **request.options(number),
            )
            self._usages.append(stream.reply.usage)
            return _chat_pieces(stream, scores)

        # The rest pass the same checks as the first, and are made when their turn comes.
        self._choices = [choice(0), *(chain.from_iterable(map(choice, [n])) for n in range(1, request.n))]

    def whole(self, pieces: Iterable[Json]) -> Json:
        whole = super().whole(pieces)
        for choice in whole["choices"]:
            message = choice["message"] = choice.pop("delta")
            for call in message.get("tool_calls", ()):
                del call["index"]
            message["content"] = message["content"] or (None if "tool_calls" in message else "")
        return whole


def _chat_pieces(stream: ReplyStream, scores: Logprobs | None) -> Iterator[Json]:
    def piece(**delta: Any) -> Json:
        return {"delta": delta, "logprobs": scores.take_for_chat(bool(delta.get("content"))) if scores else None}

    yield piece(role="assistant", content="")
    for kind, text in stream:
        yield piece(content=text) if kind == "content" else piece(reasoning_content=text)
    reply = stream.reply
    for index, call in enumerate(reply.tool_calls):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        yield piece(tool_calls=[call | {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "function": function}])
    called = reply.tool_calls and reply.usage.finish == "stop"
    yield piece() | {"finish_reason": "tool_calls" if called else reply.usage.finish}


class CompletionAnswer(Answer):
    def __init__(self, model: Model, name: str, body: bytes, check: Callable[[], object]) -> None:
        super().__init__(request := CompletionRequest.model_validate(parse(body)), name)
        silent = request.echo and request.max_tokens == 0  # one token is drawn all the same, and dropped

        def start(tokens: list[int], number: int, hooks: Hooks) -> ReplyStream:
            options = request.options(number)
            options["max_tokens"] = 1 if silent else options["max_tokens"]
            return model.complete(tokens, stop=request.stops, hooks=hooks, **options)

        def choice(prompt: Any, tokens: list[int], number: int) -> Iterator[Json]:
            scores = None if request.logprobs is None else Logprobs(model, request.logprobs)
            stream = start(tokens, number, Hooks(check, scores.on_logits, request.echo) if scores else Hooks(check))
            self._usages.append(usage := stream.reply.usage)

            def piece(text: str, most: int | None = None) -> Json:
                return {"text": text, "logprobs": scores.take_for_completion(most) if scores else None}

            if scores and request.echo:
                scores.open_with(tokens[0])
            deltas = iter(stream)
            first = [delta.text for delta in [next(deltas, None)] if delta]  # after which the prompt is scored
            if request.echo:
                text = prompt if isinstance(prompt, str) else "".join(model.files.vocabulary.decode(tokens))
                yield piece(text, len(tokens))
            if silent:
                usage.new_tokens = 0
                yield piece("", 0) | {"finish_reason": "length"}
                return
            yield from map(piece, chain(first, (delta.text for delta in deltas)))
            yield piece("") | {"finish_reason": usage.finish}

        for prompt in request.prompts:
            tokens = model.encode(prompt) if isinstance(prompt, str) else prompt
            start(tokens, 0, Hooks())  # only to check it
            self._choices += [choice(prompt, tokens, number) for number in range(request.n)]
