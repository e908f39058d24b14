"""The whole model, on every backend, against transformers in float32 on the same dequantized weights."""

from dataclasses import replace

import pytest
import torch
from transformers import DynamicCache

from ling_edge.engine.engine import Usage
from ling_edge.engine.sampling import Sampling
from ling_edge.format.architecture import LATENT
from ling_edge.format.folder import ModelFolder
from ling_edge.kernels import reference
from ling_edge.model.ling import Ling
from ling_edge.model.state import State
from ling_edge.offload.plan import Memory, make_plan
from ling_edge.runtime.startup import build_engine
from tests.support.backends import ON_GPU, make_backend, mean_kl, relative_error
from tests.support.oracle import transformers_model

KL_LIMITS = {"reference": 1e-6, "cpu": 5e-3, "triton": 5e-3}
BLOCK_LIMITS = {"reference": 2e-5, "cpu": 3e-2, "triton": 3e-3}  # of what a block adds to the stream
TOKENS = torch.randint(2000, (130,), generator=torch.Generator().manual_seed(1)).tolist()
PREFILL_THEN_DECODE = slice(0, 20), slice(20, 21)
every_backend = pytest.mark.parametrize("backend", list(KL_LIMITS))
both_models = pytest.mark.parametrize("model", ["tiny", "flash"])  # q-LoRA and no clamps; clamps and no q-LoRA


def build(path, backend):
    return Ling(ModelFolder(path), make_backend(backend, wide_blocks=True))


def run(ling, tokens, chunk=None, state=None, advance=True):
    state = state or State(ling.architecture, ling.backend)
    pieces = ling.embed(tokens).to(ling.backend.device).split(chunk or len(tokens))
    return torch.cat([ling.logits(ling.forward(piece, state, advance)) for piece in pieces])


def expected(oracle, tokens):
    return oracle(torch.tensor([tokens])).logits[0]


@every_backend
@both_models
@pytest.mark.parametrize(("experts", "dense"), [("int4", "int8"), ("fp8", "bf16"), ("int4", "int4")])
def test_logits(checkpoint, quantized, backend, model, experts, dense):
    path = quantized(model, experts=experts, dense=dense)
    tokens = TOKENS[:64]
    oracle = transformers_model(checkpoint(model), path)
    assert mean_kl(run(build(path, backend), tokens), expected(oracle, tokens)) < KL_LIMITS[backend]


@every_backend
@pytest.mark.parametrize(("length", "chunk"), [(63, None), (65, None), (130, None), (130, 64), (130, 7), (130, 1)])
def test_lengths_and_chunks(checkpoint, quantized, backend, length, chunk):
    model = "tiny"
    if backend == "triton" and not ON_GPU:  # the interpreter takes seconds for each pass and decoded token
        model = "short-tiny"
        length = chunk + 2 if chunk in (1, 7) else length
    path = quantized(model)
    tokens = TOKENS[:length]
    oracle = transformers_model(checkpoint(model), path)
    assert mean_kl(run(build(path, backend), tokens, chunk), expected(oracle, tokens)) < KL_LIMITS[backend]


@every_backend
@pytest.mark.parametrize("model", ["tiny", "flash", "wide-tiny", "wide-flash"])
def test_each_block_on_the_oracles_inputs_and_routes(checkpoint, quantized, backend, model):
    if model.startswith("wide") and backend == "triton" and not ON_GPU:
        pytest.skip("too slow for the interpreter")
    ling = build(quantized(model), backend)
    oracle = transformers_model(checkpoint(model), quantized(model))
    device = ling.backend.device
    state = State(ling.architecture, ling.backend)
    x = ling.embed(TOKENS[:21])
    rotation = oracle.model.rotary_emb(x, torch.arange(len(x))[None])

    def check(ours, added, rows):
        assert relative_error((ours.cpu() - x[rows])[None], added[None, rows]) < BLOCK_LIMITS[backend]

    for (attention, block), layer in zip(ling.layers, oracle.model.layers, strict=True):
        normed = layer.input_layernorm(x[None])
        linear = layer.block_type == "linear_attention"
        added = (layer.self_attn(normed) if linear else layer.self_attn(normed, rotation, None)[0])[0]
        for rows in PREFILL_THEN_DECODE:
            state.position.fill_(rows.start)
            check(attention(x[rows].to(device), state, True), added, rows)
        x = x + added
        normed = layer.post_attention_layernorm(x)
        added = layer.mlp(normed)
        routes = None
        for rows in PREFILL_THEN_DECODE:
            if block.routing:
                _, weights, experts = layer.mlp.gate(normed[rows])
                routes = ling.backend.route(x[rows].to(device), block.norm, *block.routing)
                routes = routes._replace(experts=experts.int().to(device), weights=weights.to(device))
            check(ling.backend.feed_forward(x[rows].to(device), block.norm, block.mlp, routes), added, rows)
        x = x + added


@every_backend
def test_mla_at_position_40000(checkpoint, quantized, backend):
    start = 40_000
    ling = build(quantized(), backend)
    oracle = transformers_model(checkpoint(), quantized())
    state = State(ling.architecture, ling.backend)
    layer = oracle.model.layers[3]
    device = ling.backend.device
    # Large rotary keys, so that a few of the 40,000 positions stand out and a wrong angle shows.
    latents = torch.randn(start, LATENT).half().float()
    keys = 4 * torch.randn(start, 64).half().float()
    x = ling.embed([5])
    state.reserve(start + 1)
    state.position += start
    state.caches[3].entries[:start] = torch.cat([latents, keys], dim=1)
    cache = DynamicCache(config=oracle.config)
    cache.update(latents[None, None], torch.cat([keys[:, 0::2], keys[:, 1::2]], dim=1)[None, None], 3)
    rotation = oracle.model.rotary_emb(x, torch.tensor([[start]]))
    added = layer.self_attn(layer.input_layernorm(x[None]), rotation, None, cache=cache)[0][0]
    limit = 2 * BLOCK_LIMITS[backend]  # sharp attention magnifies the error in the scores
    assert relative_error(ling.layers[3][0](x.to(device), state, True).cpu() - x, added) < limit


def drop_routed_clamps(ling, monkeypatch):
    for _, block in ling.layers[2:]:
        block.routing = block.routing[0], replace(block.routing[1], limit=float("inf"))


def drop_shared_clamps(ling, monkeypatch):
    for _, block in ling.layers:
        block.mlp = replace(block.mlp, limit=float("inf"))


def pair_rope_halves(ling, monkeypatch):
    rotate = reference.rotate
    monkeypatch.setattr(reference, "rotate", lambda x, turns: rotate(x.unflatten(-1, (2, -1)).mT.flatten(-2), turns))


def use_softplus_gate(ling, monkeypatch):
    def log_decay(forget, weights):
        softplus = torch.nn.functional.softplus(forget + weights.decay_bias.view(-1, 128))
        return (-weights.decay_rate[:, None] * softplus).clamp(min=weights.decay_floor)

    monkeypatch.setattr(reference, "log_decay", log_decay)


@pytest.mark.parametrize("mistake", [drop_routed_clamps, drop_shared_clamps, pair_rope_halves, use_softplus_gate])
def test_known_porting_mistakes_break_parity(checkpoint, quantized, monkeypatch, mistake):
    ling = build(quantized("flash"), "reference")
    oracle = transformers_model(checkpoint("flash"), quantized("flash"))
    mistake(ling, monkeypatch)
    assert mean_kl(run(ling, TOKENS[:64]), expected(oracle, TOKENS[:64])) > 100 * KL_LIMITS["reference"]


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_a_committed_prefix_equals_single_steps_bit_for_bit(quantized, backend):
    ling = build(quantized("miniature"), backend)
    offered, kept = (3, 2) if backend == "triton" and not ON_GPU else (8, 5)
    drafted, stepped = (State(ling.architecture, ling.backend) for _ in range(2))
    for state in (drafted, stepped):
        run(ling, list(range(30)), state=state)
    tentative = run(ling, [*range(50, 50 + offered)], state=drafted, advance=False)
    ling.commit(drafted, kept)
    assert torch.equal(tentative[:kept], run(ling, [*range(50, 50 + kept)], chunk=1, state=stepped))
    assert torch.equal(run(ling, [7], state=drafted), run(ling, [7], state=stepped))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("model", ["tiny", "flash", "wide-flash"])
def test_a_graph_of_overlapping_kernels_equals_plain_launches_with_any_cache(quantized, model):
    from ling_edge.kernels.cuda.backend import CudaBackend  # without the test backend's fills between kernels

    folder = ModelFolder(quantized(model))
    sampling = Sampling(1.0, seed=1, max_tokens=500)
    plan = make_plan(folder, Memory(2**34, 2**36), 1024)
    replies = []
    for each, replays in (
        (plan, True),
        (plan.caching(0, 1), True),
        (plan.caching(0.6, 0.9), True),
        (plan.caching(0), False),
    ):
        engine = build_engine(folder, CudaBackend(torch.device("cuda")), each)
        engine.model.backend.overlap &= replays
        assert engine.decoder.runs_ahead == (replays or each.resident)
        replies.append([list(engine.generate(TOKENS * count, sampling, (), Usage())) for count in (1, 3)])
    assert replies[1:] == replies[:-1]


@every_backend
def test_the_tentative_prefill_of_a_warm_up_leaves_no_trace(quantized, backend):
    ling = build(quantized("miniature"), backend)
    warmed = State(ling.architecture, ling.backend)
    run(ling, [0] * 9, state=warmed, advance=False)
    assert torch.equal(run(ling, [7], state=warmed), run(ling, [7]))
