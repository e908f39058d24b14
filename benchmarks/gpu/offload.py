"""The rows of the GPU benchmark that run flash under a memory cap, on synthetic routes."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.models import Bench, Figures, batched_speeds, peak_bytes, prefill_speed
from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Usage
from ling_edge.engine.speculation import Draft, Drafter, Match
from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.kernels.interface import ExpertBank, Norm, Router, Routes
from ling_edge.model.batch import Batch
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.offload.host.share import SHARES
from ling_edge.quant.recipe import Recipe, experts_of
from ling_edge.runtime.devices import release_gpu_memory
from ling_edge.runtime.self_check import check_worker
from ling_edge.runtime.startup import build_engine
from tools.cache_twin import CacheTwin
from tools.random_model import RandomModel
from tools.routes import draw_routes

SEED = 11  # of the routes; the cache's policy was fitted on others
ACCEPTED = (0.94, 0.57, 0.40)  # of MTP's guesses at each depth, as published for flash
_APART = 1000  # positions between the routes of two sequences in a batch
_TOKEN = 1  # the only one that is drawn. Routes go by position, so it changes no time.


class ReplayingBackend(CudaBackend):
    """Replays routes from a table [layers, positions, R]. The router runs, and one more launch overrules it."""

    _tables: dict[int, Tensor] = {}

    def replay(self, table: Tensor, banks: list[ExpertBank], model: Ling) -> None:
        self._tables = dict(zip(map(id, banks), table, strict=True))

        def noting_positions(run: Callable[..., Tensor], *arguments: Any) -> Tensor:
            state = next(each for each in arguments if isinstance(each, State | Batch))
            self._positions = state.positions
            if isinstance(state, Batch) and state.size > 1:
                self._positions = (state.positions + _APART * state.slots) % table.shape[1]
            return run(*arguments)

        for owner, name in ((model, "forward"), (model, "decode"), (model.mtp, "guess")):
            if owner:
                setattr(owner, name, partial(noting_positions, getattr(owner, name)))

    def route(self, x: Tensor, norm: Norm, router: Router, bank: ExpertBank) -> Routes:
        routes = super().route(x, norm, router, bank)
        if id(bank) not in self._tables:  # a resident layer's routes change no time
            return routes
        positions = self._positions
        if len(x) > len(positions):
            positions = positions + torch.arange(len(x), device=self.device)
        torch.index_select(self._tables[id(bank)], 0, positions, out=routes.experts)
        return routes


class _MtpOnly(Drafter):
    """A reply of one repeated token would be looked up, so this drafter finds no matches."""

    def observe(self, match: Match, tokens: Any) -> Match:
        return match


def _accept_as_published(engine: Engine) -> None:
    """The MTP layer still runs, and then its guesses are made right or wrong at the published rates."""
    passes = engine.decoder.passes
    guess = passes.guess
    chance = random.Random(SEED)

    def overruled(*arguments: Any) -> list[int]:
        count = len(guess(*arguments))
        luck = chance.random()
        return [_TOKEN if luck < rate else _TOKEN + 1 for rate in (*ACCEPTED, *[0] * count)[:count]]

    passes.guess = overruled  # type: ignore[method-assign]
    engine.decoder.drafter = _MtpOnly(mtp=True)


def _decode_speed(bench: Bench, engine: Engine, seed: int | None = None) -> float:
    """Times the last two thirds of a reply, since the cache and the CPU's share first have to settle."""
    engine.forget()
    sampling = Sampling(0, seed=seed, max_tokens=bench.steps // 2 + bench.steps + 1, logit_bias={_TOKEN: 100})
    usage = Usage()
    seconds = [usage.decode_seconds for _ in engine.generate([_TOKEN] * bench.short_prompt, sampling, (), usage)]
    return bench.steps / (seconds[-1] - seconds[-1 - bench.steps])


def offloaded(bench: Bench, bits: float, gpu: float, ram: float = np.inf, drafts: bool = False) -> Figures:
    """Times flash under memory caps, with a seed and without, beside the best speed that the link alone allows.

    That bound is a step with no miss, plus the missed bytes over the link. The policy's twin counts the misses.
    Each reply has routes of its own. Where the plan reads the files, they lie in RAM.
    """
    config = bench.config("flash")
    recipe = Recipe(experts_of(bits))
    plan = bench.plan(RandomModel(config, recipe, "meta", mtp=drafts), gpu, ram)
    if plan.reads_files:
        release_gpu_memory()  # torch keeps what earlier rows have pinned
    weights = RandomModel(config, recipe, "cpu", one_expert=not plan.reads_files, mtp=drafts)
    backend = ReplayingBackend(bench.device, bench.tuning)
    engine = build_engine(weights, backend, plan)
    offload = engine.model.offload
    assert offload
    checked = bench.device.type != "cuda" or all(check.passed for check in check_worker(engine.model, offload))
    a = weights.architecture
    (group,) = plan.groups
    (cache,) = offload.caches
    warming = bench.steps // 2
    reply = slice(bench.short_prompt, bench.short_prompt + warming + bench.steps)
    length = max(bench.long_prompt, reply.stop) + 8
    routes = draw_routes(length, len(group.layers), SEED, a.experts, a.experts_per_token)
    table = torch.from_numpy(routes).transpose(0, 1).contiguous().to(bench.device)
    backend.replay(table, [offload.banks[layer] for layer in group.layers], engine.model)
    engine.warm_up()
    engine.decoder.drafter = None

    def next_reply() -> float:
        table.copy_(table.roll(reply.start - reply.stop, 1))
        return _decode_speed(bench, engine)

    seeded = _decode_speed(bench, engine, seed=0)
    decoded = routes[reply, : len(group.layers) - group.drafting]
    twin = CacheTwin(len(group.layers), a.experts, group.slots)
    misses = [twin.step(token) for token in decoded]
    agreement = float(twin.cached[cache.slots.cpu().numpy() >= 0].mean())  # the warm-up makes it a little under 1
    figures: Figures = {"decode": next_reply(), "cpu_share": offload.cpu_share.best((1, Draft().kind))}
    if bench.every_share:
        for offload.cpu_share.fixed in SHARES:
            figures[f"decode_at_share_{offload.cpu_share.fixed}"] = next_reply()
        offload.cpu_share.fixed = None
    if drafts and engine.model.mtp:
        _accept_as_published(engine)
        next_reply()  # which records the graphs
        figures["decode_with_drafts"] = next_reply()
        engine.decoder.drafter = None
    figures |= batched_speeds(bench, engine)
    for prompt in (*bench.turns, bench.long_prompt):
        figures[f"prefill_{prompt}"] = prefill_speed(engine, prompt)
    table.copy_(table[:, :1].clone())  # every token takes the first one's routes, so none misses
    unmissed = _decode_speed(bench, engine, seed=0)
    hits = 1 - sum(misses[warming:]) / decoded[warming:].size
    missed_bytes = (1 - hits) * decoded[0].size * group.layout.record_bytes
    sampled_keys = list(range(0, group.experts, group.experts // 100 + 1))
    return figures | {
        "decode_with_a_seed": seeded,
        "bound_with_a_seed": 1 / (1 / unmissed + missed_bytes / bench.link),
        "decode_with_no_miss": unmissed,
        "hit_rate": hits,
        "passed": checked and agreement > 0.8 and not cache.misplaced(sampled_keys),
        "cached_as_by_the_twin": agreement,
        "cached_experts": group.slots,
        "pinned_experts": len(cache.store.host_slots),
        "reads_files": offload.reads_files,
        "cap_bytes": gpu,
        "peak_gpu_bytes": peak_bytes(bench),
    }
