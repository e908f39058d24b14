"""What only the CPU backend does: outlying activations and recorded programs."""

import pytest
import torch

from ling_edge.format.schemes import INT4, INT8, ROTATED, SHIFTED
from ling_edge.kernels.cpu.backend import CpuBackend
from ling_edge.quant.rounding.matrices import round_matrix
from tests.kernels.test_kernels import TWIN, matrix


@pytest.mark.parametrize("size", [1, 30, 300, 3000])
@pytest.mark.parametrize("scheme", [INT8, INT4, SHIFTED, ROTATED], ids=lambda scheme: scheme.code)
def test_outliers_add_little_to_the_error_of_the_weights(scheme, size):
    """The outliers meet weights of zero, so they hide nothing. KL goes with the squared error, and int4's is 1/200."""
    x = torch.randn(13, 1536)
    weights = torch.randn(64, 1536) / 40
    columns = [5, 140, 141, 700, 1100, 1535]
    x[:, columns] = size * x[:, columns]
    weights[:, columns] = 0
    packed = round_matrix(weights, scheme)
    twin = TWIN.linear(x, packed)
    exact = x @ weights.T
    rounding = max((twin - exact).square().sum(), exact.square().sum() / 200)
    assert (CpuBackend().linear(x, packed) - twin).square().sum() < 0.1 * rounding


def test_outliers_of_other_tokens_change_no_bit():
    x = torch.randn(8, 256)
    packed = matrix(64, 256, INT8)
    backend = CpuBackend()
    x[::3, 7] = 500
    assert torch.equal(backend.linear(x, packed), torch.cat([backend.linear(row[None], packed) for row in x]))


def test_a_recording_does_nothing_until_it_is_run_and_then_reads_its_inputs_afresh():
    backend = CpuBackend()
    x = torch.randn(2, 128)
    packed = matrix(128, 128, INT8)
    out = torch.zeros(2, 128)

    def work():
        y = backend.linear(backend.linear(backend.linear(x, packed), packed), packed)
        backend.enqueue(lambda: out.copy_(y))

    replay = backend.record(work)
    assert not out.any()
    for _ in range(2):
        x.normal_()
        work()
        expected = out.clone()
        out.zero_()
        replay()
        assert torch.equal(out, expected)


def test_a_tensor_that_a_kernel_would_misread_is_refused():
    with pytest.raises(TypeError, match="strides"):
        CpuBackend().linear(torch.randn(128, 2).T, matrix(64, 128, INT8))
