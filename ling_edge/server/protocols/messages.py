"""The adapters for Anthropic's Messages and for its count of tokens."""

import json
from collections.abc import Iterator

from ling_edge.server.protocols.base import Adapter, compact, named_event
from ling_edge.server.protocols.blocks import Block, Blocks, Step
from ling_edge.server.protocols.errors import anthropic_error
from ling_edge.server.protocols.requests.messages import MessagesRequest
from ling_edge.server.protocols.requests.packed_reasoning import pack
from ling_edge.server.protocols.requests.tolerance import Json
from ling_edge.server.refusal import Refusal

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Messages(Adapter):
    """This adapter answers a conversation with a list of content blocks."""

    request: MessagesRequest
    request_class = MessagesRequest

    def _prepare(self) -> None:
        request = self.request
        self._prompt = self._model.chat_prompt(request.conversation(), request.settings(self._defaults))
        self._blocks = Blocks(request.toolbox)
        self._hides_reasoning = request.thinking.display == "omitted"

    def opening_events(self) -> bytes:
        return named_event({"type": "message_start", "message": self._empty_message()})

    def keep_alive(self) -> bytes:
        return named_event({"type": "ping"})

    def closing_events(self, refusal: Refusal | None) -> bytes:
        if refusal:
            return named_event(anthropic_error(refusal))
        ending = named_event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        return ending + named_event({"type": "message_stop"})

    def _steps(self) -> Iterator[Step]:
        stream = self._start(self._prompt)
        if self.request.only_warms_cache:
            list(stream.events())
            stream.reply.usage.new_tokens = 0
            stream.reply.reasoning_tokens = 0
        else:
            yield from self._blocks.steps(stream.events())

    def _events(self) -> Iterator[bytes]:
        for step in self._steps():
            block = step.block
            if step.action == "open":
                yield _block_event("start", block, content_block=_empty_block(block))
            if delta := self._delta(step):
                yield _block_event("delta", block, delta=delta)
            if step.action == "close":
                yield _block_event("stop", block)

    def _delta(self, step: Step) -> Json | None:
        match step.block.kind, step.action:
            case "reasoning", "grow" if not self._hides_reasoning:
                return {"type": "thinking_delta", "thinking": step.piece}
            case "reasoning", "close":
                return {"type": "signature_delta", "signature": self._signature(step.block)}
            case "text", "grow":
                return {"type": "text_delta", "text": step.piece}
            case "call", "grow":
                return {"type": "input_json_delta", "partial_json": step.piece}
        return None

    def _whole(self) -> Iterator[bytes]:
        content = [self._whole_block(step.block) for step in self._steps() if step.action == "close"]
        yield compact(self._empty_message() | self._ending() | {"content": content, "usage": self._usage()})

    def _whole_block(self, block: Block) -> Json:
        match block.kind:
            case "reasoning":
                shown = "" if self._hides_reasoning else block.text
                return _empty_block(block) | {"thinking": shown, "signature": self._signature(block)}
            case "text":
                return _empty_block(block) | {"text": block.text}
            case "call":
                return _empty_block(block) | {"input": json.loads(block.text)}

    def _signature(self, block: Block) -> str:
        """Hidden reasoning travels in the signature, so that the next turn still has it."""
        return pack(block.text if self._hides_reasoning else "")

    def _empty_message(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(self._prompt.tokens), "output_tokens": 0},
        }

    def _ending(self) -> Json:
        finish = self._blocks.finish
        if finish.reason == "stop" and finish.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_string}
        return {"stop_reason": _STOP_REASONS[finish.reason], "stop_sequence": None}

    def _usage(self) -> Json:
        """Clients add the cached tokens to `input_tokens`. Some take a 0 there for "unchanged", so it is at least 1."""
        [reply] = self._replies
        usage = reply.usage
        cached = min(usage.cached_tokens, usage.prompt_tokens - 1)
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.new_tokens,
            "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        }


class CountTokens(Messages):
    """This adapter counts the tokens of the prompt that a request would have, even if the context cannot hold it."""

    needs_model = False

    def _prepare(self) -> None:
        request = self.request
        self.streams = False
        self._count = len(self._model.history.encode(request.conversation(), request.settings(self._defaults)).tokens)

    def _whole(self) -> Iterator[bytes]:
        yield compact({"input_tokens": self._count})


def _block_event(action: str, block: Block, **fields: Json) -> bytes:
    return named_event({"type": f"content_block_{action}", "index": block.index, **fields})


def _empty_block(block: Block) -> Json:
    match block.kind:
        case "reasoning":
            return {"type": "thinking", "thinking": "", "signature": ""}
        case "text":
            return {"type": "text", "text": ""}
        case "call":
            return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.tool.name, "input": {}}
