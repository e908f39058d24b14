"""Penalties, biases and min-p change the scores as their definitions say."""

import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.engine.sequence import Usage


def test_repetition_penalty_and_min_p_are_those_of_transformers():
    logits = 2 * torch.randn(50)
    seen = list(range(8))
    sampler = Sampler(Sampling(0.7, repetition_penalty=1.5, min_p=0.05), torch.zeros(50), seen, 1)
    expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([[*seen, 20]]), logits[None].clone())
    sampler.accept(20)
    torch.testing.assert_close(sampler.reshaped(logits) / 0.7, MinPLogitsWarper(0.05)(None, expected / 0.7)[0])


def test_penalties_and_biases_follow_their_definition(miniature):
    prompt = miniature.encode("1, 1, 1,")
    sampling = Sampling(0, max_tokens=12, presence_penalty=0.7, frequency_penalty=1.9, logit_bias={17: 4.0})
    tokens = list(miniature.engine.generate(prompt, sampling, (), Usage()))
    for place, logits in enumerate(miniature.logits(prompt + tokens)[len(prompt) - 1 : -1]):
        counts = torch.bincount(torch.tensor(tokens[:place], dtype=torch.int64), minlength=len(logits))
        logits[17] += 4
        assert (logits - 1.9 * counts - 0.7 * (counts > 0)).argmax() == tokens[place]
    assert tokens != list(miniature.engine.generate(prompt, Sampling(0, max_tokens=12), (), Usage()))
