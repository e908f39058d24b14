"""The decode loop of a GPU, which queues each step before it reads the last one's token, run on the CPU."""

import pytest

import ling_edge
from ling_edge.engine.decoder import Decoder
from tests.support.backends import ON_GPU


class RunningAhead(Decoder):
    """Queues steps ahead on any device."""

    runs_ahead = True


def conversation(folder, decoder_class, drafts):
    """Returns a reply, one to a second turn that is cut short, and one to the same turn again."""
    model = ling_edge.load(folder, drafts=drafts)
    model.engine.decoder.__class__ = decoder_class
    first = model.chat("My name is Alice.", seed=1)
    messages = [
        {"role": "user", "content": "My name is Alice."},
        first.message,
        {"role": "user", "content": "Count to 9."},
    ]
    cut = model.chat(messages, seed=2, max_tokens=5)
    return [first, cut, model.chat(messages, seed=3, top_k=0)]


@pytest.mark.skipif(ON_GPU, reason="the GPU records real graphs")
def test_running_a_step_ahead_changes_no_reply_and_loses_no_reuse(quantized):
    folder = quantized("miniature")
    stepped = conversation(folder, Decoder, drafts=False)
    ahead = conversation(folder, RunningAhead, drafts=False)
    drafted = conversation(folder, RunningAhead, drafts=True)
    for replies in (ahead, drafted):
        assert [reply.message for reply in replies] == [reply.message for reply in stepped]
    # Only without drafts: whether a step is a draft follows from the clock, and a draft queues nothing ahead.
    assert ahead[1].usage.cached_tokens == stepped[1].usage.cached_tokens + 1  # the stop token
