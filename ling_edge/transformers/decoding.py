"""The two ways in which `generate` gets the next tokens of a batch. Both run the engine's batched decode passes."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ling_edge.chat.model import Model
from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Extras, Usage
from ling_edge.errors import LingEdgeError

ENGINE_PROCESSORS = {
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
}
"""The engine's sampler does what these do. It has min-p too, but applies it before top-p, and transformers after."""


class Step(NamedTuple):
    """A step holds the next token of each row that has one, and the batch's logits and scores if they were computed."""

    tokens: dict[int, int]
    logits: Tensor | None = None
    scores: Tensor | None = None


class EngineDraws:
    """The engine draws the tokens, ahead of the caller, with its drafts and without scoring the whole vocabulary."""

    def __init__(
        self, model: Model, prompts: list[list[int]], width: int, config: GenerationConfig, stops: Collection[int]
    ) -> None:
        """`width` is the padded length of the prompts, from which transformers counts its lengths."""
        engine = model.engine
        is_greedy = not config.do_sample or config.top_p == 0  # a top-p of 0 leaves only the likeliest token
        temperature = 1 if config.temperature is None else config.temperature
        sampling = Sampling(
            temperature=0 if is_greedy else temperature,
            top_k=config.top_k or 0,
            top_p=config.top_p or 1,
            repetition_penalty=config.repetition_penalty or 1,
            max_tokens=config.max_length - width,
        )
        extras = Extras(inexact=True)
        if len(prompts) > engine.scheduler.parallel:  # rows that waited for each other would swap slots at every step
            extras = extras._replace(lead=math.inf)
        least_tokens = (config.min_length or 0) - width
        # Seeds come from torch's generator, so that `set_seed` and `torch.manual_seed` make a reply repeatable.
        seeds = torch.randint(1 << 62, (len(prompts),)).tolist()
        self._usages = [Usage() for _ in prompts]
        self._replies = {}
        for row, prompt in enumerate(prompts):
            guide = _LeastLength(least_tokens, stops, len(engine.bias)) if least_tokens > 0 else None
            self._replies[row] = engine.generate(
                prompt,
                sampling.updated(seed=seeds[row]),
                stops,
                self._usages[row],
                extras=extras._replace(boundaries=model.files.boundaries(prompt), guide=guide),
            )

    def step(self, _sequences: Tensor, rows: list[int]) -> Step:
        """Returns the next tokens of those rows, and ends the others."""
        for row in self._replies.keys() - rows:
            self._replies.pop(row).close()
        tokens = {}
        for row in rows:
            token = next(self._replies[row], None)
            if token is None:
                token = self._usages[row].stop_token
            if token is not None:
                tokens[row] = token
        return Step(tokens)

    def close(self) -> None:
        for reply in self._replies.values():
            reply.close()


class _LeastLength:
    """This guide forbids the stop tokens until a reply is long enough."""

    def __init__(self, tokens: int, stops: Collection[int], vocabulary: int) -> None:
        self._missing = tokens
        self._mask = torch.isin(torch.arange(vocabulary), torch.tensor(list(stops), dtype=torch.int64))

    def forbidden(self) -> Tensor | None:
        return self._mask if self._missing > 0 else None

    def accept(self, token: int) -> None:
        self._missing -= 1


class ProcessedDraws:
    """The engine waits after each pass, while transformers' logits processors choose the tokens from its logits."""

    def __init__(
        self,
        engine: Engine,
        prompts: list[list[int]],
        width: int,
        config: GenerationConfig,
        processors: LogitsProcessorList,
    ) -> None:
        _check_room(engine, len(prompts))
        self._config = config
        self._processors = processors
        self._bias = engine.call(engine.bias.cpu)
        self._stepper = engine.stepper(prompts, config.max_length - width)
        self._last_tokens: dict[int, int] | None = None

    def step(self, sequences: Tensor, rows: list[int]) -> Step:
        """Returns the next tokens of those rows, and ends the others."""
        if self._last_tokens is not None:
            self._stepper.advance({row: self._last_tokens[row] for row in rows})
        scored_rows = self._stepper.wait()
        logits = self._stepper.logits
        scores, tokens = self._choose(sequences, logits + self._bias)
        self._last_tokens = {row: int(tokens[row]) for row in scored_rows}
        return Step(self._last_tokens, logits.clone(), scores)

    def close(self) -> None:
        self._stepper.close()

    def _choose(self, sequences: Any, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the processed scores, and a token for each row."""
        if not self._config.do_sample:
            scores = self._processors(sequences, scores)
            return scores, scores.argmax(-1)
        before, top_k, after = _split_at_top_k(self._processors)
        scores = before(sequences, scores)
        if top_k is None:
            return scores, torch.multinomial(scores.softmax(-1), 1)[:, 0]
        best, candidates = scores.topk(min(top_k, scores.shape[1]))
        best = after(sequences, best)
        tokens = candidates.gather(1, torch.multinomial(best.softmax(-1), 1))[:, 0]
        return torch.full_like(scores, -torch.inf).scatter_(1, candidates, best), tokens


def _split_at_top_k(processors: LogitsProcessorList) -> tuple[LogitsProcessorList, int | None, LogitsProcessorList]:
    """Splits off a top-k filter and the filters after it, if they need only the best scores.

    Top-p sorts whatever it is given, and over Ling's vocabulary that takes a large part of a decode step's time.
    """
    end = len(processors)
    while end and type(processors[end - 1]) in (TopPLogitsWarper, MinPLogitsWarper):
        end -= 1
    top_k = processors[end - 1] if end else None
    if type(top_k) is TopKLogitsWarper and top_k.filter_value == -math.inf:
        return LogitsProcessorList(processors[: end - 1]), top_k.top_k, LogitsProcessorList(processors[end:])
    return processors, None, LogitsProcessorList()


def _check_room(engine: Engine, rows: int) -> None:
    """Rows beyond the engine's slots wait in the prefix cache. On a CPU, one that it dropped would be read again."""
    if not engine.pool.on_host or rows <= engine.scheduler.parallel:
        return
    row_bytes = 2 * engine.pool.states[0].nbytes  # its latest state, and the one before
    budget = engine.scheduler.memory.prefix_cache.budget
    if rows * row_bytes > budget:
        most = max(int(budget // row_bytes), engine.scheduler.parallel)
        raise LingEdgeError(
            f"A batch with logits processors or scores can have {most} rows here, and this one has {rows}. "
            "Use a smaller batch, or load the model with a larger snapshot_memory."
        )
