"""The output items of Responses, and the events that stream them."""

from collections.abc import Iterator

from ling_edge.server.protocols.blocks import Block, Step
from ling_edge.server.protocols.requests.packed_reasoning import pack
from ling_edge.server.protocols.requests.responses import ResponsesRequest
from ling_edge.server.protocols.requests.tolerance import Json

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}


class OutputItems:
    """This writes blocks as the items that one request asked for."""

    def __init__(self, request: ResponsesRequest) -> None:
        # Clients that ask for a summary show only that, so they get the reasoning in its place.
        self._as_summary = request.reasoning.summary not in (None, "none")
        self._packs_reasoning = "reasoning.encrypted_content" in request.include

    def whole(self, block: Block) -> Json:
        item = _empty_item(block) | {"status": "incomplete" if block.cut_off else "completed"}
        if block.kind == "call":
            return item | {_text_key(block): block.text}
        item["summary" if self._is_summary(block) else "content"] = [self._part(block)]
        if block.kind == "reasoning" and self._packs_reasoning:
            item["encrypted_content"] = pack(block.text)
        return item

    def events(self, step: Step) -> Iterator[Json]:
        """Yields the events of a step, without their sequence numbers."""
        block = step.block
        place = {"output_index": block.index}
        if step.action == "open":
            yield {"type": "response.output_item.added", "item": _empty_item(block)} | place
        for event in _call_events(step) if block.kind == "call" else self._part_events(step):
            yield event | {"item_id": _item_id(block)} | place
        if step.action == "close":
            yield {"type": "response.output_item.done", "item": self.whole(block)} | place

    def _part_events(self, step: Step) -> Iterator[Json]:
        """Reasoning and text are each the one part of their item."""
        block = step.block
        if self._is_summary(block):
            part_event = "response.reasoning_summary_part"
            text_event = "response.reasoning_summary_text"
            place: Json = {"summary_index": 0}
        else:
            part_event = "response.content_part"
            text_event = "response.output_text" if block.kind == "text" else "response.reasoning_text"
            place = {"content_index": 0}
        text_fields = (place | {"logprobs": []}) if block.kind == "text" else place
        match step.action:
            case "open":
                yield {"type": f"{part_event}.added", "part": self._part(block)} | place
            case "grow":
                yield {"type": f"{text_event}.delta", "delta": step.piece} | text_fields
            case "close":
                yield {"type": f"{text_event}.done", "text": block.text} | text_fields
                yield {"type": f"{part_event}.done", "part": self._part(block)} | place

    def _is_summary(self, block: Block) -> bool:
        return block.kind == "reasoning" and self._as_summary

    def _part(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return {"type": "summary_text" if self._as_summary else "reasoning_text", "text": block.text}


def _call_events(step: Step) -> Iterator[Json]:
    block = step.block
    key = _text_key(block)
    text_event = f"response.{_item_type(block)}_{key}"
    if step.action == "grow":
        yield {"type": f"{text_event}.delta", "delta": step.piece}
    elif step.action == "close":
        yield {"type": f"{text_event}.done", "name": block.tool.name, key: block.text}


def _item_type(block: Block) -> str:
    if block.kind == "call":
        return "custom_tool_call" if block.tool.custom else "function_call"
    return "message" if block.kind == "text" else "reasoning"


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[_item_type(block)]}_{block.id}"


def _text_key(call: Block) -> str:
    return "input" if call.tool.custom else "arguments"


def _empty_item(block: Block) -> Json:
    item: Json = {"id": _item_id(block), "type": _item_type(block), "status": "in_progress"}
    match block.kind:
        case "reasoning":
            return item | {"summary": [], "content": []}
        case "text":
            return item | {"role": "assistant", "content": []}
        case "call":
            namespace = {"namespace": block.tool.namespace} if block.tool.namespace else {}
            return item | {"call_id": f"call_{block.id}", "name": block.tool.name, _text_key(block): ""} | namespace
