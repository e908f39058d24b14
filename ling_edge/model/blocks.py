"""The three residual blocks that Ling's layers are made of. Each takes and returns hidden states [T, D]."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ling_edge.format.weights import Weights
from ling_edge.kernels.interface import Backend, ExpertBank, KdaWeights, LatentCache, MlaWeights, Mlp, Router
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

    def __call__(self, x: Tensor, state: State, advance: bool) -> Tensor:
        projected = self.backend.linear(x, self.qkvfg, self.beta, self.norm)
        if not advance:
            state.uncommitted[self.layer] = projected
        recurrent = state.recurrent[self.layer]
        mixed = [
            self.backend.kda(rows, self.weights, recurrent, advance) for rows in state.pieces(self.layer, projected)
        ]
        if state.marks:
            whole = x.new_empty(len(x), self.output.columns)
            self.backend.enqueue(partial(torch.cat, mixed, out=whole))
            mixed = [whole]
        return self.backend.linear(mixed[0], self.output, residual=x)

    def commit(self, state: State, count: int) -> None:
        self.backend.kda(state.uncommitted[self.layer][:count], self.weights, state.recurrent[self.layer], True)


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

    def __call__(self, x: Tensor, state: State, advance: bool) -> Tensor:
        return self.over(x, state.caches[self.layer])

    def remember(self, x: Tensor, state: State) -> None:
        """Writes the entries of x into the cache, without attending."""
        compressed = self.backend.linear(x, self.compress, norm=self.norm)
        skipped = self.query.columns if self.query_norm else 0
        self.backend.append(compressed[:, skipped:], self.weights, state.caches[self.layer])

    def over(self, x: Tensor, cache: LatentCache) -> Tensor:
        """Runs the block over the given cache."""
        if self.query_norm:
            joined = self.backend.linear(x, self.compress, norm=self.norm)
            split = self.query.columns
            query = self.backend.linear(joined[:, :split], self.query, norm=self.query_norm)
        else:
            joined = self.backend.linear(x, self.query, self.compress, self.norm)
            split = self.query.rows
            query = joined[:, :split]
        mixed = self.backend.attend(query, joined[:, split:], self.weights, cache)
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
