"""On the CPU the default context suits the free RAM."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ling_edge
from ling_edge.engine.cache.ram import LEAST_TOKENS
from ling_edge.engine.sequence import ContextFull
from ling_edge.runtime.cpu_plan import plan_cpu
from tests.runtime.stand_ins import weights
from tests.support.backends import ON_GPU
from tests.support.command import ling
from tests.support.ram import set_free_ram

GB = 10**9


@pytest.mark.parametrize(
    ("model", "ram", "context"),
    [
        ("tiny", 16, 131072),
        ("tiny", 7, 65536),
        ("tiny", 3, 32768),  # the weights alone take more
        ("tiny", 0.5, 2048),
        ("flash", 128, 262144),
        ("flash", 16, 32768),
    ],
)
def test_the_default_context(model, ram, context):
    plan = plan_cpu(weights(model), int(ram * GB))
    assert plan.context == context
    assert (plan.notice is None) == (context == weights(model).architecture.context)


@given(st.sampled_from(["tiny", "flash"]), st.integers(0, 2**12), st.booleans())
def test_the_default_fits_and_only_a_modest_one_pushes_weights_out(model, size, drafts):
    ram = size**3  # up to 69 GB, with many small values
    plan = plan_cpu(weights(model), ram, drafts=drafts)
    assert plan.context == LEAST_TOKENS or plan.context_bytes + plan.working_bytes < ram
    assert plan.context <= 32768 or plan.ram_bytes <= ram
    assert plan.context <= plan_cpu(weights(model), 2 * ram, drafts=drafts).context


def test_load_cuts_the_context_and_says_so_and_plan_agrees(quantized, monkeypatch, tmp_path):
    folder = quantized()
    set_free_ram(monkeypatch, 0.8 * GB)
    notices = []
    model = ling_edge.load(folder, "cpu", notify=notices.append)
    (notice,) = notices
    assert LEAST_TOKENS < model.context < 131072 and f"the context is {model.context:,} tokens" in notice
    assert len(model.engine.checked([1] * (model.context - 1), room=1)) == model.context - 1
    if not ON_GPU:
        assert f"{model.context:,} tokens" in ling("plan", folder, "--json", tmp_path / "plan.json").out
        assert json.loads((tmp_path / "plan.json").read_text())["context"] == model.context


def test_a_given_context_is_kept_and_only_the_prompts_that_do_not_fit_are_refused(quantized, monkeypatch):
    folder = quantized()
    set_free_ram(monkeypatch, 0.5 * GB)
    notices = []
    model = ling_edge.load(folder, "cpu", context=262144, notify=notices.append)
    assert model.context == 262144 and "will be refused" in notices[-1]
    assert model.chat("Hello", max_tokens=2).usage.new_tokens == 2
    with pytest.raises(ContextFull, match="free RAM"):
        model.generate([1] * 200_000)


def test_a_model_that_is_larger_than_ram_runs(quantized, monkeypatch):
    folder = quantized("miniature")
    set_free_ram(monkeypatch, 100_000)
    notices = []
    model = ling_edge.load(folder, "cpu", notify=notices.append)
    assert "read from disk" in notices[0]
    assert model.chat("What is 2 + 3?", think=False, temperature=0).content == "2 + 3 = 5."
