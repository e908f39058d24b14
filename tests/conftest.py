import os

# One thread a worker: OpenMP threads that outnumber the cores spin against each other. Set before torch loads.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("FORCE_COLOR", None)
os.environ.pop("LING_EDGE_API_KEY", None)

import functools

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import ling_edge
from ling_edge.engine.thread import engine_thread
from ling_edge.format.schemes import BY_CODE
from ling_edge.quant.convert import quantize
from ling_edge.quant.recipe import Recipe
from ling_edge.quant.sources.source import locate
from tests.support.backends import make_backend
from tools.make_checkpoint import make_checkpoint

# The real widths, in one layer of each kind.
WIDE = dict(layer_group_size=2, first_k_dense_replace=1, num_nextn_predict_layers=0, num_experts=32, vocab_size=2304)
SHORT = dict(layer_group_size=2, first_k_dense_replace=0, num_experts=16)  # a layer of each kind
# So narrow and with so few experts that a calibrated conversion is quick.
LEAST = dict(layer_group_size=2, first_k_dense_replace=1, num_nextn_predict_layers=0, vocab_size=576)
LEAST |= dict(hidden_size=128, intermediate_size=128, num_attention_heads=1, num_key_value_heads=1, q_lora_rank=None)
LEAST |= dict(num_experts=4, num_experts_per_tok=2, n_group=2, topk_group=1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def sandboxed_cache(tmp_path_factory):
    """Keeps the fixtures that outlive a test out of the user's own cache."""
    os.environ["LING_EDGE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded_and_sandboxed(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("LING_EDGE_CACHE", str(tmp_path / "cache"))
    yield
    engine_thread().drain()  # a cancelled generation's last pass must not run into the next test


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Small random checkpoints in the publisher's layout. They are shared, so copy one before changing it."""

    @functools.cache
    def make(model="tiny", release="bf16"):
        out = tmp_path_factory.mktemp(f"{model}-{release}")
        if model.startswith("wide-"):
            return make_checkpoint(out, model.removeprefix("wide-"), layers=2, overrides=WIDE)
        if model.startswith("short-"):
            return make_checkpoint(out, model.removeprefix("short-"), layers=2, shrink=True, overrides=SHORT)
        if model.startswith("least-"):
            name = model.removeprefix("least-")
            return make_checkpoint(out, name, layers=2, shrink=True, release=release, overrides=LEAST)
        return make_checkpoint(out, model, shrink=True, release=release)

    return make


@pytest.fixture(scope="session")
def quantized(checkpoint, tmp_path_factory):
    @functools.cache
    def make(model="tiny", release="bf16", experts="int4", dense="int8", method="fast", **options):
        source = ling_edge.MINIATURE if model == "miniature" else checkpoint(model, release)
        out = tmp_path_factory.mktemp(f"{model}-{experts}-{dense}")
        quantize(locate(source), out, Recipe(BY_CODE[experts], BY_CODE.get(dense), method, **options))
        return out

    return make


@pytest.fixture
def short_calibration_text(tmp_path_factory, monkeypatch):
    """Makes a first conversion quick, for the tests that do not care how accurate it is."""
    folder = tmp_path_factory.mktemp("texts")
    (folder / "prose.txt").write_text("Rivers run down to the sea, and clouds bring them back. " * 10)
    monkeypatch.setattr("ling_edge.quant.calibration.text.DEFAULT_FOLDER", folder)


@pytest.fixture
def miniature(quantized):
    return ling_edge.load(quantized("miniature"))


@pytest.fixture(params=["cpu", "triton"])
def fast(request):
    return make_backend(request.param)
