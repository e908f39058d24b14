"""Runs a model's passes over one state with plain launches, in the phase that the engine would choose."""

from ling_edge.kernels.interface import DECODE_TOKENS
from ling_edge.model.batch import Batch, Rows


def batch_after(state, tokens):
    """Returns a batch of the state's next tokens, and counts them in."""
    batch = Batch(state.pool, tokens)
    batch.arrange([Rows(state.slot, state.length, tokens, kept=tokens)])
    state.advance(tokens)
    return batch


def hidden_states(model, tokens, state):
    """A few tokens go through the decode kernels, and more through those of a prefill."""
    x = model.embed(tokens).to(model.backend.device)
    return model.decode(x, batch_after(state, len(x))) if len(x) <= DECODE_TOKENS else model.forward(x, state)
