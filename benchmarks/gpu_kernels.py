"""The rows of the GPU benchmark that time single kernels, at flash's shapes."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu_models import Bench, Figures
from ling_edge.format.architecture import HEAD
from ling_edge.format.schemes import FP8, INT4
from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.kernels.interface import DECODE_TOKENS, KdaState, KdaWeights
from ling_edge.model.ling import build_layer
from ling_edge.model.state import State
from ling_edge.quant.recipe import Recipe
from ling_edge.runtime.hardware import best_seconds
from tools.random_model import RandomModel


def _seconds_each(calls: list[Callable[[], object]], device: torch.device) -> float:
    """In one graph, as decode runs them."""

    def work() -> None:
        for call in calls:
            call()

    work()
    return best_seconds(CudaBackend(device).record(work), device) / len(calls)


def _first_layer(bench: Bench, recipe: Recipe) -> RandomModel:
    config = bench.config("flash") | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    return RandomModel(config, recipe, bench.device.type)


def moe(bench: Bench) -> Figures:
    """The share of the bandwidth at which the experts are read. Routes vary, to defeat the L2 cache."""
    backend = CudaBackend(bench.device)
    figures = {}
    for experts in (INT4, FP8):
        weights = _first_layer(bench, Recipe(experts))
        block = build_layer(weights, backend, 0)[1]
        a = weights.architecture
        assert block.routing
        shared = block.mlp.gate_up.tiles.nbytes + block.mlp.down.tiles.nbytes
        record = block.routing[1].layout.used_bytes
        for tokens in (1, 2, 4, DECODE_TOKENS)[: bench.steps]:
            inputs = torch.randn(bench.steps // 16 + 1, tokens, a.hidden, device=bench.device)
            routes = [backend.route(x, block.norm, *block.routing) for x in inputs]
            calls = [
                partial(backend.feed_forward, x, block.norm, block.mlp, r) for x, r in zip(inputs, routes, strict=True)
            ]
            size = shared + record * sum(len(r.experts.unique()) for r in routes) / len(routes)
            figures[f"{experts.code}_{tokens}"] = size / _seconds_each(calls, bench.device) / bench.bandwidth
    return figures


def kda(bench: Bench) -> Figures:
    """Ours includes the convolution and the gated norm, and the peer's only the recurrence: that favours the peer."""
    backend = CudaBackend(bench.device)
    weights = _first_layer(bench, Recipe())
    figures = {}
    block = build_layer(weights, backend, 0)[0]
    a = weights.architecture
    state = State(a, backend).recurrent[0]
    for phase, tokens, repeats in (("step", 1, bench.steps // 16 + 1), ("prefill", bench.long_prompt, 1)):
        projected = torch.randn(tokens, 5 * a.heads * HEAD + 64, device=bench.device)[:, : (5 * HEAD + 1) * a.heads]
        ours = _seconds_each([partial(backend.kda, projected, block.weights, state, True)] * repeats, bench.device)
        figures[f"{phase}_microseconds"] = 1e6 * ours
        if importlib.util.find_spec("fla"):
            peer = _peer(projected, block.weights, state)
            theirs = _seconds_each([peer] * repeats, bench.device) if tokens == 1 else best_seconds(peer, bench.device)
            figures[f"{phase}_times_the_peer"] = theirs / ours
        else:
            figures["peer"] = "not installed: pip install fla-core"
    return figures


def _peer(projected: Tensor, weights: KdaWeights, state: KdaState) -> Callable[[], object]:
    from fla.ops.kda import chunk_kda, fused_recurrent_kda

    heads = len(state.memory)
    inputs = projected.bfloat16()[None]
    q, k, v, g = (
        part.contiguous() for part in inputs[..., : 4 * heads * HEAD].unflatten(2, (4, heads, HEAD)).unbind(2)
    )
    return partial(
        fused_recurrent_kda if len(projected) == 1 else partial(chunk_kda, safe_gate=True),
        *(q, k, v, g, inputs[..., -heads:].contiguous()),
        A_log=weights.decay_rate.log(),
        dt_bias=weights.decay_bias,
        lower_bound=weights.decay_floor,
        initial_state=state.memory[None].clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
    )
