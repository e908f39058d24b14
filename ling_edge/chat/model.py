"""A loaded model as programs see it."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Unpack, overload

import torch
from torch import Tensor

from ling_edge.chat.batching import started_ahead
from ling_edge.chat.files import ChatFiles
from ling_edge.chat.grammars.compiler import Grammars
from ling_edge.chat.grammars.guide import prepare_guides
from ling_edge.chat.history import EncodedConversation, History
from ling_edge.chat.parsing.form import ReplyForm, reply_form
from ling_edge.chat.parsing.parser import ReplyParser
from ling_edge.chat.parsing.stops import stop_strings
from ling_edge.chat.parsing.tags import Tag, tag_tokens
from ling_edge.chat.reply import Reply, ReplyStream, chat_events, text_events
from ling_edge.chat.settings import ChatSettings
from ling_edge.chat.template import Message, Tool
from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Guide, Options, Sampling
from ling_edge.engine.sequence import Extras, LogitsCallback
from ling_edge.format.folder import ModelFolder
from ling_edge.kernels.interface import LOGIT_ROWS
from ling_edge.progress import Progress, no_progress

_LIST_WINDOW = 64  # conversations of a list that the engine knows of at a time
_REASONING_SHARE = 0.75  # of the tokens that a reply may take, the most that a budget gives to its reasoning


class Hooks(NamedTuple):
    """Hooks are the callbacks through which a server follows a generation."""

    check: Callable[[], object] = lambda: None  # called while the prompt is read and after each token; it may raise
    on_logits: LogitsCallback | None = None
    prompt_logits: bool = False  # whether `on_logits` is also shown the prompt's
    eager: bool = False  # whether it starts at once and runs to its end, however slowly it is read


_NO_HOOKS = Hooks()


class Chat(NamedTuple):
    """This is what a reply needs to know about the conversation that it answers."""

    conversation: EncodedConversation
    settings: ChatSettings
    form: ReplyForm
    new_guide: Callable[[ReplyForm], Guide] | None


class Prompt(NamedTuple):
    """A prompt is checked and encoded input, from which any number of replies can be started."""

    tokens: list[int]
    stop: list[str]
    cache_salt: str
    chat: Chat | None = None  # None for raw text


class Model:
    """A model answers conversations and continues text.

    Any thread may use it, and generations that overlap run as a batch.
    """

    def __init__(self, folder: ModelFolder, files: ChatFiles, engine: Engine) -> None:
        self.folder = folder
        self.files = files
        self.engine = engine
        self.device = engine.model.backend.device.type
        self.context = engine.context
        self.history = History(files, engine.context)
        self.grammars = Grammars(files, folder.architecture.vocabulary)
        self._tags = tag_tokens(files.vocabulary.tokenizer)
        engine.bias[files.vocabulary.size :] = -torch.inf  # the head has rows that no token stands for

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
        reasoning_budget: int | None = None,
        tools: Sequence[Tool] = (),
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        schema: Mapping[str, Any] | None = None,
        stop: str | Sequence[str] = (),
        cache_salt: str = "",
        progress: Progress = no_progress,
        hooks: Hooks = _NO_HOOKS,
        **options: Unpack[Options],
    ) -> ReplyStream:
        """Answers a conversation, or a single user message, piece by piece."""
        settings = ChatSettings(
            think=think,
            reasoning_budget=reasoning_budget,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            schema=schema,
            stop=stop,
            cache_salt=cache_salt,
        )
        return self.start(self.chat_prompt(messages, settings), options, hooks, progress)

    @overload
    def chat(self, messages: str | Sequence[Message], **settings: Any) -> Reply: ...

    @overload
    def chat(self, messages: Sequence[Sequence[Message]], **settings: Any) -> list[Reply]: ...

    def chat(self, messages: Any, **settings: Any) -> Reply | list[Reply]:
        """Runs `stream` to its end, and returns the reply. A list of conversations gets a list of replies."""
        is_list = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        if not is_list:
            return self.stream(messages, **settings).whole()
        hooks = settings.pop("hooks", _NO_HOOKS)
        for conversation in messages:  # so that a fault in the last one costs no time
            self.stream(conversation, **settings)
        streams = (self.stream(each, hooks=hooks._replace(eager=True), **settings) for each in messages)
        return [stream.whole() for stream in started_ahead(streams, _LIST_WINDOW)]

    def text_prompt(self, text: str | Sequence[int], stop: str | Sequence[str], cache_salt: str = "") -> Prompt:
        """Prepares raw text or token ids for `start`."""
        tokens = self.encode(text) if isinstance(text, str) else text
        return Prompt(self.engine.checked(tokens, room=1), stop_strings(stop), cache_salt)

    def chat_prompt(self, messages: str | Sequence[Message], settings: ChatSettings) -> Prompt:
        """Prepares a conversation for `start`."""
        stop = stop_strings(settings.stop)
        form = reply_form(settings)
        conversation = self.history.encode(messages, settings)
        tokens = self.engine.checked(conversation.tokens, room=1)
        begun = conversation.begun
        if (think_end := self._tags.get(Tag.THINK_END)) in begun:
            begun = begun[begun.index(think_end) + 1 :]
        form = replace(form, reasoning_open=conversation.reasoning_open, begun=begun)
        new_guide = prepare_guides(self.grammars, form) if form.needs_guide else None
        return Prompt(tokens, stop, settings.cache_salt, Chat(conversation, settings, form, new_guide))

    def checked_sampling(self, options: Options) -> Sampling:
        """Returns the checkpoint's sampling settings, updated by the options."""
        sampling = self.files.sampling.updated(**options)
        self.engine.check(sampling)
        return sampling

    def start(
        self, prompt: Prompt, options: Options, hooks: Hooks = _NO_HOOKS, progress: Progress = no_progress
    ) -> ReplyStream:
        """Returns a reply to the prompt. Unless it is eager, the model runs only as its deltas or events are taken."""
        sampling = self.checked_sampling(options)
        reply = Reply()

        def report(stage: str, done: int, total: int) -> None:
            hooks.check()
            progress(stage, done, total)

        def generate(sampling: Sampling, guide: Guide | None) -> Generator[int]:
            boundaries = self.files.boundaries(prompt.tokens)
            extras = Extras(boundaries, guide, hooks.on_logits, hooks.prompt_logits, cache_salt=prompt.cache_salt)
            if hooks.eager:
                extras = extras._replace(lead=math.inf)
            stops = self.files.stops
            start = partial(self.engine.generate, prompt.tokens, sampling, stops, reply.usage, report, extras)
            return follow(start, start() if hooks.eager else None)

        def follow(start: Callable[[], Generator[int]], started: Generator[int] | None) -> Generator[int]:
            with closing(started or start()) as generated:
                for token in generated:
                    yield token
                    hooks.check()

        chat = prompt.chat
        if chat is None:
            tokens = generate(sampling, None)
            return ReplyStream(reply, text_events(self.files.vocabulary, tokens, prompt.stop, reply.usage))
        room = min(sampling.max_tokens, self.context - len(prompt.tokens))
        form = chat.form.with_reasoning_at_most(int(_REASONING_SHARE * room))
        if chat.settings.tools and not form.tools:  # they stay in the prompt, so that earlier turns can be reused
            sampling = sampling.updated(logit_bias={**sampling.logit_bias, self._tags[Tag.CALL]: -100})
        tokens = generate(sampling, chat.new_guide(form) if chat.new_guide else None)
        parser = ReplyParser(self.files.vocabulary.tokenizer, form, prompt.stop)

        def remember(written: list[int]) -> None:
            self.history.remember(chat.conversation, chat.settings, reply.message, written)

        return ReplyStream(reply, chat_events(parser, tokens, reply, remember))
