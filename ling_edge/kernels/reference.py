"""The slow, obvious float32 twin of every kernel. It is their specification."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu

from ling_edge.format.architecture import HEAD, LATENT, ROPE, TAPS
from ling_edge.format.schemes import Matrix
from ling_edge.kernels.interface import (
    ATTENTION_SCALE,
    CACHE_WIDTH,
    PAGE,
    UNIT_EPSILON,
    ExpertBank,
    KdaState,
    KdaWeights,
    LatentCache,
    MlaWeights,
    Mlp,
    Norm,
    Router,
    Routes,
    SamplingBuffers,
)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def activate(projected: Tensor, limit: float) -> Tensor:
    gate, up = projected.chunk(2, dim=-1)
    return silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def swiglu(x: Tensor, mlp: Mlp) -> Tensor:
    return activate(x @ mlp.gate_up.dequantize().T, mlp.limit) @ mlp.down.dequantize().T


def l2_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPSILON)


def candidates(logits: Tensor, buffers: SamplingBuffers) -> tuple[Tensor, Tensor]:
    """Returns tokens, likeliest first, and their weights: 0 where they are cut off, and NaN if any score is."""
    scores, tokens = (logits + buffers.bias).topk(buffers.width)
    temperature, top_p, top_k = buffers.settings
    scores = scores.double()
    weights = ((scores - scores[0]) / temperature).exp()
    # Multiplying by a mask keeps NaN, where filling with zeros would hide it.
    weights = weights * (torch.arange(buffers.width, device=scores.device) < top_k)
    total = weights.cumsum(0)
    in_top_p = total - weights < top_p * total[-1]
    return tokens, weights * in_top_p


def draw(logits: Tensor, buffers: SamplingBuffers, index: int) -> Tensor:
    """Samples a token. It reads nothing back, so it also serves a GPU for widths that its kernel does not take."""
    tokens, weights = candidates(logits, buffers)
    total = weights.cumsum(0)
    threshold = buffers.uniforms[index] * total[-1]
    place = (total[:-1] <= threshold).sum(0, keepdim=True)
    return torch.where(total[-1].isfinite(), tokens.index_select(0, place), -1)


def _sequences(cache: LatentCache, tokens: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields, for each of the S places, its rows of the pass, their positions, and its cache's rows up to them."""
    count = tokens // len(cache.slots)
    for number, (slot, start) in enumerate(zip(cache.slots.tolist(), cache.positions.tolist(), strict=True)):
        positions = torch.arange(start + count)
        cache_rows = cache.page_table[slot, positions // PAGE] * PAGE + positions % PAGE
        yield slice(number * count, (number + 1) * count), positions[start:], cache_rows


class ReferenceBackend:
    """Implements `Backend` in plain float32 torch on the CPU."""

    device = torch.device("cpu")
    cache_dtype = torch.float32
    prefill_chunk = 512
    draw = staticmethod(draw)

    def defer[Result](self, work: Callable[[], Result], /) -> Result:
        return work()

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        return work

    def enqueue(self, work: Callable[[], object]) -> None:
        work()

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        return table[tokens].float()

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        extra: Matrix | None = None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = rms_norm(x, norm) if norm else x
        out = torch.cat([x @ part.dequantize().T for part in (matrix, extra) if part], dim=1)
        return out if residual is None else out + residual

    def score(self, x: Tensor, head: Matrix, norm: Norm, buffers: SamplingBuffers) -> Tensor:
        return self.linear(x, head, norm=norm)

    def route(self, x: Tensor, norm: Norm, router: Router, bank: ExpertBank) -> Routes:
        scores = self.linear(x, router.matrix, norm=norm).sigmoid()
        grouped = (scores + router.bias).unflatten(1, (router.groups, -1))
        group_scores = grouped.topk(2).values.sum(-1)
        best_groups = group_scores.topk(router.groups_per_token).indices
        closed = torch.ones(len(x), router.groups, dtype=torch.bool).scatter(1, best_groups, False)
        eligible = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
        experts = eligible.topk(router.experts_per_token).indices
        weights = scores.gather(1, experts)
        return Routes(bank, experts.int(), weights / (weights.sum(1, keepdim=True) + 1e-20) * router.scale)

    def feed_forward(self, x: Tensor, norm: Norm, mlp: Mlp, routes: Routes | None) -> Tensor:
        normed = rms_norm(x, norm)
        out = x + swiglu(normed, mlp)
        if routes:
            bank = routes.bank
            for expert in routes.experts.unique():
                tokens, places = torch.where(routes.experts == expert)
                gate_up, down = bank.layout.matrices(bank.pool[bank.slots[expert]])
                routed = Mlp(gate_up, down, bank.limit)
                out[tokens] += routes.weights[tokens, places, None] * swiglu(normed[tokens], routed)
        return out

    def kda(self, projected: Tensor, weights: KdaWeights, state: KdaState) -> Tensor:
        tokens = len(projected)
        heads = len(state.memory)
        mixed, forget, gate, beta = projected.split([3 * heads * HEAD, heads * HEAD, heads * HEAD, heads], dim=1)
        history = torch.cat([state.window, mixed])
        mixed = silu((history.unfold(0, TAPS, 1) * weights.convolution.T).sum(-1))
        query, key, value = mixed.view(tokens, 3, heads, HEAD).unbind(1)
        query = l2_norm(query)
        key = l2_norm(key)
        decay = self.log_decay(forget.unflatten(1, (heads, HEAD)), weights).exp()
        memory = state.memory
        out = torch.empty(tokens, heads, HEAD)
        for t in range(tokens):
            memory = memory * decay[t, :, :, None]
            surprise = value[t] - torch.einsum("hk,hkv->hv", key[t], memory)
            memory = memory + key[t, :, :, None] * (beta[t, :, None].sigmoid() * surprise)[:, None]
            out[t] = torch.einsum("hk,hkv->hv", query[t] * HEAD**-0.5, memory)
        state.window.copy_(history[tokens:])
        state.memory.copy_(memory)
        return rms_norm(out, weights.norm).flatten(1) * gate.sigmoid()

    def kda_step(self, projected: Tensor, weights: KdaWeights, pool: KdaState, runs: Tensor) -> Tensor:
        out = torch.zeros(len(projected), len(weights.decay_bias))
        for slot, first, length, advance in runs.tolist():
            if length:
                state = KdaState(*(part[slot] if advance else part[slot].clone() for part in pool))
                out[first : first + length] = self.kda(projected[first : first + length], weights, state)
        return out

    def log_decay(self, forget: Tensor, weights: KdaWeights) -> Tensor:
        """Returns the logarithm of KDA's decay for the forget gate's inputs [T, H, 128]."""
        shifted = forget + weights.decay_bias.view(-1, HEAD)
        return weights.decay_floor * torch.sigmoid(weights.decay_rate[:, None] * shifted)

    def rotate(self, x: Tensor, rotations: Tensor) -> Tensor:
        """Applies RoPE: it turns adjacent pairs of x [T, heads, 64] by rotations [T, 32, 2]."""
        even, odd = x[..., 0::2], x[..., 1::2]
        cos, sin = rotations[:, None].unbind(-1)
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2)

    def append(self, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> None:
        for rows, positions, cache_rows in _sequences(cache, len(compressed)):
            latents = rms_norm(compressed[rows, :LATENT], weights.latent_norm)
            keys = self.rotate(compressed[rows, None, LATENT:CACHE_WIDTH], cache.rotations[positions])[:, 0]
            cache.entries[cache_rows[positions]] = torch.cat([latents, keys], dim=1)

    def attend(self, query: Tensor, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> Tensor:
        self.append(compressed, weights, cache)
        plain, turned = query.unflatten(1, (-1, HEAD + ROPE)).split([HEAD, ROPE], dim=-1)
        absorbed = torch.einsum("thk,hlk->thl", plain, weights.key_up.dequantize().view(-1, LATENT, HEAD))
        mixed = torch.empty_like(absorbed)
        for rows, positions, cache_rows in _sequences(cache, len(query)):
            entries = cache.entries[cache_rows]
            rotated = self.rotate(turned[rows], cache.rotations[positions])
            scores = torch.cat([absorbed[rows], rotated], dim=-1) @ entries.T
            future = torch.arange(len(entries)) > positions[:, None, None]
            scores = (scores * ATTENTION_SCALE).masked_fill(future, -torch.inf)
            mixed[rows] = scores.softmax(-1) @ entries[:, :LATENT]
        values = torch.einsum("thl,hvl->thv", mixed, weights.value_up.dequantize().view(-1, HEAD, LATENT))
        return (values * compressed[:, CACHE_WIDTH:, None].sigmoid()).flatten(1)
