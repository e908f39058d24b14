"""Every fast kernel against its float32 twin."""

import math
from itertools import product

import pytest
import torch

from ling_edge.format.architecture import HEAD, LATENT, ROPE
from ling_edge.format.experts import RecordLayout
from ling_edge.format.rope import rotation_table
from ling_edge.format.schemes import (
    BF16,
    DENSE_SCHEMES,
    FP8,
    INT4,
    INT5,
    INT6,
    INT8,
    ROTATED,
    SHIFTED,
    TRELLISES,
    Matrix,
)
from ling_edge.format.trellis import TAIL_BITS, encode_factors
from ling_edge.kernels.interface import (
    CACHE_WIDTH,
    DECODE_TOKENS,
    PAGE,
    ExpertBank,
    KdaState,
    KdaWeights,
    LatentCache,
    MlaWeights,
    Mlp,
    Norm,
    Router,
    Routes,
    Run,
)
from ling_edge.kernels.reference import ReferenceBackend
from ling_edge.quant.rounding.matrices import round_matrix
from tests.support.backends import ON_GPU, make_backend, moved, relative_error
from tests.support.sweep import sweep

TWIN = ReferenceBackend()


def tolerance(backend, tokens, integer=False):
    """Returns float32's, unless the CPU rounds activations to int8 or tensor cores round them to fp16 or tf32."""
    if type(backend).__name__ == "CpuBackend":
        return 1.3e-2 if integer else 1e-5
    return 1e-3 if tokens > DECODE_TOKENS else 1e-5


def on(backend, operation, *arguments):
    """Calls a backend's operation on copies of the arguments on its device."""
    return getattr(backend, operation)(*(moved(argument, backend.device) for argument in arguments))


def matrix(rows, columns, scheme):
    return round_matrix(torch.randn(rows, columns) / columns**0.5, scheme)


def random_codes(rows, columns, scheme):
    """Returns a matrix whose codes take every value, and whose weights are about as large as those of `matrix`."""
    sizes = (0.5 + torch.rand(rows, 1)) / columns**0.5
    if scheme.trellis:
        words = torch.randint(-(2**31), 2**31, (rows, int(columns * scheme.bits) // 32 + 1), dtype=torch.int32)
        tails = encode_factors(sizes / 50) | words[:, -1:] & 0x10001 * (2**TAIL_BITS - 1)
        return Matrix.pack(scheme, words[:, :-1], tails)
    if scheme.low_bits:
        codes = torch.randint(2**scheme.bits, (rows, columns), dtype=torch.uint8)
        return Matrix.pack(scheme, codes, sizes * torch.randn(rows, columns // scheme.group) * 2 / scheme.zero)
    return matrix(rows, columns, scheme)


def norm(width):
    return Norm(1 + 0.3 * torch.randn(width), 1e-6)


def bank(scheme, experts, hidden, width, limit=math.inf):
    layout = RecordLayout(scheme, hidden, width)
    pool = torch.zeros(experts + 2, layout.record_bytes, dtype=torch.uint8)
    for record in pool:
        for part in layout.matrices(record):
            part.tiles.copy_(random_codes(part.rows, part.columns, scheme).tiles)
    return ExpertBank(pool, torch.randperm(experts + 2)[:experts].int(), layout, limit)


def router(gate, bias):
    return Router(gate, bias, groups=8, groups_per_token=4, experts_per_token=8, scale=2.5)


def routes(experts, tokens, count=2):
    chosen = torch.rand(tokens, len(experts.slots) - 1).topk(count).indices  # the last expert gets no token
    return Routes(experts, chosen.int(), torch.rand(tokens, count) + 0.5)


def feed_forward(backend, x, norm, mlp, chosen):
    """Runs it on the given routes, with whatever the backend readies as it routes."""
    x, norm, mlp, chosen = (moved(argument, backend.device) for argument in (x, norm, mlp, chosen))
    if chosen:
        any_router = moved(router(round_matrix(torch.ones(16, x.shape[1]), BF16), torch.zeros(16)), backend.device)
        chosen = chosen._replace(inputs=backend.route(x, norm, any_router, chosen.bank).inputs)
    return backend.feed_forward(x, norm, mlp, chosen)


def kda_case(tokens, heads=2):
    width = heads * HEAD
    weights = KdaWeights(
        convolution=torch.randn(4, 3 * width) / 2,
        decay_rate=torch.rand(heads) + 0.5,
        decay_bias=3 * torch.randn(width) - 4,
        decay_floor=-5.0,
        norm=norm(HEAD),
    )
    projected = torch.randn(tokens, 5 * width + heads)
    state = KdaState(torch.randn(3, 3 * width), torch.randn(heads, HEAD, HEAD) / 8)
    return projected, weights, state


def mla_case(tokens, starts, heads=2):
    """Each start is that of a sequence with an equal share of the tokens. Their pages are shuffled."""
    weights = MlaWeights(norm(LATENT), matrix(heads * LATENT, HEAD, BF16), matrix(heads * HEAD, LATENT, BF16))
    pages = (max(starts) + tokens) // PAGE + 1
    page_table = torch.randperm(len(starts) * pages, dtype=torch.int32).view(len(starts), pages)
    slots = torch.randperm(len(starts), dtype=torch.int32)
    entries = torch.full((page_table.numel() * PAGE, CACHE_WIDTH), torch.nan)
    for slot, start in zip(slots, starts, strict=True):
        rows = page_table[slot, :, None] * PAGE + torch.arange(PAGE)
        entries[rows.flatten()[:start]] = torch.randn(start, CACHE_WIDTH).half().float()
    positions = torch.tensor(starts, dtype=torch.int32)
    cache = LatentCache(entries, rotation_table(pages * PAGE, 6e6), page_table, slots, positions)
    return torch.randn(tokens, heads * (HEAD + ROPE)), torch.randn(tokens, CACHE_WIDTH + heads), weights, cache


def cache_for(backend, cache):
    return moved(cache._replace(entries=cache.entries.to(backend.cache_dtype)), backend.device)


@sweep("scheme, tokens", product(DENSE_SCHEMES, [1, 3, 139]), quick=[(INT8, 1), (INT8, 139), (INT6, 3), (ROTATED, 1)])
def test_linear_with_norm_and_extra_rows(fast, scheme, tokens):
    x = torch.randn(tokens, 384)
    main = matrix(64, 384, scheme)
    extra = matrix(5, 384, BF16)
    x_norm = norm(384)
    error = relative_error(on(fast, "linear", x, main, extra, x_norm), TWIN.linear(x, main, extra, x_norm))
    assert error < tolerance(fast, tokens, integer=scheme.zero > 0)


@sweep("scheme, tokens, size", product(DENSE_SCHEMES, [2, 21], [1e5, 1e-5]), quick=[(INT4, 2, 1e-5), (FP8, 21, 1e5)])
def test_linear_with_residual_on_huge_and_minute_activations(fast, scheme, tokens, size):
    x = size * torch.randn(tokens, 256)
    residual = size * torch.randn(tokens, 128)
    weights = matrix(128, 256, scheme)
    actual = on(fast, "linear", x, weights, None, None, residual)
    error = relative_error(actual, TWIN.linear(x, weights, residual=residual))
    assert error < tolerance(fast, tokens, integer=scheme.zero > 0)


@sweep("scheme, tokens", product([INT4, INT8, FP8], [1, 9]), quick=[(INT4, 9), (FP8, 9)])
def test_every_code_decodes_in_every_place_of_a_word(fast, scheme, tokens):
    codes = torch.arange(256, dtype=torch.uint8)
    if scheme is INT4:
        codes %= 16
    if scheme is FP8:
        codes[codes & 0x7F == 0x7F] = 0  # e4m3's NaN
    packed = Matrix.pack(scheme, codes[:, None].repeat(1, 128), torch.full((256, 128 // scheme.group), -0.5))
    x = torch.zeros(tokens, 128)
    x[:, 40:48] = 1
    torch.testing.assert_close(on(fast, "linear", x, packed).cpu(), TWIN.linear(x, packed), rtol=1e-6, atol=0)


@pytest.mark.parametrize("tokens", [1, 12])
def test_zero_activations_give_zeros(fast, tokens):
    assert not on(fast, "linear", torch.zeros(tokens, 128), matrix(64, 128, INT4), None, norm(128)).any()


@sweep(
    "tokens, experts, bias",
    [(2, 16, 0.0), (2, 128, -2.0), (2, 512, 0.0), (35, 16, 0.0), (35, 128, -2.0), (35, 512, 0.0)],
    quick=[(2, 128, -2.0)],
)
def test_route(fast, tokens, experts, bias):
    """With a negative bias, masking closed groups with 0 rather than minus infinity would choose from them."""
    gate = router(matrix(experts, 128, BF16), bias + 0.1 * torch.randn(experts))
    x = torch.randn(tokens, 128)
    x_norm = norm(128)
    no_experts = bank(INT4, 0, 128, 128)
    actual = on(fast, "route", x, x_norm, gate, no_experts)
    expected = TWIN.route(x, x_norm, gate, no_experts)
    assert torch.equal(actual.experts.cpu(), expected.experts)
    assert relative_error(actual.weights, expected.weights) < 1e-5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_routes_stay_in_range_on_nan(fast):
    gate = router(matrix(32, 128, BF16), torch.zeros(32))
    experts = on(fast, "route", torch.full((1, 128), torch.nan), norm(128), gate, bank(INT4, 0, 128, 128)).experts
    assert 0 <= experts.min() <= experts.max() < 32


# Those of the routed experts, if there are any, and of the MLP.
SCHEME_PAIRS = [(ROTATED, INT8), (ROTATED, BF16), (SHIFTED, INT8), (INT4, INT8), (FP8, BF16), (FP8, INT4), (None, INT8)]
SCHEME_PAIRS += [(ROTATED, INT6), (TRELLISES[2.75], INT5), (TRELLISES[2], ROTATED), (INT5, INT8), (INT6, INT6)]
SCHEME_PAIRS += [(None, INT6), (None, ROTATED)]


@sweep(
    "tokens, experts, dense",
    [(tokens, experts, dense) for tokens in (2, 150) for experts, dense in SCHEME_PAIRS],
    quick=[(2, ROTATED, INT8), (2, None, INT8), (2, TRELLISES[2.75], INT5), (150, SHIFTED, INT8)],
)
def test_feed_forward(fast, tokens, experts, dense):
    mlp = Mlp(matrix(512, 128, dense), matrix(128, 256, dense), 0.7)
    x = torch.randn(tokens, 128) / 100  # small, so that the residual hides nothing
    x_norm = norm(128)
    chosen = routes(bank(experts, 4, 128, 128, 0.4), tokens) if experts else None
    error = relative_error(feed_forward(fast, x, x_norm, mlp, chosen), TWIN.feed_forward(x, x_norm, mlp, chosen))
    integer = any(scheme.zero for scheme in (dense, experts) if scheme)
    assert error < 2.5 * tolerance(fast, tokens, integer)


def check_experts_alone(backend, x, x_norm, experts):
    """Checks the routed experts beside an MLP of zeros. x must be so small that the residual hides nothing."""
    hidden = x.shape[1]
    idle = Mlp(round_matrix(torch.zeros(256, hidden), BF16), round_matrix(torch.zeros(hidden, 128), BF16), math.inf)
    chosen = routes(experts, len(x))
    error = relative_error(feed_forward(backend, x, x_norm, idle, chosen), TWIN.feed_forward(x, x_norm, idle, chosen))
    assert error < 2.5 * tolerance(backend, len(x), integer=True)


@sweep("scheme, tokens", product(TRELLISES.values(), [1, 23]), quick=[(TRELLISES[2.75], 23)])
def test_trellis_experts_of_every_rate(fast, scheme, tokens):
    check_experts_alone(fast, torch.randn(tokens, 384) / 100, norm(384), bank(scheme, 4, 384, 128))


@sweep("scheme, tokens", product([INT5, INT6], [1, 9]), quick=[(INT6, 9)])
def test_planes_with_every_code_and_the_largest_sums(fast, scheme, tokens):
    """With AVX2, sums of a few products must fit 16 bits. A group's first column becomes 128 equal activations."""
    packed = random_codes(128, 256, scheme)
    codes = packed.codes()
    codes[:8] = 2**scheme.bits - 1
    packed = Matrix.pack(scheme, codes, *packed.metadata())
    x = torch.randn(tokens, 256) * (torch.arange(256) % 128 == 0)
    assert relative_error(on(fast, "linear", x, packed), TWIN.linear(x, packed)) < tolerance(fast, tokens)


@sweep("tokens, extreme", product([1, 9], [False, True]), quick=[(9, True)])
def test_rotated_experts_with_every_grid_and_the_largest_sums(fast, tokens, extreme):
    """On the CPU a group's sum of products must fit 16 bits, whatever its neighbour's sign."""
    experts = bank(ROTATED, 4, 384, 256)
    x = torch.randn(tokens, 384) / 100

    def randomise(part, least_code):
        codes = torch.randint(least_code, 16, (part.rows, part.columns), dtype=torch.uint8)
        fields = torch.randint(256, (part.rows, part.columns // 16), dtype=torch.uint8).view(torch.int16)
        row_factors = (1 + torch.rand(part.rows, 1)) / 2000
        part.tiles.copy_(Matrix.pack(ROTATED, codes, fields, row_factors).tiles)

    for record in experts.pool:
        gate_up, down = experts.layout.matrices(record)
        randomise(gate_up, least_code=15 if extreme else 0)
        randomise(down, least_code=0)
    if extreme:  # the transform turns a group's first column into 16 equal activations
        x = x.sign() * (torch.arange(384) % 16 == 0) / 100
    check_experts_alone(fast, x, Norm(torch.ones(384), 1e-6), experts)


@sweep("tokens", [1, 9], quick=[9])
def test_experts_past_four_gigabytes(fast, tokens):
    near = bank(INT4, 4, 128, 128)
    first = 2**32 // near.layout.record_bytes + 1
    pool = torch.empty(first + len(near.pool), near.layout.record_bytes, dtype=torch.uint8, device=fast.device)
    pool[first:] = near.pool  # the rest is never touched, so it takes no memory
    x = moved(torch.randn(tokens, 128), fast.device)
    x_norm = moved(norm(128), fast.device)
    mlp = moved(Mlp(matrix(256, 128, INT8), matrix(128, 128, INT8), math.inf), fast.device)
    chosen = moved(routes(near, tokens), fast.device)._replace(inputs=x.expand(3, -1, -1))
    far = chosen._replace(bank=ExpertBank(pool, chosen.bank.slots + first, near.layout, math.inf))
    assert torch.equal(fast.feed_forward(x, x_norm, mlp, far), fast.feed_forward(x, x_norm, mlp, chosen))


def check_kda(backend, projected, weights, state):
    ours = moved(state, backend.device)
    limit = 2 * tolerance(backend, DECODE_TOKENS + 1)  # that of a prefill, however short
    actual = backend.kda(projected.to(backend.device), moved(weights, backend.device), ours)
    assert relative_error(actual, TWIN.kda(projected, weights, state)) < limit
    assert relative_error(ours.memory, state.memory) < limit
    assert torch.equal(ours.window.cpu(), state.window)


@sweep("tokens", [1, 2, 9, 16, 33, 400], quick=[2, 33])
def test_kda(fast, tokens):
    check_kda(fast, *kda_case(tokens, heads=3 if tokens < 100 else 1))


@pytest.mark.slow
@pytest.mark.parametrize("forget", [-40.0, 40.0])
def test_kda_on_one_repeated_token_with_no_decay_or_the_most(fast, forget):
    projected, weights, state = kda_case(48, heads=1)
    projected[:] = projected[0].clone()
    projected[:, 3 * HEAD : 4 * HEAD] = forget
    projected[:, -1] = 8
    check_kda(fast, projected, weights, state)


def step_case(runs, heads=2):
    """Returns the arguments of a decode pass over a pool of three slots, whose states are parts of longer rows."""
    tokens = max(run.first + run.length for run in runs)
    projected, weights, _ = kda_case(tokens, heads)
    states = torch.randn(3, heads * HEAD * (9 + HEAD) + 128) / 8
    window, memory, _ = states.split([9 * heads * HEAD, heads * HEAD * HEAD, 128], dim=1)
    pool = KdaState(window.unflatten(1, (3, -1)), memory.unflatten(1, (heads, HEAD, HEAD)))
    table = torch.tensor(runs + [Run(0, 0, 0, False)] * (tokens - len(runs)), dtype=torch.int32)
    return projected, weights, pool, table


RUNS = {
    "one step": [Run(1, 0, 1, True)],
    "a draft between steps": [Run(2, 0, 1, True), Run(0, 1, 3, False), Run(1, 4, 1, True)],
    "a commit": [Run(1, 2, 6, True)],
}


@sweep("runs", RUNS, quick=["a draft between steps"])
def test_kda_step_advances_only_the_slots_whose_runs_say_so(fast, runs):
    arguments = step_case(RUNS[runs])
    ours = [moved(each, fast.device) for each in arguments]
    rows = slice(RUNS[runs][0].first, None)
    assert relative_error(fast.kda_step(*ours)[rows], TWIN.kda_step(*arguments)[rows]) < 2e-5
    for found, expected in zip(ours[2], arguments[2], strict=True):
        assert relative_error(found, expected) < 2e-5


@sweep(
    "tokens, starts, heads",
    [
        (1, (0,), 2),
        (2, (40, 64), 1),
        (3, (62,), 2),
        (3, (130, 0, 63), 20),
        (70, (0,), 2),
        (9, (120,), 3),
        (1, (2100,), 16),
    ],
    quick=[(2, (40, 64), 1), (9, (120,), 3)],
)
def test_attend(fast, tokens, starts, heads):
    query, compressed, weights, cache = mla_case(tokens, starts, heads)
    ours = cache_for(fast, cache)
    limit = 1e-5 if fast.cache_dtype is torch.float32 else 4e-3
    actual = fast.attend(query.to(fast.device), compressed.to(fast.device), moved(weights, fast.device), ours)
    assert relative_error(actual, TWIN.attend(query, compressed, weights, cache)) < limit
    written = cache.entries[:, 0].isfinite()
    assert relative_error(ours.entries.cpu()[written], cache.entries[written]) < limit
    assert ours.entries.cpu()[~written].isnan().all()
    assert ours.positions.tolist() == list(starts)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="a GPU chooses its own order")
@pytest.mark.parametrize("tokens", [2, 19])
def test_the_order_of_blocks_changes_nothing(tokens):
    def run(reverse):
        torch.manual_seed(0)
        backend = make_backend("triton", wide_blocks=True)
        backend.reverse = reverse
        projected, weights, state = kda_case(tokens)
        query, compressed, mla_weights, cache = mla_case(tokens, [70, 5] if tokens == 2 else [70])
        stepped = step_case(RUNS["a draft between steps"])
        mlp = Mlp(matrix(512, 256, INT8), matrix(256, 256, INT8), 1.0)
        chosen = routes(bank(ROTATED, 4, 256, 128), tokens)
        return (
            backend.kda_step(*stepped),
            *stepped[2],
            backend.kda(projected, weights, state),
            *state,
            backend.attend(query, compressed, mla_weights, cache_for(backend, cache)),
            feed_forward(backend, torch.randn(tokens, 256), norm(256), mlp, chosen),
        )

    assert all(map(torch.equal, run(False), run(True)))
