"""`forward` gives the engine's logits for each row of a padded batch, and transformers' loss over them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from ling_edge import LingEdgeError
from ling_edge.transformers import Unsupported

WIDTH = 140  # more than the engine scores at a time
TOKENS = torch.randint(1000, (1, WIDTH), generator=torch.Generator().manual_seed(0))
_columns = st.lists(st.integers(-WIDTH, WIDTH - 1), min_size=1, max_size=4).map(torch.tensor)


@settings(max_examples=12)
@given(left=st.integers(0, 8), right=st.integers(0, 8), keep=st.integers(0, WIDTH + 1) | _columns)
def test_logits_are_the_unpadded_rows_at_the_kept_columns(model, left, right, keep):
    real = slice(left, WIDTH - right)
    mask = torch.zeros_like(TOKENS)
    mask[:, real] = 1
    expected = torch.zeros(1, WIDTH, model.config.vocab_size)
    expected[0, real] = model.ling_edge.logits(TOKENS[0, real].tolist())
    kept = slice(-keep, None) if isinstance(keep, int) else keep
    torch.testing.assert_close(model(TOKENS, mask, logits_to_keep=keep).logits, expected[:, kept], atol=0.3, rtol=0)


def test_the_loss_is_the_mean_over_real_tokens(model, batch):
    rows = [ids[mask == 1] for ids, mask in zip(batch.input_ids, batch.attention_mask, strict=True)]
    losses = [F.cross_entropy(model.ling_edge.logits(row.tolist())[:-1], row[1:], reduction="none") for row in rows]
    loss, *_ = model(**batch, labels=batch.input_ids, return_dict=False)
    torch.testing.assert_close(loss, torch.cat(losses).mean())
    last = model(**batch, labels=batch.input_ids, logits_to_keep=3).loss
    torch.testing.assert_close(last, torch.cat([each[-2:] for each in losses]).mean(), atol=0.02, rtol=0)


def test_padding_on_the_right_adds_nothing_to_the_loss(model):
    mask = torch.tensor([[1, 1, 1, 0, 0]])
    padded = model(TOKENS[:, :5], mask, labels=TOKENS[:, :5])
    torch.testing.assert_close(padded.loss, model(TOKENS[:, :3], labels=TOKENS[:, :3]).loss)


def test_moving_or_casting_changes_nothing(model):
    assert model.to("cpu", torch.bfloat16).half().eval() is model
    assert model.dtype == torch.float32


@pytest.mark.parametrize(
    ("attempt", "name"),
    [
        (lambda model, ids: model(ids, labels=ids).loss.backward(), "gradients"),
        (lambda model, ids: model.train(), "training"),
        (lambda model, ids: model.requires_grad_(), "gradients"),
        (lambda model, ids: model(ids, output_attentions=True), "attention maps"),
        (lambda model, ids: model(ids, output_hidden_states=True), "hidden states"),
        (lambda model, ids: model(inputs_embeds=torch.zeros(1, 1, 128)), "inputs_embeds"),
        (lambda model, ids: model(ids, past_key_values=model(ids).past_key_values), "past_key_values"),
        (lambda model, ids: model.save_pretrained("unwritten"), "save_pretrained"),
    ],
)
def test_what_cannot_work_is_refused_by_name(model, attempt, name):
    with pytest.raises(Unsupported, match=name):
        attempt(model, TOKENS[:, :3])


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"input_ids": TOKENS[0]}, "batch, tokens"),
        ({"input_ids": TOKENS + 10_000}, "must lie between"),
        ({"input_ids": TOKENS, "attention_mask": torch.ones(1, 2)}, "attention_mask"),
        ({"input_ids": TOKENS, "labels": TOKENS[:, 1:]}, "labels"),
    ],
)
def test_bad_inputs_are_explained(model, inputs, cause):
    with pytest.raises(LingEdgeError, match=cause):
        model(**inputs)
