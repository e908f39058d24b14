"""The adapter for OpenAI's Chat Completions."""

from collections.abc import Iterator

from ling_edge.chat.reply import ReplyStream
from ling_edge.server.protocols.blocks import Block, Blocks, Step
from ling_edge.server.protocols.choices import ChoicesAdapter, numbered
from ling_edge.server.protocols.logprobs import Logprobs
from ling_edge.server.protocols.requests.chat_completions import ChatRequest
from ling_edge.server.protocols.requests.tolerance import Json

_OPENING = {"role": "assistant", "content": ""}


class ChatCompletions(ChoicesAdapter):
    """This adapter answers a conversation."""

    request: ChatRequest
    request_class = ChatRequest
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    empty_piece = {"delta": {}}

    def _prepare(self) -> None:
        super()._prepare()
        self._prompt = self._model.chat_prompt(self.request.conversation(), self.request.settings(self._defaults))

    def opening_events(self) -> bytes:
        choices = (numbered(index, {"delta": _OPENING}) for index in range(self.request.n))
        return b"".join(self._chunk(choices=[choice]) for choice in choices)

    def _choices(self) -> Iterator[Iterator[Json]]:
        return map(self._choice, range(self.request.n))

    def _choice(self, number: int) -> Iterator[Json]:
        request = self.request
        scores = None
        hooks = self._hooks
        if request.logprobs or request.top_logprobs:
            scores = Logprobs(self._model, request.top_logprobs)
            hooks = hooks._replace(on_logits=scores.on_logits)
        return self._pieces(self._start(self._prompt, number, hooks), scores)

    def _pieces(self, stream: ReplyStream, scores: Logprobs | None) -> Iterator[Json]:
        def piece(delta: Json) -> Json:
            return {"delta": delta, "logprobs": scores.take_for_chat("content" in delta) if scores else None}

        blocks = Blocks(self.request.toolbox)
        whole_calls = 0
        for step in blocks.steps(stream.events()):
            if delta := self._delta(step, whole_calls):
                yield piece(delta)
            if step.action == "close" and step.block.kind == "call":
                whole_calls += 1
        yield piece({}) | {"finish_reason": blocks.finish.reason}

    def _delta(self, step: Step, call_index: int) -> Json | None:
        """A stream has a call as it is written. A whole answer has it once it has closed, so never a part of one."""
        block = step.block
        match block.kind, step.action:
            case "reasoning", "grow":
                return {"reasoning_content": step.piece}
            case "text", "grow":
                return {"content": step.piece}
            case "call", "open" if self.streams:
                return {"tool_calls": [{"index": call_index} | _call(block)]}
            case "call", "grow" if self.streams:
                kind, key = _call_keys(block)
                return {"tool_calls": [{"index": call_index, kind: {key: step.piece}}]}
            case "call", "close" if not self.streams:
                return {"tool_calls": [_call(block)]}
        return None

    def _whole_choice(self, pieces: list[Json]) -> Json:
        choice = super()._whole_choice(pieces)
        message: Json = _OPENING | choice.pop("delta")
        if "tool_calls" in message and not message["content"]:
            message["content"] = None
        return choice | {"message": message}


def _call_keys(block: Block) -> tuple[str, str]:
    """Returns the type of a call, and the key of its text."""
    return ("custom", "input") if block.tool.custom else ("function", "arguments")


def _call(block: Block) -> Json:
    kind, key = _call_keys(block)
    return {"id": f"call_{block.id}", "type": kind, kind: {"name": block.tool.name, key: block.text}}
