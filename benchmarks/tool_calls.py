"""What the guide costs under `tool_choice: auto`, outside calls and inside them.

    python -m benchmarks.tool_calls [--device cuda] [--tools 100]

It runs full-size tiny with random weights and a tokenizer of Ling's size. Such a model writes no calls, so the guide
and the parser follow a script, while the engine applies each of the guide's masks and draws under it.
"""

import argparse
import inspect
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics as python_manual
from statistics import median
from typing import Any

import torch
from torch import Tensor

from ling_edge.chat.files import ChatFiles
from ling_edge.chat.grammars.compiler import Grammars
from ling_edge.chat.grammars.guide import prepare_guides
from ling_edge.chat.parsing.form import ReplyForm, reply_form
from ling_edge.chat.parsing.parser import ReplyParser
from ling_edge.chat.settings import ChatSettings
from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Guide, Sampling
from ling_edge.engine.sequence import Extras, Usage
from ling_edge.kernels.cpu.backend import CpuBackend
from ling_edge.model.ling import Ling
from ling_edge.quant.recipe import Recipe
from ling_edge.runtime.devices import GPU
from tools.configs import build_config
from tools.make_checkpoint import write_all_but_weights
from tools.random_model import RandomModel

_PROMPT_TOKENS = 64
_VERBS = ("read", "write", "search", "list", "move")


class ScriptedGuide:
    """This guide gives the masks of a script, whatever tokens are drawn."""

    def __init__(self, guide: Guide, script: list[int]) -> None:
        self._guide = guide
        self._script = iter(script)

    def forbidden(self) -> Tensor | None:
        return self._guide.forbidden()

    def accept(self, token: int) -> None:
        if (scripted := next(self._script, None)) is not None:
            self._guide.accept(scripted)


def agent_tools(count: int) -> list[dict[str, Any]]:
    properties = {"path": {"type": "string"}, "text": {"type": "string"}, "limit": {"type": "integer"}}
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    return [{"name": f"{verb}_{n}", "parameters": parameters} for n, verb in enumerate(islice(cycle(_VERBS), count))]


def scripts(tools: list[dict[str, Any]]) -> dict[str, str]:
    def call(name: str, **arguments: object) -> str:
        pairs = (f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>" for key, value in arguments.items())
        return f"<tool_call>{name}\n{''.join(pairs)}\n</tool_call>\n"

    source = inspect.getsource(textwrap).partition("def _wrap_chunks")[2]
    short_calls = (call(tool["name"], path="src/main.py", limit=40) for tool in islice(cycle(tools), 200))
    return {
        "outside calls": python_manual["specialnames"],
        "in a call that writes a file": call(tools[0]["name"], path="wrap.py", text=source),
        "in short calls, one after another": "".join(short_calls),
    }


def token_seconds(
    engine: Engine, files: ChatFiles, form: ReplyForm, script: list[int], guide: Guide | None, seed: int
) -> float:
    """Returns the time that one token takes, with the parsing of the reply."""
    parser = ReplyParser(files.vocabulary.tokenizer, form)
    prompt = torch.randint(1000, (_PROMPT_TOKENS,)).tolist()
    sampling = Sampling().updated(temperature=1.0, seed=seed, max_tokens=len(script))
    extras = Extras(guide=ScriptedGuide(guide, script) if guide else None)
    started = 0.0
    for scripted, _ in zip(script, engine.generate(prompt, sampling, (), Usage(), extras=extras), strict=True):
        parser.take(scripted)
        started = started or time.perf_counter()
    return (time.perf_counter() - started) / (len(script) - 1)


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(engine: Engine, files: ChatFiles, tool_count: int, tokens: int, rounds: int) -> Iterator[str]:
    """Replies with and without tools take turns, so that a busy machine slows both alike."""
    grammars = Grammars(files, engine.model.architecture.vocabulary)
    settings = ChatSettings(think=False, tools=agent_tools(tool_count))

    def new_guide() -> Guide:
        form = reply_form(settings)
        return prepare_guides(grammars, form)(form)

    first = seconds_of(new_guide)
    later = median(seconds_of(new_guide) for _ in range(rounds))
    yield f"A guide for {tool_count} tools takes {first:.2f} s for the first request, and then {1e3 * later:.1f} ms."
    for name, text in scripts(agent_tools(tool_count)).items():
        script = files.vocabulary.encode(text)[:tokens]
        plain = partial(token_seconds, engine, files, ReplyForm(reasoning_open=False), script)
        guided = partial(token_seconds, engine, files, reply_form(settings), script)
        pairs = [(plain(None, seed), guided(new_guide(), seed)) for seed in range(rounds)]
        without = median(seconds for seconds, _ in pairs)
        ratio = median(plain_seconds / guided_seconds for plain_seconds, guided_seconds in pairs)
        yield f"{name}: {ratio:.3f}x the speed without tools, which is {1 / without:.1f} tokens/s (target 0.95x)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tools", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=256, help="of each reply")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.manual_seed(0)
    config = build_config("tiny")
    with tempfile.TemporaryDirectory() as folder:
        write_all_but_weights(Path(folder), "tiny", config)
        files = ChatFiles(Path(folder), config)
    backend = GPU.open() if options.device == "cuda" else CpuBackend()
    engine = Engine(Ling(RandomModel(config, Recipe(), options.device), backend), _PROMPT_TOKENS + options.tokens + 1)
    for line in measure(engine, files, options.tools, options.tokens, options.rounds):
        print(line, flush=True)


if __name__ == "__main__":
    main()
