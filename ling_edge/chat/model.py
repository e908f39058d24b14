"""A loaded model as programs see it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack

import torch
from torch import Tensor

from ling_edge.chat.files import ChatFiles
from ling_edge.chat.messages import functions
from ling_edge.chat.reply import Delta, Reply, ReplyReader, StopStrings, read_plain
from ling_edge.chat.template import Message, Tool
from ling_edge.engine.decoder import LogitsCallback
from ling_edge.engine.engine import Engine, Extras, Usage
from ling_edge.engine.sampling import Guide
from ling_edge.errors import LingEdgeError
from ling_edge.format.folder import ModelFolder
from ling_edge.kernels.interface import LOGIT_ROWS
from ling_edge.progress import Progress, no_progress

if TYPE_CHECKING:
    from ling_edge.chat.grammar import Grammars


class Options(TypedDict, total=False):
    """Those left out, or None, take the checkpoint's defaults."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    repetition_penalty: float | None
    min_p: float | None


class Hooks(NamedTuple):
    """How a server follows a generation."""

    check: Callable[[], object] = tuple  # called before each chunk of the prompt and each token; it may raise
    on_logits: LogitsCallback | None = None
    prompt_logits: bool = False


_NO_HOOKS = Hooks()


class ReplyStream:
    """Iterate over it for the deltas. `reply` holds what has arrived so far."""

    def __init__(self, reply: Reply, deltas: Iterator[Delta]) -> None:
        self.reply = reply
        self._deltas = deltas

    def __iter__(self) -> Iterator[Delta]:
        return self._deltas


class Model:
    """It runs one generation at a time, from one thread. Any thread may ask for a stream, which checks its input."""

    def __init__(self, folder: ModelFolder, files: ChatFiles, engine: Engine) -> None:
        self.folder = folder
        self.files = files
        self.engine = engine
        self.device = engine.model.backend.device.type
        self.context = engine.context
        engine.sampler.bias[files.vocabulary.size :] = -torch.inf  # the head has rows that no token stands for

    @cached_property
    def grammars(self) -> "Grammars":
        from ling_edge.chat.grammar import Grammars

        return Grammars(self.files, self.folder.architecture.vocabulary)

    def encode(self, text: str) -> list[int]:
        return self.files.vocabulary.encode(text)

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """float32 [tokens, vocabulary], on the CPU: the scores for whatever follows each token."""
        chunks = self.engine.logits(token_ids)
        out = torch.empty(len(token_ids), self.folder.architecture.vocabulary)
        for rows, chunk in zip(out.split(LOGIT_ROWS), chunks, strict=True):
            rows.copy_(chunk)
        return out

    def generate(
        self, prompt: str | Sequence[int], *, stop: str | Sequence[str] = (), **options: Unpack[Options]
    ) -> Iterator[str]:
        """Continues raw text or token ids, with no chat template, and yields text as it is written."""
        return (delta.text for delta in self.complete(prompt, stop=stop, **options))

    def complete(
        self,
        prompt: str | Sequence[int],
        *,
        stop: str | Sequence[str] = (),
        hooks: Hooks = _NO_HOOKS,
        **options: Unpack[Options],
    ) -> ReplyStream:
        tokens = self.encode(prompt) if isinstance(prompt, str) else prompt
        reply = Reply()
        pieces = self._pieces(tokens, reply.usage, options, hooks, no_progress, None)
        return ReplyStream(reply, read_plain(reply, pieces, StopStrings(stop)))

    def stream(
        self,
        messages: str | Sequence[Message],
        *,
        think: bool = True,
        tools: Sequence[Tool] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        schema: Mapping[str, Any] | None = None,
        stop: str | Sequence[str] = (),
        progress: Progress = no_progress,
        hooks: Hooks = _NO_HOOKS,
        **options: Unpack[Options],
    ) -> ReplyStream:
        """Answers a conversation, or a single user message, piece by piece."""
        prompt = self.files.encode_conversation(messages, tools, think)
        reply = Reply()
        offered, must_call = _offered(tools, tool_choice)
        guide = None
        if schema is not None or must_call or any(function.get("strict") for function in offered.values()):
            guide = self.grammars.guide(think, schema, offered, must_call)
        elif tools and not offered:  # they stay in the prompt, so that earlier turns can be reused
            options["logit_bias"] = {**(options.get("logit_bias") or {}), self.encode("<tool_call>")[0]: -100}
        one_call = not parallel_tool_calls or (not isinstance(tool_choice, str) and "function" in tool_choice)
        reader = ReplyReader(reply, think, tools if offered else (), stop, one_call)
        return ReplyStream(reply, reader.read(self._pieces(prompt, reply.usage, options, hooks, progress, guide)))

    def chat(self, messages: str | Sequence[Message], **settings: Any) -> Reply:
        """`stream`, run to its end."""
        stream = self.stream(messages, **settings)
        for _ in stream:
            pass
        return stream.reply

    def _pieces(
        self,
        prompt: Sequence[int],
        usage: Usage,
        options: Options,
        hooks: Hooks,
        progress: Progress,
        guide: Guide | None,
    ) -> Iterator[str]:
        ids = self.engine.checked(prompt, room=1)
        sampling = self.files.sampling.updated(**options)
        self.engine.sampler.check(sampling)
        extras = Extras(self.files.boundaries(ids), guide, hooks.on_logits, hooks.prompt_logits)

        def report(stage: str, done: int, total: int) -> None:
            hooks.check()
            progress(stage, done, total)

        def tokens() -> Iterator[int]:
            with closing(self.engine.generate(ids, sampling, self.files.stops, usage, report, extras)) as generated:
                for token in generated:
                    yield token
                    hooks.check()

        return self.files.vocabulary.decode(tokens())


def _offered(tools: Sequence[Tool], choice: str | Mapping[str, Any]) -> tuple[dict[str, Mapping[str, Any]], bool]:
    """The functions that may be called, and whether one must be."""
    known = functions(tools)
    choice = choice["type"] if isinstance(choice, Mapping) and choice.keys() == {"type"} else choice
    if choice in ("auto", "none"):
        return known if choice == "auto" else {}, False
    named = choice.get("function") if isinstance(choice, Mapping) else None
    name = named.get("name") if isinstance(named, Mapping) else None
    offered = {key: function for key, function in known.items() if choice == "required" or key == name}
    if not offered:
        raise LingEdgeError(
            'tool_choice must be "auto", "none", or, given tools, "required" or '
            '{"type": "function", "function": {"name": ...}} with the name of one of them.'
        )
    return offered, True
