"""The whole model, on every backend, against transformers in float32 on the same dequantized weights."""

from dataclasses import replace
from itertools import batched, product

import pytest
import torch
from transformers import DynamicCache

from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Usage
from ling_edge.format.architecture import HEAD, LATENT
from ling_edge.format.folder import ModelFolder
from ling_edge.kernels.interface import PAGE
from ling_edge.kernels.reference import ReferenceBackend
from ling_edge.model.batch import Batch, Rows
from ling_edge.model.ling import Ling
from ling_edge.model.pool import Pool
from ling_edge.model.state import State
from ling_edge.offload.plan import Memory, make_plan
from ling_edge.runtime.startup import build_engine
from tests.support.backends import ON_GPU, make_backend, mean_kl, relative_error
from tests.support.oracle import transformers_model
from tests.support.passes import batch_after, hidden_states
from tests.support.sweep import sweep

BACKENDS = ("reference", "cpu", "triton")
MODELS = ("tiny", "flash")  # q-LoRA and no clamps; clamps and no q-LoRA
KL_LIMITS = {"reference": 1e-6, "cpu": 5e-3, "triton": 5e-3}
BLOCK_LIMITS = {"reference": 2e-5, "cpu": 3e-2, "triton": 3e-3}  # of what a block adds to the hidden states
TOKENS = torch.randint(2000, (130,), generator=torch.Generator().manual_seed(1)).tolist()
PREFILL_THEN_DECODE = slice(0, 20), slice(20, 21)
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def build(path, backend):
    return Ling(ModelFolder(path), make_backend(backend, wide_blocks=True))


def run(ling, tokens, chunk=None, state=None):
    state = state or State.alone(ling.architecture, ling.backend, len(tokens))
    pieces = batched(tokens, chunk or len(tokens))
    return torch.cat([ling.logits(hidden_states(ling, piece, state)) for piece in pieces])


def kl_from_transformers(ling, oracle, length, chunk=None):
    tokens = TOKENS[:length]
    return mean_kl(run(ling, tokens, chunk), oracle(torch.tensor([tokens])).logits[0])


@every_backend
def test_a_prefill_and_a_step(checkpoint, quantized, backend):
    """The model has one layer of each kind, which the interpreter runs in a few seconds."""
    path = quantized("short-flash")
    oracle = transformers_model(checkpoint("short-flash"), path)
    assert kl_from_transformers(build(path, backend), oracle, length=10, chunk=9) < KL_LIMITS[backend]


@sweep(
    "model, schemes, backend",
    product(MODELS, ["int4+int8", "fp8+bf16", "int4+int4", "trellis3+int5"], BACKENDS),
    quick=[("tiny", "int4+int8", "reference")],
)
def test_logits(checkpoint, quantized, model, schemes, backend):
    experts, dense = schemes.split("+")
    path = quantized(model, experts=experts, dense=dense)
    oracle = transformers_model(checkpoint(model), path)
    assert kl_from_transformers(build(path, backend), oracle, length=64) < KL_LIMITS[backend]


@pytest.mark.slow
@every_backend
@pytest.mark.parametrize(("length", "chunk"), [(63, None), (65, None), (130, None), (130, 64), (130, 7), (130, 1)])
def test_lengths_and_chunks(checkpoint, quantized, backend, length, chunk):
    if backend == "triton" and not ON_GPU and chunk in (1, 7):
        length = chunk + 2  # the interpreter takes seconds for each decoded token
    oracle = transformers_model(checkpoint(), quantized())
    assert kl_from_transformers(build(quantized(), backend), oracle, length, chunk) < KL_LIMITS[backend]


@pytest.mark.slow
@every_backend
@pytest.mark.parametrize("model", [*MODELS, "wide-tiny", "wide-flash"])
def test_each_block_on_the_oracles_inputs_and_routes(checkpoint, quantized, backend, model):
    if model.startswith("wide") and backend == "triton" and not ON_GPU:
        pytest.skip("too slow for the interpreter")
    ling = build(quantized(model), backend)
    oracle = transformers_model(checkpoint(model), quantized(model))
    device = ling.backend.device
    state = State.alone(ling.architecture, ling.backend, 21)
    x = ling.embed(TOKENS[:21])
    rotation = oracle.model.rotary_emb(x, torch.arange(len(x))[None])

    def check(ours, added, rows):
        assert relative_error((ours.cpu() - x[rows])[None], added[None, rows]) < BLOCK_LIMITS[backend]

    for (attention, block), layer in zip(ling.layers, oracle.model.layers, strict=True):
        normed = layer.input_layernorm(x[None])
        if layer.block_type == "linear_attention":
            attended = layer.self_attn(normed)
        else:
            attended = layer.self_attn(normed, rotation, None)[0]
        added = attended[0]
        prefill, decode = PREFILL_THEN_DECODE
        state.reset()
        check(attention(x[prefill].to(device), state), added, prefill)
        state.advance(prefill.stop)
        check(attention(x[decode].to(device), batch_after(state, 1)), added, decode)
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


@sweep("backend", BACKENDS, quick=["cpu"])
def test_mla_at_position_40000(checkpoint, quantized, backend):
    start = 40_000
    ling = build(quantized(), backend)
    oracle = transformers_model(checkpoint(), quantized())
    state = State.alone(ling.architecture, ling.backend, start + 1)
    layer = oracle.model.layers[3]
    device = ling.backend.device
    # Large rotary keys, so that a few of the 40,000 positions stand out and a wrong angle shows.
    latents = torch.randn(start, LATENT).half().float()
    keys = 4 * torch.randn(start, 64).half().float()
    x = ling.embed([5])
    state.advance(start)
    state.pool.entries[3][:start] = torch.cat([latents, keys], dim=1)
    cache = DynamicCache(config=oracle.config)
    cache.update(latents[None, None], torch.cat([keys[:, 0::2], keys[:, 1::2]], dim=1)[None, None], 3)
    rotation = oracle.model.rotary_emb(x, torch.tensor([[start]]))
    added = layer.self_attn(layer.input_layernorm(x[None]), rotation, None, cache=cache)[0][0]
    limit = 2 * BLOCK_LIMITS[backend]  # sharp attention magnifies the error in the scores
    attention, _ = ling.layers[3]
    assert relative_error(attention(x.to(device), batch_after(state, 1)).cpu() - x, added) < limit


class NoRoutedClamps(ReferenceBackend):
    def route(self, x, norm, router, bank):
        return super().route(x, norm, router, replace(bank, limit=torch.inf))


class NoSharedClamps(ReferenceBackend):
    def feed_forward(self, x, norm, mlp, routes):
        return super().feed_forward(x, norm, replace(mlp, limit=torch.inf), routes)


class RopeOnHalves(ReferenceBackend):
    """Pairs each column of the first half with one of the second, as Llama does."""

    def rotate(self, x, rotations):
        return super().rotate(x.unflatten(-1, (2, -1)).mT.flatten(-2), rotations)


class SoftplusGate(ReferenceBackend):
    """Decays as Kimi Linear does."""

    def log_decay(self, forget, weights):
        softplus = torch.nn.functional.softplus(forget + weights.decay_bias.view(-1, HEAD))
        return (-weights.decay_rate[:, None] * softplus).clamp(min=weights.decay_floor)


@pytest.mark.parametrize("mistake", [NoRoutedClamps, NoSharedClamps, RopeOnHalves, SoftplusGate])
def test_known_porting_mistakes_break_parity(checkpoint, quantized, mistake):
    """On the model and tokens of the quickest parity test, so that it is known to be able to fail."""
    path = quantized("short-flash")
    oracle = transformers_model(checkpoint("short-flash"), path)
    ling = Ling(ModelFolder(path), mistake())
    assert kl_from_transformers(ling, oracle, length=10, chunk=9) > 100 * KL_LIMITS["reference"]


@sweep("backend", ["cpu", "triton"], quick=["cpu"])
def test_a_batch_with_a_draft_that_is_committed_in_part_equals_single_steps_bit_for_bit(quantized, backend):
    ling = build(quantized("miniature"), backend)
    device = ling.backend.device
    offered, kept = (3, 2) if backend == "triton" and not ON_GPU else (7, 5)
    prompts = range(PAGE - 1), range(100, 112)  # the draft runs into a new page
    pool = Pool(ling.architecture, ling.backend, 2 * PAGE, pages=5, slots=3, mtp=False)
    pool.states.zero_()
    together = [State(pool, ling.backend, slot) for slot in (2, 0)]
    alone = [State.alone(ling.architecture, ling.backend, 2 * PAGE) for _ in prompts]
    for shared, own, prompt, pages in zip(together, alone, prompts, ([3, 0], [4, 2]), strict=True):
        pool.map_pages(shared.slot, 0, pages)
        run(ling, prompt, state=shared)
        run(ling, prompt, state=own)
    batch = Batch(pool, offered + 1)
    rows = [Rows(0, len(prompts[1])), Rows(2, len(prompts[0]), offered, kept=0)]
    batch.arrange(rows)
    logits = ling.logits(ling.decode(ling.embed([9, *range(50, 50 + offered)]).to(device), batch))
    batch.arrange([rows[0]._replace(kept=0), rows[1]._replace(kept=kept)], committing=True)
    ling.commit(batch)
    assert torch.equal(logits[:1], run(ling, [9], state=alone[1]))
    assert torch.equal(logits[1 : 1 + kept], run(ling, range(50, 50 + kept), chunk=1, state=alone[0]))
    for shared, own in zip(together, alone, strict=True):
        assert torch.equal(pool.states[shared.slot], own.pool.states[0])


def test_on_the_cpu_no_bit_depends_on_how_a_text_is_cut(quantized):
    ling = build(quantized(), "cpu")
    whole = run(ling, TOKENS)
    assert all(torch.equal(run(ling, TOKENS, chunk), whole) for chunk in (3, 37, 100))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("model", ["tiny", "flash", "wide-flash"])
def test_a_graph_of_overlapping_kernels_equals_plain_launches_with_any_cache(quantized, model):
    from ling_edge.kernels.cuda.backend import CudaBackend  # without the test backend's fills between kernels

    folder = ModelFolder(quantized(model))
    sampling = Sampling(1.0, seed=1, max_tokens=500)
    plan = make_plan(folder, Memory(2**34, 2**36), 1024)
    replies = []
    unpinned = plan.caching(0)  # it reads the files, so the host makes each launch
    for each in (plan, plan.caching(0, 1), plan.caching(0.6, 0.9), unpinned):
        engine = build_engine(folder, CudaBackend(torch.device("cuda")), each)
        if each is unpinned:
            engine.model.backend.overlap = False
        assert engine.decoder.runs_ahead == (each is not unpinned or each.resident)
        replies.append([list(engine.generate(TOKENS * count, sampling, (), Usage())) for count in (1, 3)])
    assert replies[1:] == replies[:-1]
