import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ling_edge.format.schemes import BF16, FP8, INT4, INT8, SCHEMES, Matrix
from ling_edge.quant.rounding import round_matrix

seeds = st.integers(0, 2**31).map(lambda seed: torch.Generator().manual_seed(seed))


@given(st.sampled_from([INT4, INT8, FP8]), st.integers(1, 130), st.integers(1, 3), seeds)
def test_packing_round_trips(scheme, rows, blocks, generator):
    codes = torch.randint(2**scheme.bits, (rows, 128 * blocks), generator=generator, dtype=torch.uint8)
    scales = torch.randn(rows, 128 * blocks // scheme.group, generator=generator).to(scheme.scale_dtype)
    matrix = Matrix.pack(scheme, codes, scales)
    assert matrix.tiles.shape == scheme.packed_shape(rows, 128 * blocks)
    assert all(map(torch.equal, matrix.unpack(), (codes, scales)))


def test_the_int4_layout_is_as_documented():
    codes, scales = torch.zeros(32, 128, dtype=torch.uint8), torch.zeros(32, 4)
    codes[18, 9], codes[18, 13], scales[18, 1] = 0x3, 0xA, 1.0
    tile = Matrix.pack(INT4, codes, scales).tiles[1]
    assert tile.nonzero().flatten().tolist() == [64 + 4 * 2 + 1, 1024 + 32 + 4, 1024 + 32 + 5]
    assert tile[tile > 0].tolist() == [0xA3, 0x80, 0x3F]
    assert 8 * len(tile) / (16 * 128) == 4.5


@given(st.sampled_from(SCHEMES), st.integers(-12, 12), seeds)
def test_rounding_error_does_not_depend_on_magnitude(scheme, exponent, generator):
    weights = torch.randn(64, 256, generator=generator) * 10.0**exponent
    error = (round_matrix(weights, scheme).dequantize() - weights).double().norm() / weights.double().norm()
    assert error < {INT4: 0.084, INT8: 0.007, FP8: 0.028, BF16: 0.002}[scheme]  # plain int4 rounding gives 0.095


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.code)
def test_dead_constant_and_lone_weights_survive(scheme):
    weights = torch.zeros(4, 128)
    weights[1], weights[2], weights[3, 77] = 0.25, -0.25, 3.0
    torch.testing.assert_close(round_matrix(weights, scheme).dequantize(), weights, rtol=0.01, atol=0)
