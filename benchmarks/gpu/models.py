"""The rows of the GPU benchmark that run whole models, through the engine that `chat` uses."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ling_edge import host_memory
from ling_edge.engine.engine import Engine
from ling_edge.format.architecture import Architecture
from ling_edge.format.schemes import INT4, Scheme
from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.kernels.cuda.launching.tuning import Tuning
from ling_edge.kernels.interface import streams
from ling_edge.offload.plan import DoesNotFit, Memory, Plan, make_plan
from ling_edge.progress import no_progress
from ling_edge.quant.recipe import Recipe
from ling_edge.runtime.devices import free_gpu_bytes
from ling_edge.runtime.hardware import best_seconds
from ling_edge.runtime.self_check import check_kernels
from ling_edge.runtime.speed import timed_run, weight_bytes_per_token
from ling_edge.runtime.startup import build_engine
from tools.configs import Config, build_config
from tools.random_model import RandomModel

Figures = dict[str, Any]
CONTEXT = 32768 + 1024


@dataclass
class Bench:
    """Holds what the rows have in common: the machine, the sizes to measure at, and the figures so far."""

    device: torch.device
    bandwidth: float  # bytes a second from the GPU's own memory
    link: float  # and from pinned RAM
    hardware: dict[str, str] = field(default_factory=dict)
    rows: dict[str, Figures] = field(default_factory=dict)
    ram: int = field(default_factory=host_memory.available_ram)  # at the start: torch keeps and reuses what rows pin
    short_prompt: int = 512
    long_prompt: int = 8192
    prompts: tuple[int, ...] = (64, 512, 8192, 32768)  # of the resident rows
    turns: tuple[int, ...] = (64, 256)  # the short prompts of the offloaded rows
    batches: tuple[int, ...] = (2, 4, 8)  # sequences that decode together, after the first of the prompts
    every_share: bool = False  # whether those rows also decode at each fixed share of the CPU
    steps: int = 512  # that are timed, after half as many in which a cache warms up
    tuning: Tuning = field(default_factory=Tuning)

    def backend(self) -> CudaBackend:
        return CudaBackend(self.device, self.tuning)

    def seconds(self, work: Callable[[], object]) -> float:
        return best_seconds(work, self.device)

    def config(self, model: str) -> Config:
        return build_config(model)

    def plan(self, weights: RandomModel, gpu: float, ram: float) -> Plan:
        if gpu > free_gpu_bytes() and gpu != np.inf:
            raise DoesNotFit("The GPU has less free memory than this row's cap.")
        return make_plan(weights, Memory(int(min(gpu, free_gpu_bytes())), int(min(ram, self.ram))), CONTEXT)


def prefill_speed(engine: Engine, tokens: int) -> float:
    """Times the second of two runs, on different prompts."""
    timed_run(engine, tokens, 0, 2, no_progress)
    return timed_run(engine, tokens, 0, 3, no_progress).prefill_speed


def batched_speeds(bench: Bench, engine: Engine) -> Figures:
    """Times the decoding of all sequences together. A first, short run records their graphs."""
    figures = {}
    for sequences in bench.batches:
        if sequences <= engine.pool.slots:
            run = partial(timed_run, engine, bench.prompts[0], seed=1, progress=no_progress, sequences=sequences)
            if bench.device.type == "cuda":
                run(16)
            figures[f"decode_of_{sequences}_sequences"] = run(max(bench.steps // 2, 1)).decode_speed
    return figures


def resident(bench: Bench, model: str, experts: Scheme = INT4) -> Figures:
    """Times a model that has every expert on the GPU. Its dense scheme is the default for those experts."""
    recipe = Recipe(experts)
    config = bench.config(model)
    plan = bench.plan(RandomModel(config, recipe, "meta"), np.inf, np.inf)
    if not plan.resident:
        raise DoesNotFit(f"The GPU cannot hold all of {model}.")
    weights = RandomModel(config, recipe, bench.device.type)
    engine = build_engine(weights, bench.backend(), plan)
    engine.warm_up()
    figures: Figures = {"passed": True}
    if bench.device.type == "cuda":
        figures["passed"] = all(check.passed for check in check_kernels(engine, weights))
    steps = max(bench.steps // 2, 1)
    for prompt in bench.prompts:
        figures[f"prefill_{prompt}"] = prefill_speed(engine, prompt)
        figures[f"decode_{prompt}"] = timed_run(engine, prompt, steps, 1, no_progress).decode_speed
    figures |= batched_speeds(bench, engine)
    return figures | {
        "decode_limit": bench.bandwidth / weight_bytes_per_token(weights),
        "peak_gpu_bytes": peak_bytes(bench),
    }


def peak_bytes(bench: Bench) -> int:
    return torch.cuda.max_memory_reserved() if bench.device.type == "cuda" else 0


def baseline(bench: Bench) -> Figures:
    """Times transformers' own tiny in bf16, placed by accelerate."""
    from accelerate import dispatch_model
    from transformers import AutoModelForCausalLM

    from ling_edge.quant.evaluation.reference import transformers_config

    settings = {key: value for key, value in bench.config("tiny").items() if key != "auto_map"}
    config = transformers_config(SimpleNamespace(config=settings, architecture=Architecture.from_config(settings)))
    with bench.device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="grouped_mm")
    model = dispatch_model(model.eval(), {"": bench.device})
    steps = bench.steps // 16 + 1
    prompt = torch.randint(1000, (1, bench.short_prompt), device=bench.device)

    def seconds(tokens: int) -> float:
        started = time.perf_counter()
        model.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=tokens, max_new_tokens=tokens)
        streams(bench.device).synchronize()
        return time.perf_counter() - started

    seconds(2)  # a warm-up
    first = seconds(1)
    whole = seconds(1 + steps)
    return {"decode": steps / (whole - first), "short_prefill": bench.short_prompt / first}
