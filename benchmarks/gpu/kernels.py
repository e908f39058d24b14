"""The rows of the GPU benchmark that time single kernels, at flash's shapes."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.models import Bench, Figures
from ling_edge.format.architecture import HEAD
from ling_edge.format.schemes import FP8, INT4, INT6, INT8, TRELLISES
from ling_edge.kernels.interface import DECODE_TOKENS, KdaState, KdaWeights
from ling_edge.model.batch import Batch, Rows
from ling_edge.model.blocks import Kda, build_layer
from ling_edge.model.state import State
from ling_edge.quant.recipe import Recipe
from tools.random_model import RandomModel


def _seconds_each(bench: Bench, calls: list[Callable[[], object]]) -> float:
    """Times the calls in one graph, as decode runs them, and returns the mean."""

    def work() -> None:
        for call in calls:
            call()

    work()
    return bench.seconds(bench.backend().record(work)) / len(calls)


def _first_layer(bench: Bench, recipe: Recipe) -> RandomModel:
    config = bench.config("flash") | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    return RandomModel(config, recipe, bench.device.type)


def moe(bench: Bench) -> Figures:
    """Measures the fraction of the bandwidth at which the experts are read. Routes vary, to defeat the L2 cache."""
    backend = bench.backend()
    figures = {}
    for experts in (INT4, TRELLISES[3], FP8):
        weights = _first_layer(bench, Recipe(experts))
        _, block = build_layer(weights, backend, 0)
        a = weights.architecture
        assert block.routing
        router, bank = block.routing
        shared_bytes = block.mlp.gate_up.tiles.nbytes + block.mlp.down.tiles.nbytes
        for tokens in (1, 2, 4, DECODE_TOKENS)[: bench.steps]:
            inputs = torch.randn(bench.steps // 16 + 1, tokens, a.hidden, device=bench.device)
            calls = []
            experts_read = 0
            for x in inputs:
                routes = backend.route(x, block.norm, router, bank)
                calls.append(partial(backend.feed_forward, x, block.norm, block.mlp, routes))
                experts_read += len(routes.experts.unique())
            mean_bytes = shared_bytes + bank.layout.used_bytes * experts_read / len(calls)
            figures[f"{experts.code}_{tokens}"] = mean_bytes / _seconds_each(bench, calls) / bench.bandwidth
    return figures


def dense(bench: Bench) -> Figures:
    """Measures the fraction of the bandwidth at which KDA's projections are read, and the rate of their prefill."""
    backend = bench.backend()
    figures = {}
    for scheme in (INT6, INT8):
        block, _ = build_layer(_first_layer(bench, Recipe(INT4, scheme)), backend, 0)
        assert isinstance(block, Kda)
        for name, matrix, norm in (("qkvfg", block.qkvfg, block.norm), ("output", block.output, None)):
            x = torch.randn(bench.short_prompt, matrix.columns, device=bench.device)
            # Each call has its own copy of the weights, to defeat the L2 cache.
            copies = [replace(matrix, tiles=matrix.tiles.clone()) for _ in range(bench.steps // 16 + 1)]
            step = _seconds_each(bench, [partial(backend.linear, x[:1], copy, norm=norm) for copy in copies])
            prefill = _seconds_each(bench, [partial(backend.linear, x, matrix, norm=norm)])
            figures[f"{scheme.code}_{name}"] = matrix.tiles.nbytes / step / bench.bandwidth
            figures[f"{scheme.code}_{name}_tflops"] = 2e-12 * x.numel() * matrix.rows / prefill
    return figures


def kda(bench: Bench) -> Figures:
    """Times KDA beside the peer's. Only ours includes the convolution and the gated norm, which favours the peer."""
    backend = bench.backend()
    weights = _first_layer(bench, Recipe())
    figures = {}
    block, _ = build_layer(weights, backend, 0)
    a = weights.architecture
    sequence = State.alone(a, backend, 1)
    state = sequence.recurrent(0)
    batch = Batch(sequence.pool, 1)
    batch.arrange([Rows(sequence.slot, 0)])
    for phase, tokens, repeats in (("step", 1, bench.steps // 16 + 1), ("prefill", bench.long_prompt, 1)):
        padded = torch.randn(tokens, 5 * a.heads * HEAD + 64, device=bench.device)  # as the projection leaves it
        projected = padded[:, : (5 * HEAD + 1) * a.heads]
        step = partial(backend.kda_step, projected, block.weights, sequence.pool.kda[0], batch.runs)
        prefill = partial(backend.kda, projected, block.weights, state)
        ours = _seconds_each(bench, [step if tokens == 1 else prefill] * repeats)
        figures[f"{phase}_microseconds"] = 1e6 * ours
        if importlib.util.find_spec("fla"):
            peer = _peer(projected, block.weights, state)
            theirs = _seconds_each(bench, [peer] * repeats) if tokens == 1 else bench.seconds(peer)
            figures[f"{phase}_times_the_peer"] = theirs / ours
        else:
            figures["peer"] = "not installed: pip install fla-core"
    return figures


def _peer(projected: Tensor, weights: KdaWeights, state: KdaState) -> Callable[[], object]:
    """Returns a call of flash-linear-attention's kernel on the same inputs."""
    from fla.ops.kda import chunk_kda, fused_recurrent_kda

    heads = len(state.memory)
    inputs = projected.bfloat16()[None]
    parts = inputs[..., : 4 * heads * HEAD].unflatten(2, (4, heads, HEAD)).unbind(2)
    query, key, value, forget = (part.contiguous() for part in parts)
    beta = inputs[..., -heads:].contiguous()
    kernel = fused_recurrent_kda if len(projected) == 1 else partial(chunk_kda, safe_gate=True)
    return partial(
        kernel,
        query,
        key,
        value,
        forget,
        beta,
        A_log=weights.decay_rate.log(),
        dt_bias=weights.decay_bias,
        lower_bound=weights.decay_floor,
        initial_state=state.memory[None].clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
    )
