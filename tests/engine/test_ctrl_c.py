"""Wherever Ctrl-C lands, later turns are right, on another thread too, which a lock that was left held would block."""

import threading

import pytest
import torch

from ling_edge.engine.engine import Engine, Extras, Usage
from ling_edge.engine.prefix_cache import Spacing
from ling_edge.engine.sampling import Sampling
from ling_edge.format.folder import ModelFolder
from ling_edge.model.ling import Ling
from tests.support.backends import make_backend, mean_kl
from tests.support.ctrl_c import interrupted
from tests.support.scripted_drafts import Scripted

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # it lands in finalizers too


def on_another_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(60)
    return results[0] if results else None


@pytest.mark.parametrize("every", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_in_a_chat(miniature, every):
    def chat():
        return miniature.chat("What is 2 + 3?", think=False, temperature=0).content

    tried = set()
    assert chat() == "2 + 3 = 5."
    while place := interrupted(chat, tried, every):
        assert on_another_thread(chat) == "2 + 3 = 5.", place
    assert len(tried) > 300


@pytest.mark.slow
def test_while_caches_grow_passes_are_recorded_drafts_are_checked_and_snapshots_move(quantized):
    model = Ling(ModelFolder(quantized("short-flash")), make_backend("cpu"), mtp=True)
    first = list(range(5, 19))
    other = [7, 8, 9]

    def new_engine(chunk=None):
        return Engine(model, 64, chunk, spacing=Spacing(least_gap=2), cache_step=16)

    def reply(engine, prompt, count, on_logits=None):
        extras = Extras([4], on_logits=on_logits)
        return list(engine.generate(prompt, Sampling(0, max_tokens=count), (), Usage(), extras=extras))

    def converse():
        engine.decoder.drafter = Scripted(text)
        for prompt, count in ((first, 14), (other, 1), ([*text, 3], 1)):
            reply(engine, prompt, count)

    def scores():
        seen = []
        for prompt in ([*text, 3, 4], other):
            reply(engine, prompt, 1, lambda logits, _: seen.append(logits.clone()))
        return torch.cat(seen)

    text = first + reply(new_engine(), first, 14)
    engine = new_engine()
    tried = set()
    expected = scores()
    engine = new_engine(chunk=10)
    while place := interrupted(converse, tried):
        found = on_another_thread(scores)
        assert found is not None and mean_kl(found, expected) < 1e-4, place
        engine = new_engine(chunk=10)
    assert len(tried) > 600
