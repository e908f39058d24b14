"""Measures a loaded model's speed, beside the memory bandwidth that bounds its decode."""

import sys
import time
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch import Tensor

from ling_edge.engine.engine import Engine, Usage
from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.errors import LingEdgeError
from ling_edge.format.tensors import Kind
from ling_edge.format.weights import Weights
from ling_edge.progress import Progress, no_progress, single_step

_WARM_UP_TOKENS = 512  # enough to touch nearly every expert's pages
_PROBE_BYTES = 1 << 30  # far more than any cache


@dataclass(frozen=True)
class Speed:
    device: str
    prompt_tokens: int
    new_tokens: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    peak_ram_bytes: int  # with the mapped weights that were read
    peak_gpu_bytes: int
    weight_bytes_per_token: int
    decode_bytes_per_second: float
    memory_bytes_per_second: float


def weight_bytes_per_token(weights: Weights) -> int:
    """Every matrix once, but only the experts that a token is routed to."""
    return sum(
        weights.record_layout(name).used_bytes * weights.architecture.experts_per_token
        if weights.stored[name].kind is Kind.EXPERTS
        else weights.tensors[name].nbytes
        for name in weights.running_tensors()
    )


def peak_ram_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second: the best of several sums over a large buffer."""
    buffer, best = torch.ones(_PROBE_BYTES // 4, device=device), float("inf")
    repeats = 10 if device.type == "cuda" else 1  # a GPU's sum is over before its launch is paid for
    for _ in range(5):
        started = time.perf_counter()
        torch.stack([buffer.sum() for _ in range(repeats)]).cpu()
        best = min(best, time.perf_counter() - started)
    return repeats * _PROBE_BYTES / best


def timed_run(engine: Engine, bias: Tensor, prompt_tokens: int, steps: int, seed: int, progress: Progress) -> Usage:
    """Random prompts, sampled replies and no stop token: a greedy loop would reuse a few experts and flatter."""
    prompt = np.random.default_rng(seed).choice(bias.isfinite().nonzero()[:, 0].cpu().numpy(), prompt_tokens).tolist()
    usage, sampler = Usage(), Sampler(Sampling(temperature=1.0, seed=seed, max_tokens=steps + 1), bias)
    for done, _ in enumerate(engine.generate(prompt, sampler, (), usage, progress)):
        progress("Decoding", done, steps)
    return usage


def measure(
    engine: Engine, weights: Weights, bias: Tensor, prompt_tokens: int, new_tokens: int, progress: Progress
) -> Speed:
    device, context = engine.model.backend.device, weights.architecture.context
    if prompt_tokens + new_tokens >= context:
        raise LingEdgeError(
            f"{prompt_tokens:,} prompt tokens and {new_tokens:,} new ones do not fit the model's context of "
            f"{context:,}. Ask for fewer."
        )
    with single_step(progress, "Warming up"):
        timed_run(engine, bias, min(_WARM_UP_TOKENS, context // 2), 4, 0, no_progress)
    usage, traffic = timed_run(engine, bias, prompt_tokens, new_tokens, 1, progress), weight_bytes_per_token(weights)
    return Speed(
        device=torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"CPU, {torch.get_num_threads()} threads",
        prompt_tokens=prompt_tokens,
        new_tokens=usage.decode_steps,
        prefill_tokens_per_second=usage.prefill_speed,
        decode_tokens_per_second=usage.decode_speed,
        peak_ram_bytes=peak_ram_bytes(),
        peak_gpu_bytes=torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0,
        weight_bytes_per_token=traffic,
        decode_bytes_per_second=traffic * usage.decode_speed,
        memory_bytes_per_second=read_bandwidth(device),
    )
