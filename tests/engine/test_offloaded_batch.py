"""The worker serves passes over several sequences: on the GPU, or under the interpreter where there is none."""

import pytest
import torch

pytest.importorskip("triton")

from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Extras, Usage
from tests.support.backends import relative_error
from tests.support.offloaded import narrow_model, offloaded_engine, resident_engine

CPU_LIMIT = 0.05  # of logits through the CPU's int8 activations


def logits_together(engine, seeds):
    """Returns the logits of each sequence, whose tokens are forced, and checks that some pass had them all."""
    shown = [[] for _ in seeds]
    sizes = []
    record = engine.scheduler.record
    engine.decoder.drafter = None

    def record_with_free_prefills(work, seconds):
        sizes.append(len(work) if isinstance(work, list) else 0)
        record(work, sizes[-1])

    def start(number, seed):
        sampling = Sampling(0, seed=seed, max_tokens=3, logit_bias={9 + number: 100})
        extras = Extras(on_logits=lambda logits, _: shown[number].append(logits.to("cpu", copy=True)))
        return engine.generate([5 + number], sampling, (), Usage(), extras=extras)

    engine.scheduler.record = record_with_free_prefills
    for reply in engine.call(lambda: [start(*pair) for pair in enumerate(seeds)]):
        list(reply)
    assert max(sizes) == len(seeds)
    return list(map(torch.cat, shown))


@pytest.mark.slow
def test_the_cpu_shares_a_batch_unless_one_of_its_sequences_has_a_seed():
    weights = narrow_model()
    expected = logits_together(resident_engine(weights), [None, None])
    for seed in (None, 1):
        engine = offloaded_engine(weights, "partly pinned")
        engine.model.offload.cpu_share.fixed = 0.75
        found = logits_together(engine, [None, seed])
        assert max(map(relative_error, found, expected)) < CPU_LIMIT
        assert torch.equal(found[1], expected[1]) == (seed is not None)
