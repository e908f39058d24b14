"""The rows of the GPU benchmark that run whole models, through the engine that `chat` uses."""

import time
from dataclasses import dataclass, field
from itertools import cycle
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ling_edge import host_memory
from ling_edge.engine.engine import Engine, Usage
from ling_edge.engine.sampling import Sampling
from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import Architecture
from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.kernels.interface import Routes, streams
from ling_edge.offload.plan import Memory, Plan, make_plan
from ling_edge.progress import no_progress
from ling_edge.quant.recipe import Recipe
from ling_edge.runtime.devices import free_gpu_bytes
from ling_edge.runtime.self_check import check_kernels
from ling_edge.runtime.speed import timed_run, weight_bytes_per_token
from ling_edge.runtime.startup import build_engine
from tools.cache_twin import CacheTwin
from tools.configs import Config, build_config
from tools.random_model import RandomModel
from tools.routes import draw_routes

Figures = dict[str, Any]
CONTEXT = 32768 + 1024
SEED = 11  # of the routes; the cache's policy was fitted on others


@dataclass
class Bench:
    device: torch.device
    bandwidth: float
    link: float
    hardware: dict[str, str] = field(default_factory=dict)
    rows: dict[str, Figures] = field(default_factory=dict)
    ram: int = field(default_factory=host_memory.available_ram)  # at the start: torch keeps and reuses what rows pin
    short_prompt: int = 512
    long_prompt: int = 8192
    prompts: tuple[int, ...] = (64, 512, 8192, 32768)  # of the resident rows
    steps: int = 512  # that are timed, after half as many in which a cache warms up

    def config(self, model: str) -> Config:
        return build_config(model)

    def plan(self, weights: RandomModel, gpu: float, ram: float) -> Plan:
        if gpu > free_gpu_bytes() and gpu != np.inf:
            raise LingEdgeError("The GPU has less free memory than this row's cap.")
        return make_plan(weights, Memory(int(min(gpu, free_gpu_bytes())), int(min(ram, self.ram))), CONTEXT)


class ReplayingBackend(CudaBackend):
    """The router runs, and one more launch overwrites its choice from a table [layers, positions, R]."""

    def replay(self, table: Tensor, position: Tensor) -> None:
        self._tables = cycle(table.unbind())
        self._position = position

    def route(self, x: Tensor, *arguments: Any) -> Routes:
        routes = super().route(x, *arguments)
        positions = self._position
        if len(x) > 1:
            positions = positions + torch.arange(len(x), device=self.device)
        torch.index_select(next(self._tables), 0, positions, out=routes.experts)
        return routes


def _prefill_speed(engine: Engine, tokens: int) -> float:
    """The second run's."""
    return [timed_run(engine, tokens, 0, seed, no_progress) for seed in (2, 3)][-1].prefill_speed


def resident(bench: Bench, model: str) -> Figures:
    config = bench.config(model)
    plan = bench.plan(RandomModel(config, Recipe(), "meta"), np.inf, np.inf)
    if not plan.resident:
        raise LingEdgeError(f"The GPU cannot hold all of {model}.")
    weights = RandomModel(config, Recipe(), bench.device.type)
    engine = build_engine(weights, CudaBackend(bench.device), plan)
    engine.warm_up()
    figures: Figures = {"passed": bench.device.type != "cuda" or all(c.passed for c in check_kernels(engine, weights))}
    for prompt in bench.prompts:
        figures[f"prefill_{prompt}"] = _prefill_speed(engine, prompt)
        figures[f"decode_{prompt}"] = timed_run(engine, prompt, bench.steps // 2 or 1, 1, no_progress).decode_speed
    return figures | {"decode_limit": bench.bandwidth / weight_bytes_per_token(weights), "peak_gpu_bytes": _peak(bench)}


def _peak(bench: Bench) -> int:
    return torch.cuda.max_memory_reserved() if bench.device.type == "cuda" else 0


def offloaded(bench: Bench, gpu: float, ram: float = np.inf) -> Figures:
    """The bound is a step with no miss, plus the missed bytes over the link. The policy's twin counts the misses."""
    weights = RandomModel(bench.config("flash"), Recipe(), "cpu", one_expert=True)
    backend = ReplayingBackend(bench.device)
    a = weights.architecture
    plan = bench.plan(weights, gpu, ram)
    (group,) = plan.groups
    warming = bench.steps // 2
    length = max(bench.long_prompt, bench.short_prompt + warming + bench.steps) + 2
    routes = draw_routes(length, len(group.layers), SEED, a.experts, a.experts_per_token)
    table = torch.from_numpy(routes).transpose(0, 1).contiguous().to(bench.device)
    engine = build_engine(weights, backend, plan)
    backend.replay(table, engine.state.position)
    engine.warm_up()

    def decode_speed() -> float:
        tokens = [1] * bench.short_prompt
        seconds = [0.0]
        for _ in engine.generate(tokens, Sampling(1.0, max_tokens=warming + bench.steps + 1), (), usage := Usage()):
            seconds.append(usage.decode_seconds)
        return bench.steps / (seconds[-1] - seconds[-1 - bench.steps])

    decode = decode_speed()
    decoded = routes[bench.short_prompt :][: warming + bench.steps]
    (cache,) = engine.model.offload.caches
    twin = CacheTwin(len(group.layers), a.experts, group.cached)
    misses = [sum(map(twin.fetch, range(len(token)), token)) for token in decoded]
    agreement = float(twin.cached[cache.slots.cpu().numpy() >= 0].mean())  # the warm-up makes it a little under 1
    prefills = [_prefill_speed(engine, tokens) for tokens in (bench.short_prompt, bench.long_prompt)]
    table.copy_(table[:, :1].clone())
    unmissed = decode_speed()
    hits = 1 - sum(misses[warming:]) / decoded[warming:].size
    missed_bytes = (1 - hits) * decoded[0].size * group.layout.record_bytes
    bound = 1 / (
        1 / bench.rows.get("flash", {}).get(f"decode_{bench.short_prompt}", unmissed) + missed_bytes / bench.link
    )
    return {
        "passed": agreement > 0.8 and not cache.misplaced(list(range(0, group.experts, group.experts // 100 + 1))),
        "cached_as_by_the_twin": agreement,
        "decode": decode,
        "bound": bound,
        "of_the_bound": decode / bound,
        "hit_rate": hits,
        "decode_with_no_miss": unmissed,
        "short_prefill": prefills[0],
        "long_prefill": prefills[1],
        "cached_experts": group.cached,
        "reads_files": engine.model.needs_host,
        "cap_bytes": gpu,
        "peak_gpu_bytes": _peak(bench),
    }


def baseline(bench: Bench) -> Figures:
    """transformers' own tiny in bf16, placed by accelerate."""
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

    _ = seconds(2)
    first = seconds(1)
    whole = seconds(1 + steps)
    return {"decode": steps / (whole - first), "short_prefill": bench.short_prompt / first}
