import numpy as np
import torch
from torch import Tensor

from ling_edge.format.architecture import HEAD, LATENT, ROPE
from ling_edge.format.schemes import SCHEMES, TILE, Matrix, Scheme
from ling_edge.kernels import reference
from ling_edge.kernels.cpu import attention, matmul, routing
from ling_edge.kernels.cpu.compilation import THREADS, Bytes, Floats, Ints
from ling_edge.kernels.cpu.kda import kda
from ling_edge.kernels.interface import (
    CACHE_WIDTH,
    DECODE_TOKENS,
    ExpertBank,
    KdaState,
    KdaWeights,
    LatentCache,
    MlaWeights,
    Mlp,
    Norm,
    Router,
    Routes,
)

_NO_NORM, _NO_CHOICE = np.empty(0, np.float32), np.empty(0, np.int32)
_SCHEME_NUMBERS = {scheme.code: number for number, scheme in enumerate(SCHEMES)}


def _empty(*shape: int) -> Floats:
    return np.empty(shape, np.float32)


def _operand(x: Floats, scheme: Scheme, norm: Norm | None) -> Floats:
    form = matmul.operand_form(scheme)
    operand = _empty(len(x), matmul.operand_width(x.shape[1], form))
    matmul.normalize(x, norm.weight.numpy() if norm else _NO_NORM, norm.epsilon if norm else 0.0, form, operand)
    return operand


def _multiply(tiles: Bytes, scheme: Scheme, columns: int, choice: Ints, operand: Floats, out: Floats) -> None:
    matmul.multiply(tiles, _SCHEME_NUMBERS[scheme.code], columns, choice, operand, out, THREADS)


def _swiglu(gate_up: Bytes, down: Bytes, scheme: Scheme, limit: float, choice: Ints, x: Floats) -> Floats:
    count, width, hidden = len(choice) or len(x), gate_up.shape[1] * TILE // 2, down.shape[1] * TILE
    projected, out, form = _empty(count, 2 * width), _empty(count, hidden), matmul.operand_form(scheme)
    _multiply(gate_up, scheme, hidden, choice, x, projected)
    operand = _empty(count, matmul.operand_width(width, form))
    matmul.activate(projected, limit, form, operand)
    _multiply(down, scheme, width, choice, operand, out)
    return out


def _per_head(matrix: Matrix, heads: int, x: Floats) -> Floats:
    """Row t H + h of x goes through the h-th block of the matrix's rows. Float rows are an operand as they lie."""
    blocks = matrix.tiles.numpy().reshape(heads, -1, matrix.tiles.shape[1])
    out = _empty(len(x), matrix.rows // heads)
    _multiply(blocks, matrix.scheme, matrix.columns, np.arange(len(x), dtype=np.int32) % heads, x, out)
    return out


def _linear(x: Floats, parts: tuple[Matrix, ...], norm: Norm | None) -> Floats:
    """The last part's rows come with their padding."""
    out, start = _empty(len(x), sum(len(part.tiles) for part in parts) * TILE), 0
    for part in parts:
        operand = _operand(x, part.scheme, norm)
        _multiply(part.tiles.numpy()[None], part.scheme, part.columns, _NO_CHOICE, operand, out[:, start:])
        start += part.rows
    return out


class CpuBackend:
    device = torch.device("cpu")
    cache_dtype = torch.float32
    prefill_chunk = 512
    draw = staticmethod(reference.draw)

    def embed(self, table: Tensor, token: Tensor) -> Tensor:
        return table[token].float()

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        extra: Matrix | None = None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        out = _linear(x.numpy(), (matrix, extra) if extra else (matrix,), norm)
        if residual is not None:
            out += residual.numpy()
        return torch.from_numpy(out[:, : matrix.rows + (extra.rows if extra else 0)])

    def route(self, x: Tensor, norm: Norm, router: Router, bank: ExpertBank) -> Routes:
        logits, weights = _linear(x.numpy(), (router.matrix,), norm), _empty(len(x), router.experts_per_token)
        experts = np.empty(weights.shape, np.int32)
        routing.select(
            logits, router.bias.numpy(), router.groups, router.groups_per_token, router.scale, experts, weights
        )
        return Routes(bank, torch.from_numpy(experts), torch.from_numpy(weights))

    def feed_forward(self, x: Tensor, norm: Norm, mlp: Mlp, routes: Routes | None) -> Tensor:
        inputs, scheme = x.numpy(), mlp.gate_up.scheme
        operand = _operand(inputs, scheme, norm)
        gate_up, down = mlp.gate_up.tiles.numpy()[None], mlp.down.tiles.numpy()[None]
        out = _swiglu(gate_up, down, scheme, mlp.limit, _NO_CHOICE, operand)
        out += inputs
        if routes:
            bank, layout = routes.bank, routes.bank.layout
            if matmul.operand_form(layout.scheme) != matmul.operand_form(scheme):
                operand = _operand(inputs, layout.scheme, norm)
            pool = bank.pool.numpy()
            gate_up = pool[:, : layout.down_offset].reshape(len(pool), 2 * layout.width // TILE, -1)
            down = pool[:, layout.down_offset : layout.used_bytes].reshape(len(pool), layout.hidden // TILE, -1)
            choice = bank.slots.numpy()[routes.experts.numpy().ravel()]
            routed = _swiglu(gate_up, down, layout.scheme, bank.limit, choice, operand)
            routing.add_routed(routed, routes.weights.numpy(), out)
        return torch.from_numpy(out)

    def kda(self, projected: Tensor, weights: KdaWeights, state: KdaState, advance: bool) -> Tensor:
        window, memory = (tensor.numpy() if advance else tensor.numpy().copy() for tensor in state)
        decay = weights.decay_rate.numpy(), weights.decay_bias.numpy(), weights.decay_floor
        norm = weights.norm.weight.numpy(), weights.norm.epsilon
        out = _empty(len(projected), len(memory) * HEAD)
        kda(projected.numpy(), weights.convolution.numpy(), *decay, *norm, window, memory, out)
        return torch.from_numpy(out)

    def attend(self, query: Tensor, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> Tensor:
        queries, latents, norm = query.numpy(), compressed.numpy(), weights.latent_norm
        tokens, heads = len(queries), queries.shape[1] // (HEAD + ROPE)
        place = cache.rotations.numpy(), int(cache.position), cache.entries.numpy()
        attention.append(latents, norm.weight.numpy(), norm.epsilon, *place)
        absorbed = _per_head(weights.key_up, heads, queries.reshape(tokens * heads, -1)[:, :HEAD])
        splits = THREADS if tokens <= DECODE_TOKENS else 1
        head_blocks = -(-heads // attention.HEAD_LANES)
        partials = _empty(tokens, head_blocks, splits, attention.PARTIAL_ROWS, attention.HEAD_LANES)
        attention.attend(queries, absorbed, *place, partials, THREADS)
        mixed = _empty(tokens * heads, LATENT)
        attention.merge(partials, latents[:, CACHE_WIDTH:], mixed)
        return torch.from_numpy(_per_head(weights.value_up, heads, mixed).reshape(tokens, -1))
