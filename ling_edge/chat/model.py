"""A loaded model as programs see it."""

from collections.abc import Iterator, Sequence
from typing import TypedDict, Unpack

import torch
from torch import Tensor

from ling_edge.chat.files import ChatFiles
from ling_edge.chat.reply import Delta, Reply, ReplyReader
from ling_edge.chat.template import Message, Tool
from ling_edge.engine.engine import Engine, Usage
from ling_edge.format.folder import ModelFolder
from ling_edge.kernels.interface import LOGIT_ROWS
from ling_edge.progress import Progress, no_progress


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

    def __init__(self, folder: ModelFolder, files: ChatFiles, engine: Engine) -> None:
        self.folder, self.files, self.engine = folder, files, engine
        self.device, self.context = engine.model.backend.device.type, engine.context
        engine.sampler.bias[files.vocabulary.size :] = -torch.inf  # the head has rows that no token stands for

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
        tokens = self.engine.generate(prompt, self.files.sampling.updated(**options), self.files.stops, usage, progress)
        return self.files.vocabulary.decode(tokens)
