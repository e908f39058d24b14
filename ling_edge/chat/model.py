"""A loaded model as programs see it."""

from collections.abc import Iterator, Sequence
from typing import TypedDict, Unpack

import torch
from torch import Tensor

from ling_edge.chat.files import ChatFiles
from ling_edge.chat.reply import Delta, Reply, ReplyReader
from ling_edge.chat.template import Message, Tool
from ling_edge.engine.engine import LOGIT_ROWS, Engine, Usage
from ling_edge.engine.sampling import Sampler
from ling_edge.format.folder import ModelFolder
from ling_edge.kernels.interface import Backend
from ling_edge.model.ling import Ling
from ling_edge.progress import COMPILING, Progress, no_progress, single_step


class Options(TypedDict, total=False):
    """Those left out, or None, take the checkpoint's defaults."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None


class ReplyStream:
    """Iterate over it for the deltas. `reply` holds what has arrived so far."""

    def __init__(self, reply: Reply, deltas: Iterator[Delta]) -> None:
        self.reply, self._deltas = reply, deltas

    def __iter__(self) -> Iterator[Delta]:
        return self._deltas


class Model:
    """It runs one generation at a time, from one thread."""

    def __init__(self, folder: ModelFolder, backend: Backend, progress: Progress = no_progress) -> None:
        self.folder = folder
        self.files = ChatFiles(folder.path, folder.config)
        self.engine = Engine(Ling(folder, backend, progress))
        with single_step(progress, COMPILING):
            self.engine.warm_up()
        self.device = backend.device.type
        self.token_bias = torch.zeros(folder.architecture.vocabulary, device=backend.device)
        self.token_bias[self.files.vocabulary.size :] = -torch.inf  # the head has rows that no token stands for

    def encode(self, text: str) -> list[int]:
        return self.files.vocabulary.encode(text)

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """float32 [tokens, vocabulary], on the CPU: the scores for whatever follows each token."""
        chunks = self.engine.logits(token_ids)
        out = torch.empty(len(token_ids), self.folder.architecture.vocabulary)
        for rows, chunk in zip(out.split(LOGIT_ROWS), chunks, strict=True):
            rows.copy_(chunk)
        return out

    def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Iterator[str]:
        """Continues raw text or token ids, with no chat template, and yields text as it is written."""
        tokens = self.encode(prompt) if isinstance(prompt, str) else prompt
        return filter(None, self._pieces(tokens, Usage(), no_progress, options))

    def stream(
        self,
        messages: str | Sequence[Message],
        *,
        think: bool = True,
        tools: Sequence[Tool] = (),
        progress: Progress = no_progress,
        **options: Unpack[Options],
    ) -> ReplyStream:
        """Answers a conversation, or a single user message, piece by piece."""
        prompt, reply = self.files.encode_conversation(messages, tools, think), Reply()
        pieces = self._pieces(prompt, reply.usage, progress, options)
        return ReplyStream(reply, ReplyReader(reply, think, tools).read(pieces))

    def chat(
        self,
        messages: str | Sequence[Message],
        *,
        think: bool = True,
        tools: Sequence[Tool] = (),
        **options: Unpack[Options],
    ) -> Reply:
        """`stream`, run to its end."""
        stream = self.stream(messages, think=think, tools=tools, **options)
        for _ in stream:
            pass
        return stream.reply

    def _pieces(self, prompt: Sequence[int], usage: Usage, progress: Progress, options: Options) -> Iterator[str]:
        sampler = Sampler(self.files.sampling.updated(**options), self.token_bias)
        tokens = self.engine.generate(prompt, sampler, self.files.stops, usage, progress)
        return self.files.vocabulary.decode(tokens)
