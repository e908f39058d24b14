"""The multi-token prediction layer: from a position's hidden states and the next token, it guesses the one after."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from ling_edge.format.weights import Weights
from ling_edge.kernels.interface import Backend, ExpertBank, Norm
from ling_edge.model.batch import Batch
from ling_edge.model.blocks import Mla, build_layer
from ling_edge.model.loader import Loader
from ling_edge.model.state import State


class Mtp:
    """The multi-token prediction (MTP) layer, which drafts tokens for speculative decoding.

    Row p of its cache comes from the hidden states of token p and from token p + 1, so it lags the trunk's by one row.
    """

    def __init__(self, weights: Weights, backend: Backend, trunk_norm: Norm, bank: ExpertBank | None = None) -> None:
        self.backend = backend
        self.layer = weights.architecture.layers
        self._trunk_norm = trunk_norm
        attention, self.feed_forward = build_layer(weights, backend, self.layer, bank)
        assert isinstance(attention, Mla)
        self.attention = attention
        load = Loader.of_layer(weights, backend.device, self.layer)
        self._token_norm = load.norm("enorm")
        self._hidden_norm = load.norm("hnorm")
        self.norm = load.norm("final_layernorm")
        self._projection = load.matrix("eh_proj")

    def remember_prefill(self, embedded: Tensor, hidden_states: Tensor, state: State) -> None:
        """Keeps its cache level with the trunk's, from a prefill's input and output."""
        last = state.pool.by_layer[self.layer][state.slot]
        preceding = [last[None], hidden_states[:-1]]
        if state.length == 0:  # nothing precedes the first token
            embedded = embedded[1:]
            del preceding[0]
        if len(embedded):
            self.attention.remember(self._join(embedded, partial(torch.cat, preceding), self._trunk_norm), state)
        for piece in state.pieces(self.layer, hidden_states):
            self.backend.enqueue(partial(last.copy_, piece[-1]))

    def remember_step(self, embedded: Tensor, hidden_states: Tensor, batch: Batch) -> None:
        """Does the same after a decode pass."""
        batch.uncommitted[self.layer] = hidden_states
        preceding = partial(self._select, batch, batch.preceding)
        self.attention.remember(self._join(embedded, preceding, self._trunk_norm), batch)
        self.commit(batch)

    def commit(self, batch: Batch) -> None:
        last = batch.pool.by_layer[self.layer]
        self.backend.enqueue(lambda: last.copy_(self._select(batch, batch.newest)))

    def guess(self, embedded: Tensor, preceding: Tensor, batch: Batch, deeper: bool) -> Tensor:
        """Returns the hidden states [1, D] for the token after `embedded`. The head takes them through `norm`.

        `preceding` are the trunk's last hidden states or, for a `deeper` guess, what the guess before returned.
        """
        joined = self._join(embedded, lambda: preceding, self.norm if deeper else self._trunk_norm)
        return self.feed_forward(self.attention(joined, batch))

    def _select(self, batch: Batch, indices: Tensor) -> Tensor:
        return torch.cat([batch.pool.by_layer[self.layer], batch.uncommitted[self.layer]]).index_select(0, indices)

    def _join(self, embedded: Tensor, preceding: Callable[[], Tensor], norm: Norm) -> Tensor:
        """`preceding` gathers the hidden states, which exist only once the backend has come this far."""
        joined = embedded.new_empty(len(embedded), 2 * embedded.shape[1])

        def normed(x: Tensor, norm: Norm) -> Tensor:
            return rms_norm(x, x.shape[1:], *norm)

        def join() -> None:
            hidden = normed(normed(preceding(), norm), self._hidden_norm)
            torch.cat([normed(embedded, self._token_norm), hidden], dim=1, out=joined)

        self.backend.enqueue(join)
        return self.backend.linear(joined, self._projection)
