"""The head's shortlist gives the plain head's top-k, reads less than it, and stands aside where it would not."""

import torch

from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.format.schemes import INT6, INT8, SHIFTED, Matrix
from ling_edge.kernels.cpu import operand
from ling_edge.kernels.cpu.backend import CpuBackend
from ling_edge.kernels.cpu.coarse_head import coarsen
from ling_edge.kernels.cpu.execution.program import Program, run_alone
from ling_edge.kernels.cpu.jobs import jobs_in_turn
from ling_edge.kernels.interface import Norm
from ling_edge.quant.rounding.matrices import round_matrix
from tests.support.sweep import sweep

ROWS = 16400  # the last block is not whole
COLUMNS = 256
NORM = Norm(torch.linspace(0.5, 1.5, COLUMNS), 1e-6)


def trained_like_head(scheme=INT8):
    """Its rows differ in size. Unless it is stored centred, they share a part that is larger than the rest of them."""
    weights = torch.randn(ROWS, COLUMNS) * (0.5 + torch.rand(ROWS, 1))
    return round_matrix(weights if scheme.low_bits else weights + 3 * torch.randn(COLUMNS), scheme)


def buffers(forbidden=0.0, **settings):
    bias = torch.where(torch.rand(ROWS) < forbidden, -torch.inf, 0)
    return Sampler(Sampling(**settings), bias, (), 1).buffers


def assert_same_top_k(backend, logits, x, head, sampling):
    top_k = int(sampling.settings[2])
    expected = backend.linear(x, head, norm=NORM) + sampling.bias
    assert torch.equal((logits + sampling.bias).topk(top_k).values, expected.topk(top_k).values)


def test_the_coarse_head_is_the_centred_one_within_its_stated_error():
    weights = torch.randn(ROWS, COLUMNS) * (0.5 + torch.rand(ROWS, 1)) + 3 * torch.randn(COLUMNS)
    weights[:, 128:] *= 5
    head = round_matrix(weights, INT8)
    coarse = coarsen(head)
    errors = Matrix(coarse.stack.tiles[0], SHIFTED, ROWS, COLUMNS).dequantize() - head.dequantize()
    errors -= errors.mean(0)
    scaled = errors / (coarse.row_variances[:ROWS, None] * coarse.column_variances).sqrt()
    assert scaled.std(0).sub(1).abs().max() < 0.05
    assert scaled.abs().max() < 3
    assert errors.norm() < 0.11 * (weights - weights.mean(0)).norm()


def test_the_upper_plane_scores_within_its_stated_error_and_is_no_copy():
    weights = torch.randn(1024, COLUMNS) * (0.5 + torch.rand(1024, 1))
    weights[:, 128:] *= 5
    head = round_matrix(weights, INT6)
    coarse = coarsen(head)
    assert coarse.stack.tiles.data_ptr() == head.tiles.data_ptr()
    x = torch.randn(15, COLUMNS) + 30 * (torch.arange(COLUMNS) == 0)  # which shows any bias in the low bits' mean
    form = operand.form_for(INT6)
    inputs = torch.empty(len(x), operand.row_words(COLUMNS, form))
    logits = torch.empty(len(x), head.rows)
    run_alone(operand.normalize(len(x), x, None, 0.0, form, inputs))
    run_alone(jobs_in_turn(Program(), len(x)).multiply(coarse.stack, inputs, logits))
    variances = coarse.row_variances * (x.square() @ coarse.column_variances)[:, None]
    scaled = (logits - CpuBackend().linear(x, head)) / variances.sqrt()
    assert abs(scaled.square().mean() - 1) < 0.1
    assert scaled.abs().max() < 5


CASES = [(1, 0.0, 1), (6, 0.5, 2), (32, 0.9995, 1)]


@sweep(
    "scheme, top_k, forbidden, tokens",
    [(scheme, *case) for scheme in (INT8, INT6) for case in CASES],
    quick=[*((INT8, *case) for case in CASES), (INT6, 6, 0.5, 2)],
)
def test_whatever_can_be_drawn_is_scored_exactly(scheme, top_k, forbidden, tokens):
    backend = CpuBackend()
    head = trained_like_head(scheme)
    sampling = buffers(forbidden, top_k=top_k, logit_bias={3: 90.0, ROWS - 1: 90.0} if top_k > 1 else {})
    for x in torch.randn(20, tokens, COLUMNS):
        assert_same_top_k(backend, backend.score(x, head, NORM, sampling), x, head, sampling)
    assert backend.shortlists[head].share_read() < 0.8


def test_a_recorded_pass_stands_aside_while_scores_tie_and_then_comes_back():
    backend = CpuBackend()
    head = trained_like_head()
    sampling = buffers(top_k=5)
    x = torch.zeros(1, COLUMNS)  # every token ties, so every block is wanted
    results = []
    replay = backend.record(lambda: results.append(backend.score(x, head, NORM, sampling)))
    shortlist = backend.shortlists[head]
    for _ in range(200):
        replay()
    assert shortlist.share_read() < 1.04
    for _ in range(200):
        x.normal_()
        replay()
        assert_same_top_k(backend, results[0], x, head, sampling)
    assert shortlist.totals().coarse_passes > 120


def test_nan_reaches_the_draw():
    backend = CpuBackend()
    sampling = buffers()
    logits = backend.score(torch.full((1, COLUMNS), torch.nan), trained_like_head(), NORM, sampling)
    assert int(backend.draw(logits[0], sampling, 0)) == -1
