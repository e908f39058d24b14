"""A loaded model as programs see it."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import torch
from torch import Tensor

from ling_edge.chat import calls
from ling_edge.chat.events import Arguments, CallEnd, CallStart, Event, Finish, Reasoning, Text
from ling_edge.chat.files import ChatFiles
from ling_edge.chat.lark import ReplyForm
from ling_edge.chat.messages import functions
from ling_edge.chat.reply import Delta, Reply, ReplyReader, read_plain, stop_strings
from ling_edge.chat.settings import ChatSettings
from ling_edge.chat.template import Message, Tool
from ling_edge.engine.decoder import LogitsCallback
from ling_edge.engine.engine import Engine, Extras
from ling_edge.engine.sampling import Options, Sampling
from ling_edge.errors import LingEdgeError
from ling_edge.format.folder import ModelFolder
from ling_edge.kernels.interface import LOGIT_ROWS
from ling_edge.progress import Progress, no_progress

if TYPE_CHECKING:
    from ling_edge.chat.grammar import GrammarGuide, Grammars


class Hooks(NamedTuple):
    """Hooks are the callbacks through which a server follows a generation."""

    check: Callable[[], object] = lambda: None  # called before each chunk of the prompt and each token; it may raise
    on_logits: LogitsCallback | None = None
    prompt_logits: bool = False  # whether `on_logits` is also shown the prompt's


_NO_HOOKS = Hooks()


class Prompt(NamedTuple):
    """A prompt is checked and encoded input, from which any number of replies can be started."""

    tokens: list[int]
    read: Callable[[Reply, Iterator[str]], Iterator[Delta]]  # parses the text of a reply
    guide: "GrammarGuide | None" = None  # each reply takes a copy
    banned_token: int | None = None
    cache_salt: str = ""


class ReplyStream:
    """A stream yields the deltas of one reply. `reply` holds what has arrived so far."""

    def __init__(self, reply: Reply, deltas: Iterator[Delta]) -> None:
        self.reply = reply
        self._deltas = deltas

    def __iter__(self) -> Iterator[Delta]:
        return self._deltas

    def events(self) -> Iterator[Event]:
        for kind, text in self._deltas:
            yield Reasoning(text) if kind == "reasoning" else Text(text)
        for call in self.reply.tool_calls:
            yield CallStart(call["function"]["name"])
            yield Arguments(json.dumps(call["function"]["arguments"], ensure_ascii=False))
            yield CallEnd()
        if self.reply.usage.finish == "length":
            yield Finish("length")
        else:
            yield Finish("tool_calls" if self.reply.tool_calls else "stop")


class Model:
    """A model answers conversations and continues text.

    It runs one generation at a time, from one thread. Any thread may make a prompt or a stream, which checks its input.
    """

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
        """Returns the scores for whatever follows each token, as float32 [tokens, vocabulary] on the CPU."""
        chunks = self.engine.logits(token_ids)
        out = torch.empty(len(token_ids), self.folder.architecture.vocabulary)
        for rows, chunk in zip(out.split(LOGIT_ROWS), chunks, strict=True):
            rows.copy_(chunk)
        return out

    def generate(
        self, prompt: str | Sequence[int], *, stop: str | Sequence[str] = (), **options: Unpack[Options]
    ) -> Iterator[str]:
        """Continues raw text or token ids, with no chat template, and yields text as it is written."""
        stream = self.start(self.text_prompt(prompt, stop), options)
        return (delta.text for delta in stream)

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
        settings = ChatSettings(think, None, tools, tool_choice, parallel_tool_calls, schema, stop)
        prompt = self.chat_prompt(messages, settings)
        return self.start(prompt, options, hooks, progress)

    def chat(self, messages: str | Sequence[Message], **settings: Any) -> Reply:
        """Runs `stream` to its end, and returns the reply."""
        stream = self.stream(messages, **settings)
        for _ in stream:
            pass
        return stream.reply

    def text_prompt(self, text: str | Sequence[int], stop: str | Sequence[str], cache_salt: str = "") -> Prompt:
        """Prepares raw text or token ids for `start`."""
        stops = stop_strings(stop)
        tokens = self.encode(text) if isinstance(text, str) else text
        tokens = self.engine.checked(tokens, room=1)
        return Prompt(tokens, lambda reply, pieces: read_plain(reply, pieces, stops), cache_salt=cache_salt)

    def chat_prompt(self, messages: str | Sequence[Message], settings: ChatSettings) -> Prompt:
        """Prepares a conversation for `start`."""
        think, tools, tool_choice, schema = settings.think, settings.tools, settings.tool_choice, settings.schema
        stops = stop_strings(settings.stop)
        tokens = self.engine.checked(self.files.encode_conversation(messages, tools, think), room=1)
        offered, must_call = _offered(tools, tool_choice)
        names_a_function = not isinstance(tool_choice, str) and "function" in tool_choice
        one_call = names_a_function or not settings.parallel_tool_calls
        callable_tools = tools if offered else ()

        def read(reply: Reply, pieces: Iterator[str]) -> Iterator[Delta]:
            return ReplyReader(reply, think, callable_tools, stops, one_call).read(pieces)

        if schema is not None or must_call or any(function.get("strict") for function in offered):
            guide = self.grammars.guide(ReplyForm(think, schema, offered, must_call))
            return Prompt(tokens, read, guide, cache_salt=settings.cache_salt)
        if tools and not offered:  # the tools stay in the prompt, so that earlier turns can be reused
            return Prompt(tokens, read, banned_token=self.encode(calls.OPEN)[0], cache_salt=settings.cache_salt)
        return Prompt(tokens, read, cache_salt=settings.cache_salt)

    def checked_sampling(self, options: Options) -> Sampling:
        """Returns the checkpoint's sampling settings, updated by the options."""
        sampling = self.files.sampling.updated(**options)
        self.engine.sampler.check(sampling)
        return sampling

    def start(
        self, prompt: Prompt, options: Options, hooks: Hooks = _NO_HOOKS, progress: Progress = no_progress
    ) -> ReplyStream:
        """Returns a reply to the prompt. The model runs only as the reply's deltas are taken."""
        sampling = self.checked_sampling(options)
        if prompt.banned_token is not None:
            sampling = sampling.updated(logit_bias={**sampling.logit_bias, prompt.banned_token: -100})
        guide = prompt.guide.copy() if prompt.guide else None
        extras = Extras(self.files.boundaries(prompt.tokens), guide, hooks.on_logits, hooks.prompt_logits)
        extras = extras._replace(cache_salt=prompt.cache_salt)
        reply = Reply()

        def report(stage: str, done: int, total: int) -> None:
            hooks.check()
            progress(stage, done, total)

        def tokens() -> Iterator[int]:
            generated = self.engine.generate(prompt.tokens, sampling, self.files.stops, reply.usage, report, extras)
            with closing(generated):
                for token in generated:
                    yield token
                    hooks.check()

        return ReplyStream(reply, prompt.read(reply, self.files.vocabulary.decode(tokens())))


def _offered(tools: Sequence[Tool], choice: str | Mapping[str, Any]) -> tuple[list[Mapping[str, Any]], bool]:
    """Returns the functions that may be called, and whether one must be."""
    known = functions(tools)
    if isinstance(choice, Mapping) and choice.keys() == {"type"}:
        choice = choice["type"]
    if choice == "none":
        return [], False
    if choice == "auto":
        return list(known.values()), False
    if choice == "required" and known:
        return list(known.values()), True
    match choice:
        case {"function": {"name": str(name)}} if name in known:
            return [known[name]], True
    raise LingEdgeError(
        'tool_choice must be "auto", "none", or, given tools, "required" or '
        '{"type": "function", "function": {"name": ...}} with the name of one of them.'
    )
