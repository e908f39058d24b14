"""`ling-edge demo` takes the built-in miniature through the main commands."""

import shlex
import tempfile
from pathlib import Path
from typing import Any

import ling_edge
from ling_edge.cli.evaluate import evaluate
from ling_edge.cli.options import Device, DeviceOption
from ling_edge.cli.quantize import quantize
from ling_edge.cli.terminal.display import notify, results, show_table
from ling_edge.cli.terminal.replies import show_reply

QUESTIONS = ("Who are you?", "What is 2 + 3?", "中国的首都是哪里？", "Show me an emoji.")
WEATHER_QUESTION = "What is the weather in Paris for the next 2 days?"
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather forecast for a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city", "days"],
        },
    },
}


def demo(device: DeviceOption = Device.auto) -> None:
    """Quantize, evaluate and chat with a built-in miniature, offline. It is not Ling."""
    results.print("This miniature has Ling 3.0's architecture, but it is not Ling: it knows only a toy dialogue.")
    notify("The first run also compiles the kernels, which takes a while.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch) / "miniature-int4"
        results.rule("ling-edge quantize")
        quantize(str(ling_edge.MINIATURE), folder, report=False, device=device)
        results.rule("ling-edge eval")
        model = ling_edge.load(folder, device, notify=notify)
        held_out = ling_edge.MINIATURE / "held_out.txt"
        evaluate([str(folder)], str(ling_edge.MINIATURE), held_out, device=Device(model.device))
        results.rule("ling-edge chat")
        conversation: list[dict[str, Any]] = []
        for question in QUESTIONS:
            results.print(f"> {question}", style="bold")
            conversation.append({"role": "user", "content": question})
            stream = model.stream(conversation, temperature=0, max_tokens=200)
            show_reply(stream)
            conversation.append(stream.reply.message)
        results.print(f"> {WEATHER_QUESTION}", style="bold")
        reply = model.chat(WEATHER_QUESTION, tools=[WEATHER_TOOL], temperature=0, max_tokens=200)
        show_table(("Tool call", str(call["function"])) for call in reply.tool_calls)
    results.print(f"\nTo talk to the miniature, run: ling-edge chat {shlex.quote(str(ling_edge.MINIATURE))}")
    results.print("For the real model, run: ling-edge chat inclusionAI/Ling-3.0-tiny")
