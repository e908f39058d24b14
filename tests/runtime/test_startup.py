"""A start on a GPU: planning, checking the kernels once, and turning to the CPU when that fails."""

from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch

from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Usage
from ling_edge.errors import LingEdgeError
from ling_edge.format.folder import ModelFolder
from ling_edge.format.schemes import FP8
from ling_edge.offload import footprint
from ling_edge.offload.plan import DoesNotFit, Memory, make_plan
from ling_edge.progress import no_notices, no_progress
from ling_edge.runtime import startup
from ling_edge.runtime.guard import KernelFault
from ling_edge.runtime.startup import Limits, build_engine, fit_engine, start_engine
from tests.runtime.stand_ins import WSL_FULL, FakeGpu, QuickBackend, failing_in, weights, wrong_in
from tests.support.backends import make_backend

PLENTY = Memory(2**34, 2**36)
CHECKING = "Checking the kernels, once for this GPU"


class Missing(FakeGpu):
    def absence(self):
        return "there is none"


class WithoutCompiler(QuickBackend):
    def embed(self, table, tokens):
        raise RuntimeError("no compiler\nand a long log")


@pytest.fixture(scope="module")
def folder(quantized):
    """Layer 2's experts are fp8, so it has a cache of its own."""
    return ModelFolder(quantized("miniature", layer_experts=((2, FP8),)))


def start(folder, gpu, device="auto", notify=no_notices, progress=no_progress, **limits):
    return start_engine(folder, device, Limits(context=256, **limits), notify, progress, gpu)


def greedy(engine):
    return list(engine.generate([5, 6, 7], Sampling(0, max_tokens=2), (), Usage()))


def test_the_first_start_on_a_gpu_checks_the_kernels_and_later_ones_do_not(folder):
    def checks(gpu):
        stages = set()
        engine = start(folder, gpu, notify=pytest.fail, progress=lambda stage, done, total: stages.add(stage))
        assert engine.model.backend is gpu.backend
        return CHECKING in stages

    assert [checks(FakeGpu()), checks(FakeGpu()), checks(FakeGpu(name="with a new driver"))] == [True, False, True]


@pytest.mark.parametrize(
    ("gpu", "cause", "error"),
    [
        (Missing, "there is none", LingEdgeError),
        (partial(FakeGpu, free=10**8), "needs at least", DoesNotFit),
        (lambda: FakeGpu(WithoutCompiler()), r"did not run \(no compiler\)", LingEdgeError),
        (lambda: FakeGpu(wrong_in("embed")), "trial kernel gave a wrong result", LingEdgeError),
        (lambda: FakeGpu(wrong_in("attend")), "wrong result", KernelFault),  # which is not remembered as a pass
    ],
)
def test_a_gpu_that_cannot_serve_means_the_cpu_unless_it_was_asked_for(folder, gpu, cause, error):
    notices = []
    engine = start(folder, gpu(), notify=notices.append)
    (notice,) = notices
    assert not isinstance(engine.model.backend, QuickBackend) and len(greedy(engine)) == 2
    with pytest.raises(error, match=cause) as refusal:
        start(folder, gpu(), "cuda")
    assert notice.startswith("Running on the CPU")
    assert error is LingEdgeError or str(refusal.value) in notice


def test_a_limit_that_the_user_gave_is_not_met_on_the_cpu_instead(folder):
    with pytest.raises(DoesNotFit, match="needs at least"):
        start(folder, FakeGpu(), gpu_bytes=10**8, binding=True)


@pytest.mark.parametrize(
    ("operation", "error"),
    [("kda", torch.OutOfMemoryError()), ("kda", RuntimeError(WSL_FULL)), ("empty", RuntimeError(WSL_FULL))],
)
def test_running_out_of_memory_while_loading_or_warming_up_is_no_fault_of_the_kernels(folder, operation, error):
    notices = []
    start(folder, FakeGpu(failing_in(operation, error)), notify=notices.append)
    assert "plan shrinks" in notices[0] and "needs at least" in notices[-1]


def test_an_embedding_that_cannot_be_pinned_takes_room_on_the_gpu_and_keeps_the_graphs(folder, monkeypatch):
    monkeypatch.setattr("ling_edge.host_memory.pinned", lambda *arguments: None)
    least = replace(make_plan(folder, PLENTY, 256), mtp_bytes=0).gpu_bytes
    planned = []
    monkeypatch.setattr(startup, "make_plan", lambda *given: planned.append(given[1].gpu) or make_plan(*given))
    notices = []
    model = start(folder, FakeGpu(free=2 * least), notify=notices.append).model
    assert planned == [2 * least - folder.size("embedding")]
    assert len(notices) == 1 and "will not pin" in notices[0]
    # No graph can read the mapped file, so the table is a copy.
    assert model.embedding.data_ptr() != folder.tensors["embedding"].data_ptr()
    assert torch.equal(model.embedding, folder.tensors["embedding"])


@pytest.mark.parametrize("package", ["offload", "engine", "model", "kernels/cpu", "kernels/cuda", "runtime"])
def test_a_change_to_the_code_that_the_check_exercises_forgets_its_pass(tmp_path, package):
    source = tmp_path / package / "part.py"
    source.parent.mkdir(parents=True)
    source.write_text("SIZE = 1")
    before = startup.sources_checksum(tmp_path)
    source.write_text("SIZE = 2")
    assert startup.sources_checksum(tmp_path) != before


@pytest.mark.parametrize("taken", [0, 8 * 10**9])
def test_after_a_failed_allocation_the_plan_shrinks_even_if_the_gpu_claims_the_same_room(miniature, taken):
    free = iter([Memory(24 * 10**9, 2**37), Memory(24 * 10**9 - taken, 2**37)])
    plans = []
    notices = []

    def build(plan):
        plans.append(plan)
        if len(plans) == 1:
            raise torch.OutOfMemoryError
        return miniature.engine

    assert fit_engine(weights("flash"), build, lambda: next(free), None, notices.append) is miniature.engine
    first, second = plans
    assert second.gpu_bytes <= min(0.9 * first.gpu_bytes, 24 * 10**9 - taken)
    assert "plan shrinks" in notices[0]


def offloading_bytes(folder):
    """A little less GPU memory than all of the experts need."""
    plan = make_plan(folder, PLENTY, 256, mtp=False)
    further_states = (plan.sequences - footprint.LEAST_SLOTS) * footprint.recurrent_bytes(folder.architecture)
    return plan.gpu_bytes - further_states - 300_000


def test_when_pinning_fails_that_is_said_once(folder, monkeypatch):
    empty = torch.empty
    pins = count()

    def scarce(*shape, **options):
        if "pin_memory" in options and next(pins):
            raise RuntimeError("no more can be pinned")
        return empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", scarce)
    notices = []
    build = partial(build_engine, folder, make_backend("triton"))
    engine = fit_engine(folder, build, lambda: PLENTY._replace(gpu=offloading_bytes(folder)), 256, notices.append)
    assert engine.model.offload.reads_files and engine.model.reads_files
    assert len(notices) == 2 and "The GPU caches" in notices[0] and "would pin no more" in notices[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # the test backend fills unused rows with NaN
def test_an_offloading_start_on_the_cuda_kernels_passes_its_checks(folder):
    notices = []
    gpu = FakeGpu(make_backend("triton", wide_blocks=True))
    engine = start(folder, gpu, "cuda", notices.append, gpu_bytes=offloading_bytes(folder))
    assert notices == ["The GPU caches 38 of 48 experts, with a context of 256 tokens."]
    assert greedy(engine) == greedy(start(folder, gpu, "cpu"))
