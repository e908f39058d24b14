"""Checks a GPU's kernels against their float32 twins while calibration runs them, on the very inputs that it has."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ling_edge.format.schemes import ROW_STEP, TILE, Matrix, Scheme
from ling_edge.kernels.interface import (
    DECODE_TOKENS,
    Backend,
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
from ling_edge.kernels.reference import ReferenceBackend
from ling_edge.runtime.guard import KernelFault

_LIMIT = 0.05  # wider than the start-up check's, since real hidden states have outliers that its random ones lack
_SAMPLED_TOKENS = 33
_ROUTED_TOKENS = 3  # fewer, as the twin expands each expert that they reach
_EXPANDED_ROWS = 32 * ROW_STEP  # at a time: a whole head would take gigabytes
_TWIN = ReferenceBackend()


class CheckedBackend:
    """Stands in for a backend, and raises KernelFault instead of returning a result that the twin contradicts.

    The first call of each operation, scheme and size is checked, and so is any call whose result is not finite.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._seen = set[object]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        extra: Matrix | None = None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        out = self._backend.linear(x, matrix, extra, norm, residual)
        matrices = [matrix, extra] if extra else [matrix]
        if rows := self._rows_to_check(out, "linear", *map(_form, matrices), norm is None, residual is None):
            pieces = [piece for whole in matrices for piece in _split(whole)]
            products = [_TWIN.linear(x[rows].cpu(), _on_host(piece), norm=_on_host(norm)) for piece in pieces]
            found = out[rows] if residual is None else out[rows] - residual[rows]
            _compare(f"{matrix.scheme.code} product", found, torch.cat(products, dim=1))
        return out

    def route(self, x: Tensor, norm: Norm, router: Router, bank: ExpertBank) -> Routes:
        routes = self._backend.route(x, norm, router, bank)
        if rows := self._rows_to_check(routes.weights, "route", _form(router.matrix)):
            twin = _TWIN.route(x[rows].cpu(), _on_host(norm), _on_host(router), bank)
            found = _spread(routes, len(router.bias))[rows]
            expected = _spread(twin, len(router.bias))
            # The median token is compared, since a right kernel too may break a near tie the other way.
            errors = (found - expected).norm(dim=1)
            row = errors.argmax() if errors.isnan().any() else errors.median(0).indices
            _compare("router", found[row], expected[row])
        return routes

    def feed_forward(self, x: Tensor, norm: Norm, mlp: Mlp, routes: Routes | None) -> Tensor:
        out = self._backend.feed_forward(x, norm, mlp, routes)
        layout = routes.bank.layout if routes else None
        if rows := self._rows_to_check(out, "feed_forward", _form(mlp.gate_up), layout, count=_ROUTED_TOKENS):
            inputs = x[rows].cpu()
            twin_routes = _routes_on_host(routes, rows) if routes else None
            expected = _TWIN.feed_forward(inputs, _on_host(norm), _on_host(mlp), twin_routes)
            name = f"{layout.scheme.code} experts" if layout else "MLP"
            _compare(name, out[rows].cpu() - inputs, expected - inputs)
        return out

    def kda(self, projected: Tensor, weights: KdaWeights, state: KdaState) -> Tensor:
        before = KdaState(*map(Tensor.clone, state))
        out = self._backend.kda(projected, weights, state)
        if self._rows_to_check(out, "kda"):
            twin_state = _on_host(before)
            _compare("KDA", out, _TWIN.kda(projected.cpu(), _on_host(weights), twin_state))
            for found, expected in zip(state, twin_state, strict=True):
                _compare("KDA's state", found, expected)
        return out

    def attend(self, query: Tensor, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> Tensor:
        out = self._backend.attend(query, compressed, weights, cache)
        if rows := self._rows_to_check(out, "attend", _form(weights.key_up), count=DECODE_TOKENS):
            twin_weights = _on_host(weights)
            entries = cache.entries.to("cpu", torch.float32, copy=True)
            twin_cache = LatentCache(entries, *(table.cpu() for table in cache[1:]))
            _TWIN.append(compressed.cpu(), twin_weights, twin_cache)
            # Each token goes alone, since the scores of all would take gigabytes.
            expected = []
            for row in rows:
                moved = twin_cache._replace(positions=twin_cache.positions + row)
                expected.append(_TWIN.attend(query[[row]].cpu(), compressed[[row]].cpu(), twin_weights, moved))
            _compare("MLA", out[rows], torch.cat(expected))
        return out

    def _rows_to_check(self, out: Tensor, *kernel: object, count: int = _SAMPLED_TOKENS) -> list[int]:
        """Returns some tokens of a result, from its first to its last, or none if it needs no check."""
        broken = (~out.sum(1).isfinite()).nonzero().flatten()[:1].tolist()
        size = len(out) <= DECODE_TOKENS, len(out).bit_length()  # which is what chooses among launches
        if (kernel, size) in self._seen:
            return broken
        self._seen.add((kernel, size))
        return broken + torch.linspace(0, len(out) - 1, min(count, len(out))).long().tolist()


def _compare(name: str, found: Tensor, expected: Tensor) -> None:
    if not expected.isfinite().all():
        return  # the weights are at fault, which calibration reports itself
    error = float((found.cpu() - expected).norm() / expected.norm().clamp_min(1e-30))
    if not error < _LIMIT:  # NaN fails too
        raise KernelFault.wrong_result(name, error)


def _form(matrix: Matrix) -> object:
    return matrix.scheme.name, matrix.rows, matrix.columns


def _split(matrix: Matrix) -> list[Matrix]:
    pieces = []
    for first in range(0, matrix.rows, _EXPANDED_ROWS):
        tiles = matrix.tiles[first // TILE : (first + _EXPANDED_ROWS) // TILE]
        pieces.append(dataclasses.replace(matrix, tiles=tiles, rows=min(_EXPANDED_ROWS, matrix.rows - first)))
    return pieces


def _spread(routes: Routes, experts: int) -> Tensor:
    """Returns each token's weight for every expert [T, E]. An expert that does not exist counts as the nearest."""
    chosen = routes.experts.cpu().long().clamp(0, experts - 1)
    return torch.zeros(len(chosen), experts).scatter(1, chosen, routes.weights.cpu())


def _routes_on_host(routes: Routes, rows: list[int]) -> Routes:
    """Returns the routes of some tokens, over a bank of only the experts that they reach."""
    bank = routes.bank
    reached, places = routes.experts[rows].unique(return_inverse=True)
    pool = bank.pool[bank.slots[reached]].cpu()
    small_bank = ExpertBank(pool, torch.arange(len(pool)), bank.layout, bank.limit)
    return Routes(small_bank, places.cpu(), routes.weights[rows].cpu())


def _on_host[Value](value: Value) -> Value:
    """Moves every tensor in a backend's weights or state."""
    moved: Any = value
    if isinstance(value, Tensor):
        moved = value.cpu()
    elif isinstance(value, Norm | KdaState):
        moved = moved._make(map(_on_host, value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, Scheme | type):
        moved = dataclasses.replace(value, **{name: _on_host(field) for name, field in vars(value).items()})
    return moved
