"""Measures a loaded model's speed, beside the memory bandwidth that bounds its decode."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import psutil
import torch

from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Extras, Usage
from ling_edge.errors import LingEdgeError
from ling_edge.format.head import has_coarse_form
from ling_edge.format.tensors import Kind, expert_tensors
from ling_edge.format.weights import Weights
from ling_edge.model.ling import Ling
from ling_edge.model.pool import pages_for
from ling_edge.progress import Progress, no_progress, single_step
from ling_edge.runtime.hardware import read_bandwidth

_WARM_UP_TOKENS = 512  # enough to touch nearly every expert's pages
_RESCORED = 0.06  # the share of a trained head that the shortlist scores exactly


@dataclass(frozen=True)
class Speed:
    """This is what `ling-edge bench` measures. The field names are its JSON keys."""

    device: str
    prompt_tokens: int
    new_tokens: int
    sequences: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float  # of all sequences together
    peak_ram_bytes: int  # with the mapped weights that were read
    peak_gpu_bytes: int
    weight_bytes_per_token: int  # of one sequence alone
    head_share_read: float
    decode_bytes_per_second: float  # in a batch, without the experts that only the other sequences read
    memory_bytes_per_second: float


def routed_bytes_per_token(weights: Weights) -> int:
    one_in_each_layer = (
        weights.record_layout(name).used_bytes for name in expert_tensors(weights.architecture).values()
    )
    return weights.architecture.experts_per_token * sum(one_in_each_layer)


def weight_bytes_per_token(weights: Weights, head_share: float = 1.0) -> int:
    """Counts every matrix once, but only the experts that a token is routed to, and that share of the head."""
    dense = (name for name in weights.running_tensors() if weights.stored[name].kind is not Kind.EXPERTS)
    spared = round((1 - head_share) * weights.size("head"))
    return sum(map(weights.size, dense)) - spared + routed_bytes_per_token(weights)


def expected_bytes_per_token(weights: Weights) -> int:
    """Returns the bytes that a token reads on a CPU, whose shortlist scores the head from 4 bits a weight."""
    head = weights.schemes["head"]
    head_share = 1.0
    if has_coarse_form(head):
        head_share = 1 - (head.bits - 4) / head.bits_per_weight + _RESCORED
    return weight_bytes_per_token(weights, head_share)


def head_share_read(model: Ling) -> float:
    """Returns the mean share of the head's bytes that a token has read so far. A CPU's shortlist brings it under 1."""
    shortlist = getattr(model.backend, "shortlists", {}).get(model.head)
    return shortlist.share_read() if shortlist else 1.0


def peak_ram_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def timed_run(
    engine: Engine, prompt_tokens: int, steps: int, seed: int, progress: Progress, sequences: int = 1
) -> Usage:
    """Times sampled replies to random prompts, without drafts, and returns the usage of them all together.

    Greedy replies would loop over a few cached experts. All prompts are read first, so the replies make one batch.
    """
    allowed = engine.bias.isfinite().nonzero()[:, 0].cpu().numpy()
    prompts = np.random.default_rng(seed).choice(allowed, (sequences, prompt_tokens)).tolist()
    extras = Extras(inexact=True, lead=math.inf)
    usages = [Usage() for _ in prompts]
    total = Usage(prompt_tokens=sequences * prompt_tokens, decode_steps=sequences * steps)

    def start(number: int, tokens: int) -> Iterator[int]:
        sampling = Sampling(temperature=1.0, seed=seed + number, max_tokens=tokens)
        return engine.generate(prompts[number], sampling, (), usages[number], progress, extras)

    engine.forget()  # a longer prompt of the same seed begins alike
    prefix_cache = engine.scheduler.memory.prefix_cache
    usual = engine.decoder.drafter, prefix_cache.budget
    engine.decoder.drafter = None
    prefix_cache.budget = math.inf
    try:
        for number, usage in enumerate(usages):
            list(start(number, 1))
            total.prefill_seconds += usage.prefill_seconds
        if not steps:
            return total
        replies = engine.call(lambda: [start(number, steps + 1) for number in range(sequences)])
        for done, _ in enumerate(zip(*replies, strict=True)):
            progress("Decoding", done, steps)
    finally:
        engine.decoder.drafter, prefix_cache.budget = usual
    firsts = [usage.queue_seconds + usage.prefill_seconds for usage in usages]
    lasts = [first + usage.decode_seconds for first, usage in zip(firsts, usages, strict=True)]
    total.decode_seconds = max(lasts) - min(firsts)
    return total


def measure(
    engine: Engine, weights: Weights, prompt_tokens: int, new_tokens: int, progress: Progress, sequences: int = 1
) -> Speed:
    device = engine.model.backend.device
    context = engine.context
    if prompt_tokens + new_tokens >= context:
        raise LingEdgeError(
            f"{prompt_tokens:,} prompt tokens and {new_tokens:,} new ones do not fit the model's context of "
            f"{context:,}. Ask for fewer."
        )
    fitting = min(engine.pool.slots, engine.pool.pages // (pages_for(prompt_tokens + new_tokens + 1) + 2) or 1)
    if sequences > fitting:
        raise LingEdgeError(f"The memory holds {fitting} such sequences at once. Lower --parallel, or the tokens.")
    with single_step(progress, "Warming up"):
        timed_run(engine, min(_WARM_UP_TOKENS, context // 2), 4, 0, no_progress)
        if sequences > 1:  # which records the batch's passes
            timed_run(engine, 1, min(16, new_tokens), 0, no_progress, sequences)
    usage = timed_run(engine, prompt_tokens, new_tokens, 1, progress, sequences)
    head_share = head_share_read(engine.model)
    bytes_read = weight_bytes_per_token(weights, head_share)
    on_gpu = device.type == "cuda"
    return Speed(
        device=torch.cuda.get_device_name(device) if on_gpu else f"CPU, {torch.get_num_threads()} threads",
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        sequences=sequences,
        prefill_tokens_per_second=usage.prefill_speed,
        decode_tokens_per_second=usage.decode_speed,
        peak_ram_bytes=peak_ram_bytes(),
        peak_gpu_bytes=torch.cuda.max_memory_reserved(device) if on_gpu else 0,
        weight_bytes_per_token=bytes_read,
        head_share_read=head_share,
        decode_bytes_per_second=bytes_read * usage.decode_speed / sequences,
        memory_bytes_per_second=read_bandwidth(device),
    )
