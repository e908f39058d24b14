"""Converting and evaluating on a GPU that fails: the CPU takes over, and nothing wrong is stored."""

import subprocess
import sys

import pytest
import torch

from ling_edge.format.folder import ModelFolder
from ling_edge.format.manifest import MANIFEST
from ling_edge.model.blocks import build_layer
from ling_edge.model.state import State
from ling_edge.progress import no_progress
from ling_edge.quant.calibration.checked import CheckedBackend
from ling_edge.quant.convert import quantize
from ling_edge.quant.evaluation import accuracy
from ling_edge.quant.evaluation.reference_run import ReferenceRun, reference_device
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import locate
from ling_edge.runtime.guard import KernelFault
from tests.runtime.stand_ins import WSL_FULL, FakeGpu, QuickBackend, failing_in, wrong_in
from tests.support.backends import make_backend

pytestmark = pytest.mark.usefixtures("short_calibration_text")


class WrongRouter(QuickBackend):
    def route(self, x, norm, router, bank):
        routes = super().route(x, norm, router, bank)
        return routes._replace(experts=(routes.experts + 1) % len(router.bias))


@pytest.fixture
def convert(checkpoint, tmp_path):
    def run(name, device, gpu=None, **options):
        notices = []
        source = locate(checkpoint("least-tiny"))
        out = tmp_path / name
        manifest = quantize(source, out, Recipe(**options), device=device, notify=notices.append, gpu=gpu or FakeGpu())
        return manifest.checksums, [notice for notice in notices if "on the CPU" in notice]

    return run


def pass_layers(folder, backend):
    state = State.alone(folder.architecture, backend, 20)
    for layer in range(folder.architecture.layers):
        attention, feed_forward = build_layer(folder, backend, layer)
        x = torch.randn(20, folder.architecture.hidden).to(backend.device)
        feed_forward(attention(x / 16, state))


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        (lambda: wrong_in("linear"), "product"),
        (lambda: wrong_in("kda"), "KDA"),
        (lambda: wrong_in("attend"), "MLA"),
        (lambda: wrong_in("feed_forward"), "MLP"),
        (WrongRouter, "router"),
    ],
)
def test_each_kernel_of_calibration_is_checked(quantized, backend, name):
    with pytest.raises(KernelFault, match=f"wrong result.*{name}"):
        pass_layers(ModelFolder(quantized("least-tiny")), CheckedBackend(backend()))


def test_a_kernel_that_passed_is_checked_again_if_its_result_is_not_finite(quantized):
    folder = ModelFolder(quantized("least-tiny"))
    backend = QuickBackend()
    checked = CheckedBackend(backend)
    pass_layers(folder, checked)
    right = backend.attend
    backend.attend = lambda *arguments: right(*arguments).index_fill_(0, torch.tensor([11]), torch.nan)
    with pytest.raises(KernelFault, match="MLA: a relative error of nan"):
        pass_layers(folder, checked)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # the test backend fills unused rows with NaN
def test_the_cuda_kernels_pass_calibrations_checks(quantized):
    pass_layers(ModelFolder(quantized("least-tiny")), CheckedBackend(make_backend("triton", wide_blocks=True)))


def test_the_cpu_goes_on_from_a_wrong_kernel_and_writes_what_it_would_have_alone(convert):
    expected, _ = convert("cpu", "cpu")
    checksums, (notice,) = convert("auto", "auto", FakeGpu(wrong_in("attend")))  # the second layer's
    assert checksums == expected and "wrong result (MLA" in notice


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "cause"),
    [
        (FakeGpu, None),
        (lambda: FakeGpu(free=10**9), "1.0 GB is free"),
        (lambda: FakeGpu(failing_in("route", RuntimeError(WSL_FULL))), "too little free memory"),
        (lambda: FakeGpu(failing_in("embed", RuntimeError("no compiler"))), "no compiler"),
    ],
)
def test_a_conversion_leaves_the_gpu_only_for_a_cause_that_it_names(convert, gpu, cause):
    checksums, notices = convert("auto", "auto", gpu())
    assert checksums == convert("cpu", "cpu")[0]
    assert [cause in notice for notice in notices] == ([True] if cause else [])


def test_a_wrong_kernel_on_a_gpu_that_was_asked_for_keeps_only_the_layers_before_it(convert, tmp_path):
    with pytest.raises(KernelFault):
        convert("out", "cuda", FakeGpu(wrong_in("attend")))
    assert [path.name for path in (tmp_path / "out").glob("layer*")] == ["layer-00.safetensors"]
    assert not (tmp_path / "out" / MANIFEST).exists()


@pytest.mark.slow
def test_an_evaluation_whose_gpu_fails_after_the_start_is_done_on_the_cpu(checkpoint, quantized, monkeypatch):
    def measure(device):
        notices = []
        source = locate(checkpoint("least-tiny"))
        options = dict(max_tokens=64, noise_floor=False, device=device, notify=notices.append, gpu=FakeGpu())
        (model,) = accuracy.evaluate([quantized("least-tiny")], source, **options).models
        return model.measurement, notices

    trace_model = accuracy.trace_model

    def full_on_the_gpu(engine, *arguments):
        if isinstance(engine.model.backend, QuickBackend):
            raise torch.OutOfMemoryError
        return trace_model(engine, *arguments)

    monkeypatch.setattr(accuracy, "trace_model", full_on_the_gpu)
    measurement, (notice,) = measure("auto")
    assert "too little free memory" in notice and repr(measurement) == repr(measure("cpu")[0])


def test_the_reference_says_when_the_gpu_has_no_room_for_it():
    notices = []
    assert reference_device("auto", FakeGpu(free=5 * 10**9), notices.append).type == "cpu"
    assert notices == ["The reference runs on the CPU: this needs 7.0 GB of GPU memory, and 5.0 GB is free."]


def test_one_devices_reference_is_not_taken_for_anothers(monkeypatch):
    keys = []
    monkeypatch.setattr("ling_edge.quant.evaluation.reference_run.cached", lambda key, compute: keys.append(key) or {})
    monkeypatch.setattr("ling_edge.quant.evaluation.reference_run.Trace", dict)
    for device in ("cpu", "cpu", "cuda"):
        _ = ReferenceRun(None, "revision", torch.device(device), [], no_progress).trace
    assert keys[0] == keys[1] != keys[2]


WITH_FUSED_KERNELS = """
import sys, types, importlib.machinery, pathlib, torch

def fused(*arguments, **options):
    raise SystemExit("a fused kernel ran")

for name in ("fla", "fla.ops", "fla.ops.kda", "causal_conv1d"):
    module = sys.modules[name] = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    module.chunk_kda = module.fused_recurrent_kda = module.causal_conv1d_fn = module.causal_conv1d_update = fused

from transformers.integrations import hub_kernels
getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}).clear()  # so that they take the CPU's tensors as a GPU's

from ling_edge.quant.evaluation.reference import Reference, Tracing
from ling_edge.quant.sources.checkpoint import Checkpoint
Tracing(Reference(Checkpoint(pathlib.Path(sys.argv[1])), torch.device("cpu")), [[1] * 513]).advance()
print("the reference ran")

from transformers.models.bailing_hybrid.modeling_bailing_hybrid import chunk_kimi_delta_attention
chunk_kimi_delta_attention()
"""


@pytest.mark.slow
def test_the_reference_runs_no_fused_kernel_even_where_transformers_would(checkpoint):
    command = [sys.executable, "-c", WITH_FUSED_KERNELS, checkpoint("least-tiny")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout == "the reference ran\n" and "a fused kernel ran" in result.stderr
