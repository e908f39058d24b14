"""The three residual blocks that Ling's layers are made of. Each takes and returns hidden states [T, D]."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ling_edge.format.weights import Weights
from ling_edge.kernels.interface import Backend, ExpertBank, KdaWeights, MlaWeights, Mlp, Router
from ling_edge.model.batch import Batch
from ling_edge.model.loader import Loader
from ling_edge.model.state import State


class Kda:
    """A block of Kimi Delta Attention, a linear attention whose recurrent state has a fixed size."""

    def __init__(self, backend: Backend, load: Loader, layer: int) -> None:
        self.backend = backend
        self.layer = layer
        self.norm = load.norm("attention_norm")
        self.qkvfg = load.matrix("qkvfg")
        self.beta = load.matrix("beta")
        self.output = load.matrix("output")
        self.weights = KdaWeights(
            convolution=load.tensor("convolution"),
            decay_rate=load.tensor("decay_log_rate").exp(),
            decay_bias=load.tensor("decay_bias"),
            decay_floor=load.weights.architecture.decay_floor,
            norm=load.norm("output_norm"),
        )

    def __call__(self, x: Tensor, state: State | Batch) -> Tensor:
        projected = self.backend.linear(x, self.qkvfg, self.beta, self.norm)
        if isinstance(state, Batch):
            state.uncommitted[self.layer] = projected
            mixed = self.step(state)
        else:
            mixed = self._prefill(projected, state)
        return self.backend.linear(mixed, self.output, residual=x)

    def step(self, batch: Batch) -> Tensor:
        """Runs the recurrence over the rows that were last projected."""
        return self.backend.kda_step(
            batch.uncommitted[self.layer], self.weights, batch.pool.kda[self.layer], batch.runs
        )

    def _prefill(self, projected: Tensor, state: State) -> Tensor:
        recurrent = state.recurrent(self.layer)
        mixed = [self.backend.kda(rows, self.weights, recurrent) for rows in state.pieces(self.layer, projected)]
        if not state.marks:
            return mixed[0]
        whole = projected.new_empty(len(projected), self.output.columns)
        self.backend.enqueue(partial(torch.cat, mixed, out=whole))
        return whole


class Mla:
    """A block of multi-head latent attention, which caches one compressed entry for each token."""

    def __init__(self, backend: Backend, load: Loader, layer: int) -> None:
        self.backend = backend
        self.layer = layer
        self.norm = load.norm("attention_norm")
        self.query = load.matrix("query")
        self.compress = load.matrix("compress")
        self.output = load.matrix("output")
        self.query_norm = load.norm("query_norm") if load.weights.architecture.query_rank else None
        self.weights = MlaWeights(load.norm("latent_norm"), load.matrix("key_up"), load.matrix("value_up"))

    def remember(self, x: Tensor, state: State | Batch) -> None:
        """Writes the entries of x into the cache, without attending."""
        compressed = self.backend.linear(x, self.compress, norm=self.norm)
        skipped = self.query.columns if self.query_norm else 0
        self.backend.append(compressed[:, skipped:], self.weights, state.cache(self.layer))

    def __call__(self, x: Tensor, state: State | Batch) -> Tensor:
        if self.query_norm:
            joined = self.backend.linear(x, self.compress, norm=self.norm)
            split = self.query.columns
            query = self.backend.linear(joined[:, :split], self.query, norm=self.query_norm)
        else:
            joined = self.backend.linear(x, self.query, self.compress, self.norm)
            split = self.query.rows
            query = joined[:, :split]
        mixed = self.backend.attend(query, joined[:, split:], self.weights, state.cache(self.layer))
        return self.backend.linear(mixed, self.output, residual=x)


class FeedForward:
    """A feed-forward block: either a dense MLP, or a shared expert beside routed ones."""

    def __init__(self, backend: Backend, load: Loader, layer: int, bank: ExpertBank | None = None) -> None:
        """Without a `bank`, all of the routed experts are loaded."""
        a = load.weights.architecture
        self.backend = backend
        self.norm = load.norm("mlp_norm")
        self.mlp = Mlp(load.matrix("gate_up"), load.matrix("down"), a.mlp_limit(layer))
        self.routing: tuple[Router, ExpertBank] | None = None
        if a.is_moe(layer):
            if bank is None:
                slots = torch.arange(a.experts, dtype=torch.int32, device=backend.device)
                layout = load.weights.record_layout(f"{load.prefix}experts")
                bank = ExpertBank(load.tensor("experts"), slots, layout, a.expert_limit(layer))
            router = Router(
                load.matrix("router"),
                load.tensor("router_bias"),
                a.groups,
                a.groups_per_token,
                a.experts_per_token,
                a.routed_scale,
            )
            self.routing = router, bank

    def __call__(self, x: Tensor, observe: Callable[[Tensor], object] | None = None) -> Tensor:
        """`observe` is told the experts [T, R] that were chosen, if there are any."""
        routes = self.backend.route(x, self.norm, *self.routing) if self.routing else None
        if routes and observe:
            observe(routes.experts)
        return self.backend.feed_forward(x, self.norm, self.mlp, routes)


def build_layer(
    weights: Weights, backend: Backend, layer: int, bank: ExpertBank | None = None
) -> tuple[Kda | Mla, FeedForward]:
    load = Loader.of_layer(weights, backend.device, layer)
    attention = Mla if weights.architecture.is_mla(layer) else Kda
    return attention(backend, load, layer), FeedForward(backend, load, layer, bank)
