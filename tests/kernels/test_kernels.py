"""Every fast kernel against its float32 twin."""

import math

import pytest
import torch

from ling_edge.format.architecture import HEAD, LATENT, ROPE
from ling_edge.format.experts import RecordLayout
from ling_edge.format.rope import rotation_table
from ling_edge.format.schemes import BF16, DENSE_SCHEMES, FP8, INT4, INT8, ROTATED, SHIFTED, Matrix
from ling_edge.kernels.interface import (
    CACHE_WIDTH,
    DECODE_TOKENS,
    ExpertBank,
    KdaState,
    KdaWeights,
    LatentCache,
    MlaWeights,
    Mlp,
    Norm,
    Router,
    Routes,
)
from ling_edge.kernels.reference import ReferenceBackend
from ling_edge.quant.rounding.matrices import round_matrix
from tests.support.backends import ON_GPU, make_backend, moved, relative_error

TWIN = ReferenceBackend()
by_code = pytest.mark.parametrize("scheme", DENSE_SCHEMES, ids=lambda scheme: scheme.code)


def tolerance(backend, tokens, integer=False):
    """float32, unless the CPU rounds activations to int8 or tensor cores round them to fp16 or tf32."""
    if type(backend).__name__ == "CpuBackend":
        return 1.3e-2 if integer else 1e-5
    return 1e-3 if tokens > DECODE_TOKENS else 1e-5


def on(backend, operation, *arguments):
    return getattr(backend, operation)(*(moved(argument, backend.device) for argument in arguments))


def matrix(rows, columns, scheme):
    return round_matrix(torch.randn(rows, columns) / columns**0.5, scheme)


def norm(width):
    return Norm(1 + 0.3 * torch.randn(width), 1e-6)


def bank(scheme, experts, hidden, width, limit=math.inf):
    layout = RecordLayout(scheme, hidden, width)
    pool = torch.zeros(experts + 2, layout.record_bytes, dtype=torch.uint8)
    for part in (part for record in pool for part in layout.matrices(record)):
        part.tiles.copy_(matrix(part.rows, part.columns, scheme).tiles)
    return ExpertBank(pool, torch.randperm(experts + 2)[:experts].int(), layout, limit)


def routes(experts, tokens, count=2):
    chosen = torch.rand(tokens, len(experts.slots) - 1).topk(count).indices  # the last expert gets no token
    return Routes(experts, chosen.int(), torch.rand(tokens, count) + 0.5)


def feed_forward(backend, x, norm, mlp, chosen):
    """On the given routes, with whatever the backend readies as it routes."""
    x, norm, mlp, chosen = (moved(argument, backend.device) for argument in (x, norm, mlp, chosen))
    if chosen:
        router = Router(round_matrix(torch.ones(16, x.shape[1]), BF16), torch.zeros(16), 8, 4, 8, 2.5)
        chosen = chosen._replace(inputs=backend.route(x, norm, moved(router, backend.device), chosen.bank).inputs)
    return backend.feed_forward(x, norm, mlp, chosen)


def kda_case(tokens, heads=2):
    width = heads * HEAD
    weights = KdaWeights(
        torch.randn(4, 3 * width) / 2, torch.rand(heads) + 0.5, 3 * torch.randn(width) - 4, -5.0, norm(HEAD)
    )
    return (
        torch.randn(tokens, 5 * width + heads),
        weights,
        KdaState(torch.randn(3, 3 * width), torch.randn(heads, HEAD, HEAD) / 8),
    )


def mla_case(tokens, start, heads=2):
    weights = MlaWeights(norm(LATENT), matrix(heads * LATENT, HEAD, BF16), matrix(heads * HEAD, LATENT, BF16))
    capacity = (start + tokens) // 64 * 64 + 128
    entries = torch.randn(capacity, CACHE_WIDTH).half().float()
    entries[start:] = torch.nan
    cache = LatentCache(entries, rotation_table(capacity, 6e6), torch.tensor([start], dtype=torch.int32))
    return torch.randn(tokens, heads * (HEAD + ROPE)), torch.randn(tokens, CACHE_WIDTH + heads), weights, cache


def cache_for(backend, cache):
    return moved(cache._replace(entries=cache.entries.to(backend.cache_dtype)), backend.device)


@by_code
@pytest.mark.parametrize("tokens", [1, 3, 139])
def test_linear_with_norm_and_extra_rows(fast, scheme, tokens):
    arguments = torch.randn(tokens, 384), matrix(64, 384, scheme), matrix(5, 384, BF16), norm(384)
    assert relative_error(on(fast, "linear", *arguments), TWIN.linear(*arguments)) < tolerance(
        fast, tokens, scheme.zero
    )


@by_code
@pytest.mark.parametrize("tokens", [2, 21])
@pytest.mark.parametrize("size", [1e5, 1e-5])
def test_linear_with_residual_on_huge_and_minute_activations(fast, scheme, tokens, size):
    x = size * torch.randn(tokens, 256)
    residual = size * torch.randn(tokens, 128)
    arguments = x, matrix(128, 256, scheme), None, None, residual
    assert relative_error(on(fast, "linear", *arguments), TWIN.linear(*arguments)) < tolerance(
        fast, tokens, scheme.zero
    )


@pytest.mark.parametrize("scheme", [INT4, INT8, FP8], ids=lambda scheme: scheme.code)
@pytest.mark.parametrize("tokens", [1, 9])
def test_every_code_decodes_in_every_place_of_a_word(fast, scheme, tokens):
    codes = torch.arange(256, dtype=torch.uint8) % 16 if scheme is INT4 else torch.arange(256, dtype=torch.uint8)
    codes = codes.masked_fill((codes & 0x7F == 0x7F) & (scheme is FP8), 0)  # e4m3's NaN
    packed = Matrix.pack(scheme, codes[:, None].repeat(1, 128), torch.full((256, 128 // scheme.group), -0.5))
    x = torch.zeros(tokens, 128)
    x[:, 40:48] = 1
    torch.testing.assert_close(on(fast, "linear", x, packed).cpu(), TWIN.linear(x, packed), rtol=1e-6, atol=0)


@pytest.mark.parametrize("tokens", [1, 12])
def test_zero_activations_give_zeros(fast, tokens):
    assert not on(fast, "linear", torch.zeros(tokens, 128), matrix(64, 128, INT4), None, norm(128)).any()


@pytest.mark.parametrize("tokens", [2, 35])
@pytest.mark.parametrize(("experts", "bias"), [(16, 0.0), (128, -2.0), (512, 0.0)])
def test_route(fast, tokens, experts, bias):
    """With a negative bias, masking closed groups with 0 rather than minus infinity would choose from them."""
    router = Router(matrix(experts, 128, BF16), bias + 0.1 * torch.randn(experts), 8, 4, 8, 2.5)
    arguments = torch.randn(tokens, 128), norm(128), router, bank(INT4, 0, 128, 128)
    actual = on(fast, "route", *arguments)
    expected = TWIN.route(*arguments)
    assert torch.equal(actual.experts.cpu(), expected.experts)
    assert relative_error(actual.weights, expected.weights) < 1e-5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_routes_stay_in_range_on_nan(fast):
    router = Router(matrix(32, 128, BF16), torch.zeros(32), 8, 4, 8, 2.5)
    experts = on(fast, "route", torch.full((1, 128), torch.nan), norm(128), router, bank(INT4, 0, 128, 128)).experts
    assert 0 <= experts.min() <= experts.max() < 32


@pytest.mark.parametrize("tokens", [2, 150])
@pytest.mark.parametrize(
    ("experts", "dense"),
    [(ROTATED, INT8), (ROTATED, BF16), (SHIFTED, INT8), (INT4, INT8), (FP8, BF16), (FP8, INT4), (None, INT8)],
    ids=lambda scheme: scheme and scheme.code,
)
def test_feed_forward(fast, tokens, experts, dense):
    mlp = Mlp(matrix(512, 128, dense), matrix(128, 256, dense), 0.7)
    x = torch.randn(tokens, 128) / 100  # small, so that the residual hides nothing
    arguments = x, norm(128), mlp, experts and routes(bank(experts, 4, 128, 128, 0.4), tokens)
    error = relative_error(feed_forward(fast, *arguments), TWIN.feed_forward(*arguments))
    assert error < 2.5 * tolerance(fast, tokens, dense.zero or (experts and experts.zero))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("extreme", [False, True])
def test_rotated_experts_with_every_grid_and_the_largest_sums(fast, tokens, extreme):
    """On the CPU a group's sum of products must fit 16 bits, whatever its neighbour's sign."""
    experts = bank(ROTATED, 4, 384, 256)
    x = torch.randn(tokens, 384) / 100
    for part in (part for record in experts.pool for part in experts.layout.matrices(record)):
        codes = torch.randint(
            15 if extreme and part.columns == 384 else 0, 16, (part.rows, part.columns), dtype=torch.uint8
        )
        fields = torch.randint(256, (part.rows, part.columns // 16), dtype=torch.uint8).view(torch.int16)
        part.tiles.copy_(Matrix.pack(ROTATED, codes, fields, (1 + torch.rand(part.rows, 1)) / 2000).tiles)
    if extreme:  # the transform turns a group's first column into 16 equal activations
        x = x.sign() * (torch.arange(384) % 16 == 0) / 100
    idle = Mlp(
        *(round_matrix(torch.zeros(rows, columns), BF16) for rows, columns in ((256, 384), (384, 128))), math.inf
    )
    arguments = x, Norm(torch.ones(384), 1e-6), idle, routes(experts, tokens)
    assert relative_error(feed_forward(fast, *arguments), TWIN.feed_forward(*arguments)) < 2.5 * tolerance(
        fast, tokens, True
    )


@pytest.mark.parametrize("tokens", [1, 9])
def test_experts_past_four_gigabytes(fast, tokens):
    near = bank(INT4, 4, 128, 128)
    first = 2**32 // near.layout.record_bytes + 1
    pool = torch.empty(first + len(near.pool), near.layout.record_bytes, dtype=torch.uint8, device=fast.device)
    pool[first:] = near.pool  # the rest is never touched, so it takes no memory
    arguments = torch.randn(tokens, 128), norm(128), Mlp(matrix(256, 128, INT8), matrix(128, 128, INT8), math.inf)
    x, weight, mlp = (moved(argument, fast.device) for argument in arguments)
    chosen = moved(routes(near, tokens), fast.device)._replace(inputs=x)
    far = chosen._replace(bank=ExpertBank(pool, chosen.bank.slots + first, near.layout, math.inf))
    assert torch.equal(fast.feed_forward(x, weight, mlp, far), fast.feed_forward(x, weight, mlp, chosen))


def check_kda(backend, projected, weights, state):
    ours = moved(state, backend.device)
    limit = 2 * tolerance(backend, len(projected))
    actual = backend.kda(projected.to(backend.device), moved(weights, backend.device), ours, True)
    assert relative_error(actual, TWIN.kda(projected, weights, state, True)) < limit
    assert relative_error(ours.memory, state.memory) < limit
    assert torch.equal(ours.window.cpu(), state.window)


@pytest.mark.parametrize("tokens", [1, 2, 8, 9, 16, 33, 400])
def test_kda(fast, tokens):
    check_kda(fast, *kda_case(tokens, heads=3 if tokens < 100 else 1))


@pytest.mark.parametrize("forget", [-40.0, 40.0])
def test_kda_on_one_repeated_token_with_no_decay_or_the_most(fast, forget):
    projected, weights, state = kda_case(48, heads=1)
    projected[:] = projected[0].clone()
    projected[:, 3 * HEAD : 4 * HEAD] = forget
    projected[:, -1] = 8
    check_kda(fast, projected, weights, state)


@pytest.mark.parametrize("tokens", [3, 20])
def test_kda_leaves_the_state_alone_unless_it_advances(fast, tokens):
    projected, weights, state = (moved(part, fast.device) for part in kda_case(tokens))
    before = moved(state, fast.device)
    tentative = fast.kda(projected, weights, state, False)
    assert all(map(torch.equal, state, before))
    assert torch.equal(tentative, fast.kda(projected, weights, state, True))


@pytest.mark.parametrize(
    ("tokens", "start", "heads"), [(1, 0, 2), (3, 62, 2), (2, 130, 20), (37, 0, 2), (9, 100, 3), (1, 2100, 16)]
)
def test_attend(fast, tokens, start, heads):
    query, compressed, weights, cache = mla_case(tokens, start, heads)
    ours = cache_for(fast, cache)
    limit = 1e-5 if fast.cache_dtype is torch.float32 else 4e-3
    actual = fast.attend(*(moved(part, fast.device) for part in (query, compressed, weights)), ours)
    assert relative_error(actual, TWIN.attend(query, compressed, weights, cache)) < limit
    assert relative_error(ours.entries[: start + tokens], cache.entries[: start + tokens]) < limit
    assert int(ours.position) == start


@pytest.mark.skipif(ON_GPU, reason="a GPU chooses its own order")
@pytest.mark.parametrize("tokens", [2, 19])
def test_the_order_of_blocks_changes_nothing(tokens):
    def run(reverse):
        torch.manual_seed(0)
        backend = make_backend("triton", wide_blocks=True)
        backend.reverse = reverse
        projected, weights, state = kda_case(tokens)
        *attention, cache = mla_case(tokens, 70)
        mlp = Mlp(matrix(512, 256, INT8), matrix(256, 256, INT8), 1.0)
        chosen = routes(bank(ROTATED, 4, 256, 128), tokens)
        return (
            backend.kda(projected, weights, state, True),
            *state,
            backend.attend(*attention, cache_for(backend, cache)),
            feed_forward(backend, torch.randn(tokens, 256), norm(256), mlp, chosen),
        )

    assert all(map(torch.equal, run(False), run(True)))
