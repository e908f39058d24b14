import gc
import math
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ling_edge.format.architecture import HEAD, LATENT, ROPE, WIDTH_STEP
from ling_edge.format.schemes import ROTATED, TILE, Matrix
from ling_edge.kernels import reference
from ling_edge.kernels.cuda import activations, attention, kda, matmul, matvec, routing, sampling
from ling_edge.kernels.cuda.cache import embed
from ling_edge.kernels.cuda.tuning import Launch, Tuning
from ling_edge.kernels.interface import (
    DECODE_TOKENS,
    LEAST_DRAW_WIDTH,
    ExpertBank,
    ExpertBatch,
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

_TALL = 4096  # rows
_STRIP = 512  # columns: a group of the Hadamard transform for each thread of a warp
_NO_NORM = (None, 0.0)


class _Operand(NamedTuple):
    values: Tensor  # [rows, columns]
    scales: Tensor  # [rows]


def _padded_rows(matrix: Matrix) -> int:
    return len(matrix.tiles) * TILE


class CudaBackend:
    cache_dtype = torch.float16
    prefill_chunk = 4096

    def __init__(self, device: torch.device, tuning: Tuning | None = None) -> None:
        self.device = device
        self.tuning = tuning or Tuning()
        self.overlap = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._capturing: torch.cuda.Stream | None = None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
        kernel[grid](*arguments, **settings, **self.options(kernel))

    def options(self, kernel: Any) -> dict[str, bool]:
        overlap = {"OVERLAP": self.overlap, "launch_pdl": self.overlap} if "OVERLAP" in kernel.arg_names else {}
        return {"enable_fp_fusion": True, **overlap}  # Triton 3.10 turns fusion off by default

    def defer(self, work: Callable[[], Tensor], /) -> Tensor:
        return work()

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """As a CUDA graph. Its kernels must have run before, since a capture cannot compile."""
        if self.device.type != "cuda":  # Triton's interpreter
            return work
        collecting = gc.isenabled()
        try:
            gc.disable()  # a collection could free another graph, which breaks a capture
            return self._capture(work).replay
        finally:
            if collecting:
                gc.enable()

    def _capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        # Graphs share their scratch memory, so none may be replayed while the result of a later one is in use.
        graph = torch.cuda.CUDAGraph()
        pool = next((earlier.pool() for earlier in self._graphs), None)
        self._capturing = self._capturing or torch.cuda.Stream()
        # Not torch.cuda.graph: it collects garbage and empties the allocator's cache, which holds the prefill's memory.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._capturing):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        self._graphs.add(graph)
        return graph

    def enqueue(self, work: Callable[[], object]) -> None:
        work()

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        out = self.empty(len(tokens), hidden := table.shape[1])
        self.launch(embed, (hidden // WIDTH_STEP, len(tokens)), table, tokens, out, hidden, WIDTH_STEP, num_warps=1)
        return out

    def draw(self, logits: Tensor, buffers: SamplingBuffers, position: Tensor) -> Tensor:
        if buffers.width != LEAST_DRAW_WIDTH:
            return reference.draw(logits, buffers, position)
        blocks = cdiv(len(logits), self.tuning.shortlist["BLOCK"])
        keys = self.empty(blocks * buffers.width, dtype=torch.int64)
        token = self.empty(1, dtype=torch.int64)
        self.launch(
            sampling.shortlist,
            (blocks,),
            logits,
            buffers.bias,
            keys,
            len(logits),
            buffers.width,
            **self.tuning.shortlist,
        )
        shape = len(keys), next_power_of_2(len(keys)), buffers.width
        self.launch(sampling.draw, (1,), keys, buffers.settings, buffers.uniforms, position, token, *shape, num_warps=8)
        return token

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        extra: Matrix | None = None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        out = self.empty(len(x), _padded_rows(matrix) + (_padded_rows(extra) if extra else 0))
        if len(x) <= DECODE_TOKENS:
            self._matvec(x, matrix, out, extra=extra, norm=norm, residual=residual)
        else:
            operand = self._prepare(x, norm=norm)
            self._matmul(operand, matrix, out, self.tuning.matmul, residual=residual)
            if extra:
                self._matmul(operand, extra, out[:, matrix.rows :], self.tuning.matmul)
        return out[:, : matrix.rows + (extra.rows if extra else 0)]

    def score(self, x: Tensor, head: Matrix, norm: Norm, buffers: SamplingBuffers) -> Tensor:
        return self.linear(x, head, norm=norm)

    def route(self, x: Tensor, norm: Norm, router: Router, bank: ExpertBank) -> Routes:
        tokens, hidden = x.shape
        count = router.experts_per_token
        logits = self.empty(tokens, _padded_rows(router.matrix))
        inputs = None
        strip = math.gcd(hidden, _STRIP)
        if tokens <= DECODE_TOKENS:
            self._matvec(x, router.matrix, logits, norm=norm)
            inputs = self.empty(tokens, hidden)
        else:
            operand = self._prepare(x, norm=norm, dtype=torch.float32)
            self._matmul(operand, router.matrix, logits, self.tuning.router_matmul)
        routes = Routes(bank, self.empty(tokens, count, dtype=torch.int32), self.empty(tokens, count), inputs)
        arguments = logits, logits.stride(0), router.bias, router.scale, *routes[1:], x, *norm
        shape = router.groups, len(router.bias) // router.groups, router.groups_per_token, count
        readying = hidden, next_power_of_2(hidden), strip, bank.layout.scheme is ROTATED
        grid = tokens, 1 if inputs is None else 1 + hidden // strip
        self.launch(routing.select, grid, *arguments, *shape, *readying, num_warps=1)
        return routes

    def feed_forward(self, x: Tensor, norm: Norm, mlp: Mlp, routes: Routes | None) -> Tensor:
        if len(x) <= DECODE_TOKENS:
            return self._fused_feed_forward(x, norm, mlp, routes)
        operand = self._prepare(x, norm=norm)
        projected = self.empty(len(x), mlp.gate_up.rows)
        out = self.empty(*x.shape)
        self._matmul(operand, mlp.gate_up, projected, self.tuning.matmul)
        self._matmul(self._prepare(projected, limit=mlp.limit), mlp.down, out, self.tuning.matmul, residual=x)
        if routes:
            rotate = routes.bank.layout.scheme is ROTATED
            self._add_grouped_experts(self._prepare(x, norm=norm, rotate=True) if rotate else operand, routes, out)
        return out

    def kda(self, projected: Tensor, weights: KdaWeights, state: KdaState, advance: bool) -> Tensor:
        tokens = len(projected)
        heads = len(state.memory)
        tuning = self.tuning
        width = heads * HEAD
        chunks = cdiv(tokens, kda.CHUNK.value)
        source = (projected, projected.stride(0), tokens, state.window)
        out = self.empty(tokens, width)
        gates = weights.convolution, weights.decay_rate, weights.decay_bias, weights.decay_floor
        target = int(advance), out, width
        if tokens <= DECODE_TOKENS:
            memories = self.empty(heads, DECODE_TOKENS, kda.STEP_INPUTS.value, HEAD), state.memory
            self.launch(kda.step, (heads,), *source, *gates, *weights.norm, *memories, *target, **tuning.kda_step)
            return out
        size = kda.CHUNK.value
        factors = [self.empty(heads, chunks, n) for n in (kda.FACTORS.value * size * HEAD, size * size, HEAD)]
        self.launch(kda.factor_chunks, (chunks, heads), *source, *gates, *factors, width, **tuning.kda_factor)
        grid = heads, HEAD // tuning.kda_scan["STRIP"]
        self.launch(kda.scan_chunks, grid, *factors, tokens, state.memory, *target, **tuning.kda_scan)
        self.launch(kda.finish_chunks, (chunks, heads), *source, *weights.norm, *target)
        return out

    def append(self, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> None:
        self.launch(
            attention.append, (len(compressed),), compressed, compressed.stride(0), *weights.latent_norm, *cache
        )

    def attend(self, query: Tensor, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> Tensor:
        tokens = len(query)
        heads = query.shape[1] // (HEAD + ROPE)
        source = (compressed, compressed.stride(0))
        settings = self.tuning.decode_attention if tokens <= DECODE_TOKENS else self.tuning.prefill_attention
        rows = tokens * heads
        splits = settings["SPLITS"]
        self.append(compressed, weights, cache)
        absorbed = self._per_head(query.unflatten(1, (heads, -1))[..., :HEAD], weights.key_up)
        partials = self.empty(rows, splits, LATENT), self.empty(rows, splits)
        grid = cdiv(rows, settings["ROWS"]), splits
        self.launch(
            attention.attend, grid, query, query.stride(0), absorbed, tokens, *cache, *partials, heads, **settings
        )
        mixed = self.empty(tokens, heads, LATENT)
        columns = LATENT if splits == 1 else HEAD
        shape = heads, splits, settings["BLOCK"], columns
        self.launch(attention.merge, (rows, LATENT // columns), *partials, cache.position, *source, mixed, *shape)
        return self._per_head(mixed, weights.value_up)

    def _per_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Each head of x [T, H, columns] goes through its own block of the matrix's rows."""
        out = self.empty(len(x), matrix.rows)
        if len(x) <= DECODE_TOKENS:
            self._matvec(x, matrix, out)
        else:
            self._matmul(self._prepare(x.flatten(0, 1)), matrix, out, self.tuning.matmul)
        return out

    def _matvec(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        extra: Matrix | None = None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> None:
        rows = out.shape[1]
        settings = self.tuning.tall_matvec if rows >= _TALL else self.tuning.short_matvec
        self.launch(
            matvec.linear,
            (len(x), rows // settings["ROWS"]),
            *(x, x.stride(0), *(norm or _NO_NORM), matrix.tiles, extra and extra.tiles, residual, out, rows),
            CODE=matrix.scheme.code,
            EXTRA_CODE=extra and extra.scheme.code,
            MATRIX_ROWS=matrix.rows,
            COLUMNS=matrix.columns,
            HEAD_ROWS=rows // x.shape[1] if x.ndim == 3 else rows,
            HEAD_STRIDE=x.stride(1) if x.ndim == 3 else 0,
            **settings,
        )

    def _fused_feed_forward(self, x: Tensor, norm: Norm, mlp: Mlp, routes: Routes | None) -> Tensor:
        tokens, hidden = x.shape
        tuning = self.tuning
        shape: dict[str, Any] = {"HIDDEN": hidden, "MLP_CODE": mlp.down.scheme.code, "MLP_WIDTH": mlp.down.columns}
        if routes:
            bank = routes.bank
            layout = routes.bank.layout
            count = routes.experts.shape[1]
            if bank.supply:
                bank.supply.fetch(routes.experts)
            shape |= {"CODE": layout.scheme.code, "WIDTH": layout.width, "ROUTES": count}
            shape |= {"pool": bank.pool, "slots": bank.slots, "experts": routes.experts}
            shape |= {"RECORD_BYTES": layout.record_bytes}
            first = {"weights": routes.weights, "inputs": routes.inputs, "limit": bank.limit}
            second = {"DOWN_OFFSET": layout.down_offset}
        else:
            shape |= dict.fromkeys(("pool", "slots", "experts", "CODE", "RECORD_BYTES")) | {"WIDTH": 0, "ROUTES": 0}
            first, second = {"weights": None, "inputs": None, "limit": 0.0}, {"DOWN_OFFSET": 0}
        width = shape["MLP_WIDTH"] + shape["ROUTES"] * shape["WIDTH"]
        activated = self.empty(tokens, width)
        out = self.empty(tokens, hidden)
        grid = tokens, width // tuning.gate_up["ROWS"]
        arguments = x, *norm, mlp.gate_up.tiles, mlp.limit, activated
        self.launch(matvec.gate_up, grid, *arguments, **shape, **first, **tuning.gate_up)
        grid = tokens, hidden // tuning.down["ROWS"]
        self.launch(matvec.down, grid, x, activated, mlp.down.tiles, out, **shape, **second, **tuning.down)
        return out

    def _prepare(
        self,
        x: Tensor,
        norm: Norm | None = None,
        limit: float | None = None,
        dtype: torch.dtype = torch.float16,
        rotate: bool = False,
    ) -> _Operand:
        count = len(x)
        columns = x.shape[1] if limit is None else x.shape[1] // 2
        operand = _Operand(self.empty(count, columns, dtype=dtype), self.empty(count))
        padded = next_power_of_2(columns)
        rows = cdiv(2048, padded)
        arguments = x, x.stride(0), count, *(norm or _NO_NORM), limit, *operand, columns, rows, padded, rotate
        self.launch(activations.prepare, (cdiv(count, rows),), *arguments, num_warps=8 if padded > 2048 else 4)
        return operand

    def _matmul(
        self, operand: _Operand, matrix: Matrix, out: Tensor, settings: Launch, residual: Tensor | None = None
    ) -> None:
        tokens = len(out)
        rows = _padded_rows(matrix)
        heads = len(operand.values) // tokens
        settings = settings | {"ROWS": min(settings["ROWS"], rows & -rows)}
        grid = cdiv(tokens, settings["TOKENS"]), rows // settings["ROWS"]
        arguments = *operand, tokens, matrix.tiles, residual, out, out.stride(0)
        self.launch(
            matmul.linear, grid, *arguments, matrix.scheme.code, matrix.columns, heads, rows // heads, **settings
        )

    def _add_grouped_experts(self, operand: _Operand, routes: Routes, out: Tensor) -> None:
        bank = routes.bank
        layout = routes.bank.layout
        settings = self.tuning.grouped
        tokens, count = routes.experts.shape
        experts = len(bank.slots)
        ranked, order = routes.experts.flatten().sort()
        edges = torch.arange(experts + 1, dtype=torch.int32, device=self.device)
        starts = torch.searchsorted(ranked, edges, out_int32=True)
        blocks = len(order) // settings["TOKENS"] + min(experts, len(order))

        projected = self.empty(len(order), 2 * layout.width)
        routed = self.empty(len(order), layout.hidden)

        def through(operand: _Operand, slots: Tensor, starts: Tensor, result: Tensor, offset: int, share: int) -> None:
            arguments = (*operand, order, starts, bank.pool, slots, result, layout.scheme.code)
            rows = result.shape[1]
            shape = operand.values.shape[1], rows, experts, layout.record_bytes, offset, share
            self.launch(matmul.grouped, (rows // settings["ROWS"], blocks), *arguments, *shape, **settings)

        batches = bank.supply.batches(routes.experts) if bank.supply else [ExpertBatch(bank.slots, 0, experts)]
        for slots, first, end in batches:
            # The other experts' routes shrink to nothing. Their rows are activated too, but never read.
            own = starts if end - first == experts else starts.clamp(starts[first], starts[end])
            through(operand, slots, own, projected, 0, count)
            activated = self._prepare(projected, limit=bank.limit, rotate=layout.scheme is ROTATED)
            through(activated, slots, own, routed, layout.down_offset, 1)
            del activated  # before the next batch's
        block = layout.hidden & -layout.hidden
        self.launch(
            routing.add_routed,
            (tokens, layout.hidden // block),
            routed,
            routes.weights,
            out,
            layout.hidden,
            count,
            block,
        )
