import math

import pytest
import torch

import ling_edge
from ling_edge.quant import accuracy
from ling_edge.quant.checkpoint import Checkpoint
from ling_edge.quant.reference import Reference
from ling_edge.quant.source import locate
from tests.backends import mean_kl, relative_error
from tests.oracle import transformers_model

HELD_OUT = (ling_edge.MINIATURE / "held_out.txt").read_text(encoding="utf-8")
TEXT = accuracy.DEFAULT_TEXT.read_text(encoding="utf-8")


@pytest.mark.parametrize("model", ["tiny", "flash"])
def test_the_layer_by_layer_reference_equals_the_whole_model(checkpoint, model):
    sequences = [torch.randint(2000, (length,)).tolist() for length in (70, 1, 17)]
    reference = Reference(Checkpoint(checkpoint(model)), torch.device("cpu"))
    for sequence, state in zip(sequences, reference.final_states(sequences, lambda *_: None), strict=True):
        expected = transformers_model(checkpoint(model))(torch.tensor([sequence])).logits[0]
        assert relative_error(state @ reference.head().T, expected) < 1e-4


def test_scores_of_a_known_pair():
    ours, theirs = torch.tensor([[0.25, 0.75]]).log() + 3, torch.tensor([[0.6, 0.4]]).log()
    divergence = 0.6 * math.log(0.6 / 0.25) + 0.4 * math.log(0.4 / 0.75)
    expected = [divergence, 0, -math.log(0.75), -math.log(0.4)]
    assert accuracy.compare(ours, theirs, torch.tensor([1]))[0].tolist() == pytest.approx(expected, rel=1e-5)


def test_the_report_matches_a_direct_computation(checkpoint, quantized, monkeypatch):
    monkeypatch.setattr(accuracy, "SEQUENCE_TOKENS", 150)
    monkeypatch.setattr(accuracy, "_BATCH_SEQUENCES", 2)
    model = ling_edge.load(quantized())
    report = accuracy.evaluate(model, locate(checkpoint()), TEXT, max_tokens=321)
    tokens = model.encode(TEXT)[:321]
    windows = [tokens[:150], tokens[150:300], tokens[300:320]]
    ours = torch.cat([model.logits(window) for window in windows])
    theirs = torch.cat([transformers_model(checkpoint())(torch.tensor([window])).logits[0] for window in windows])
    losses = [torch.nn.functional.cross_entropy(side, torch.tensor(tokens[1:])).exp().item() for side in (ours, theirs)]
    assert report.tokens == 320
    assert report.kl_mean == pytest.approx(mean_kl(ours, theirs), rel=1e-2)
    assert report.kl_median < report.kl_p90 < report.kl_p99 < report.kl_max
    assert report.top1_agreement == pytest.approx((ours.argmax(1) == theirs.argmax(1)).float().mean().item(), abs=0.01)
    assert [report.perplexity, report.reference_perplexity] == pytest.approx(losses, rel=1e-3)


def test_more_bits_lose_less(quantized):
    recipes = [("fp8", "bf16"), ("int4", "int8"), ("int4", "int4")]
    models = (ling_edge.load(quantized("miniature", "bf16", *recipe)) for recipe in recipes)
    losses = [accuracy.evaluate(model, locate(ling_edge.MINIATURE), HELD_OUT, 600).kl_mean for model in models]
    assert 0 < losses[0] < losses[1] < losses[2] < 0.05
