"""The self-check passes right kernels and fails wrong ones, at start-up and in `doctor`."""

import pytest

from ling_edge.cli.doctor import show_checks
from ling_edge.engine.engine import Engine
from ling_edge.errors import LingEdgeError
from ling_edge.format.folder import ModelFolder
from ling_edge.format.schemes import INT5, TRELLISES
from ling_edge.model.ling import Ling
from ling_edge.progress import no_progress
from ling_edge.quant.diagnosis import diagnose
from ling_edge.runtime.self_check import check_kernels
from tests.runtime.stand_ins import wrong_in
from tests.support.backends import make_backend
from tests.support.command import ling


class Unrecorded(Ling):
    """A model whose passes cannot be recorded, as when a GPU reads experts from the files."""

    needs_host = True


@pytest.mark.parametrize("kind", [Ling, Unrecorded])
def test_the_check_passes_again_and_again_with_or_without_recordings(quantized, kind):
    folder = ModelFolder(quantized("miniature"))
    engine = Engine(kind(folder, make_backend("cpu"), mtp=True))
    for _ in range(2):
        assert all(check.passed for check in check_kernels(engine, folder))


@pytest.mark.slow
def test_the_check_covers_the_scheme_of_every_layer_and_of_the_mtp_layer(quantized):
    own = ((2, INT5), (4, TRELLISES[2]))  # the last is the MTP layer
    folder = ModelFolder(quantized("miniature", dense="int6", layer_experts=own))
    checks = list(check_kernels(Engine(Ling(folder, make_backend("cpu"), mtp=True)), folder))
    assert all(check.passed for check in checks)
    blocks = ["int4-rotated experts", "int5 experts", "trellis2 experts", "MTP projection"]
    expected = {f"{block}, {phase}" for block in blocks for phase in ("prefill", "decode")}
    assert {check.name for check in checks} > expected


@pytest.mark.parametrize(
    ("operation", "name"),
    [
        ("linear", "head, decode"),
        ("kda_step", "KDA, decode"),
        ("attend", "MLA, prefill"),
        ("feed_forward", "MLP, decode"),
    ],
)
def test_doctor_names_a_wrong_kernel(quantized, capsys, operation, name):
    checks = list(diagnose(ModelFolder(quantized("miniature")), wrong_in(operation), no_progress))
    with pytest.raises(LingEdgeError, match="checks failed"):
        show_checks(checks, on_gpu=False)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if name in line)
    assert "FAILED" in line


def test_doctor_checks_every_scheme():
    result = ling("doctor")
    assert result.code == 0 and "GB/s" in result.out and "FAILED" not in result.out
    codes = "int4-rotated", "int4-shifted", "int4", "fp8", "int5", "int6", "int8", "trellis3", "trellis2.25"
    assert all(f"{code} experts, decode" in result.out for code in codes)
