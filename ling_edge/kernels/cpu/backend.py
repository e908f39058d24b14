from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ling_edge import host_memory
from ling_edge.format.architecture import HEAD, LATENT, ROPE
from ling_edge.format.schemes import SCHEMES, TILE, Matrix, Scheme
from ling_edge.kernels import reference
from ling_edge.kernels.cpu import attention, kda, matmul, operand, routing, sampling
from ling_edge.kernels.cpu.compilation import Step
from ling_edge.kernels.cpu.program import Program
from ling_edge.kernels.cpu.scheduler import THREADS
from ling_edge.kernels.cpu.tile import TILE_ROWS
from ling_edge.kernels.interface import (
    CACHE_WIDTH,
    DECODE_TOKENS,
    LEAST_DRAW_WIDTH,
    Draw,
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

_NO_NORM = None, 0.0
_SCHEME_NUMBERS = {scheme.code: number for number, scheme in enumerate(SCHEMES)}


class _Stack(NamedTuple):
    """Matrices of one shape."""

    tiles: Tensor  # uint8 [matrices, tiles, tile bytes]
    scheme: Scheme
    columns: int

    @classmethod
    def of(cls, matrix: Matrix, blocks: int = 1) -> "_Stack":
        return cls(matrix.tiles.view(blocks, -1, matrix.tiles.shape[1]), matrix.scheme, matrix.columns)

    @property
    def rows(self) -> int:
        return self.tiles.shape[1] * TILE


class _Jobs(NamedTuple):
    """Which rows of a result go through which matrix of a stack, once `step` has run."""

    step: Step
    table: Tensor
    order: Tensor
    total: Tensor

    def multiply(self, stack: _Stack, x: Tensor, out: Tensor, residual: Tensor | None = None) -> Step:
        matrices = stack.tiles, _SCHEME_NUMBERS[stack.scheme.code], stack.columns
        step = matmul.multiply(stack.rows // TILE_ROWS, *matrices, self.table, self.order, x, residual, out)
        return step._replace(times=self.total)


class CpuBackend:
    device = torch.device("cpu")
    cache_dtype = torch.float32
    prefill_chunk = 512
    reads_ahead = False  # for a model that RAM cannot hold

    def __init__(self) -> None:
        self._program = self._immediate = Program()

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        self._program = recorded = Program()
        try:
            work()
        finally:
            self._program = self._immediate
        return recorded.run

    def enqueue(self, work: Callable[[], object]) -> None:
        with self._operation() as program:
            program.call(work)

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        out = torch.empty(len(tokens), table.shape[1])
        self.enqueue(lambda: out.copy_(table[tokens]))
        return out

    def draw(self, logits: Tensor, how: Draw, position: Tensor) -> Tensor:
        with self._operation() as program:
            token = program.empty(1, dtype=torch.int64)
            if how.width <= LEAST_DRAW_WIDTH:
                program.stage(sampling.draw(1, logits, how.bias, how.settings, how.uniforms, position, token))
            else:
                program.call(lambda: token.copy_(reference.draw(logits, how, position)))
        return token

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        extra: Matrix | None = None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        with self._operation():
            out = self._linear(x, [matrix, extra] if extra else [matrix], norm, residual)
        return out[:, : matrix.rows + (extra.rows if extra else 0)]

    def route(self, x: Tensor, norm: Norm, router: Router, bank: ExpertBank) -> Routes:
        with self._operation() as program:
            logits, shape = self._linear(x, [router.matrix], norm), (len(x), router.experts_per_token)
            work = program.empty(len(x), len(router.bias) + router.groups)
            chosen = program.empty(*shape, dtype=torch.int32), program.empty(*shape)
            program.stage(
                routing.select(len(x), logits, router.bias, router.groups_per_token, router.scale, work, *chosen)
            )
        return Routes(bank, *chosen)

    def feed_forward(self, x: Tensor, norm: Norm, mlp: Mlp, routes: Routes | None) -> Tensor:
        with self._operation() as program:
            if routes and self.reads_ahead:
                program.call(partial(_read_ahead, routes))
            out, stacks = program.empty(*x.shape), (_Stack.of(mlp.gate_up), _Stack.of(mlp.down))
            paths = [self._swiglu(x, norm, *stacks, mlp.limit, self._jobs(len(x)), out, residual=x)]
            if routes:
                bank, routed = routes.bank, program.empty(routes.experts.numel(), x.shape[1])
                jobs = self._jobs(len(routed), len(bank.slots), routes)
                paths.append(self._swiglu(x, norm, *_expert_stacks(bank), bank.limit, jobs, routed))
            for stage in zip(*paths, strict=True):
                program.stage(*(step for steps in stage for step in steps))
            if routes:
                program.stage(routing.add_routed(len(x), routed, routes.weights, out))
        return out

    def kda(self, projected: Tensor, weights: KdaWeights, state: KdaState, advance: bool) -> Tensor:
        with self._operation() as program:
            tokens, heads = len(projected), len(state.memory)
            out, parts = program.empty(tokens, heads * HEAD), 1
            while heads * parts < THREADS and parts * kda.STRIP < HEAD:
                parts *= 2
            gates = weights.convolution, weights.decay_rate, weights.decay_bias, weights.decay_floor
            program.stage(kda.recur(heads * parts, projected, *gates, *state, advance, parts, out))
            program.stage(kda.gate(tokens, projected, *weights.norm, out), kda.slide(advance, projected, state.window))
        return out

    def attend(self, query: Tensor, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> Tensor:
        tokens, heads = len(query), query.shape[1] // (HEAD + ROPE)
        rows, padded = tokens * heads, heads + -heads % attention.HEAD_LANES
        batches = -(-tokens // attention.TASK_TOKENS)
        splits = THREADS if tokens <= DECODE_TOKENS else -(-4 * THREADS // batches)
        with self._operation() as program:
            jobs, plain = self._jobs(rows, heads), program.empty(rows, HEAD)
            absorbed = program.empty(rows + attention.HEAD_LANES, CACHE_WIDTH)[:rows]  # a tile may read past the end
            appended = attention.append(tokens, query, compressed, *weights.latent_norm, *cache, plain, absorbed)
            program.stage(appended, jobs.step)
            program.stage(jobs.multiply(_Stack.of(weights.key_up, heads), plain, absorbed))
            parts = program.empty(tokens, splits, padded, LATENT), program.empty(tokens, splits, 2, padded)
            program.stage(attention.attend(batches * splits, absorbed, heads, cache.entries, cache.position, *parts))
            mixed, out = absorbed[:, :LATENT], program.empty(rows, HEAD)
            program.stage(attention.merge(rows, *parts, cache.position, compressed[:, CACHE_WIDTH:], mixed))
            program.stage(jobs.multiply(_Stack.of(weights.value_up, heads), mixed, out))
        return out.view(tokens, -1)

    @contextmanager
    def _operation(self) -> Iterator[Program]:
        """What is staged inside runs at its end, unless it is being recorded."""
        try:
            yield self._program
            self._immediate.run()
        finally:
            self._immediate.clear()

    def _jobs(self, rows: int, matrices: int = 1, routes: Routes | None = None) -> _Jobs:
        """Without routes, the rows take the matrices in turn."""
        words = partial(self._program.empty, dtype=torch.int64)
        results = words(matrices + rows // matmul.JOB_ROWS, 3), words(rows), self._program.count()
        choice = (routes.experts, routes.bank.slots) if routes else (None, None)
        return _Jobs(matmul.arrange(1, *choice, words(matrices), *results), *results)

    def _operand(self, rows: int, stack: _Stack) -> tuple[int, Tensor]:
        form = operand.form_for(stack.scheme)
        return form, self._program.empty(rows, operand.row_words(stack.columns, form))

    def _linear(self, x: Tensor, parts: list[Matrix], norm: Norm | None, residual: Tensor | None = None) -> Tensor:
        """The last part's rows come with their padding."""
        stacks, jobs, start = list(map(_Stack.of, parts)), self._jobs(len(x)), 0
        out, prepared, products = self._program.empty(len(x), sum(stack.rows for stack in stacks)), [], []
        for stack in stacks:
            form, values = self._operand(len(x), stack)
            prepared.append(operand.normalize(len(x), x, *(norm or _NO_NORM), form, values))
            products.append(jobs.multiply(stack, values, out[:, start:], residual))
            start += stack.rows
        self._program.stage(*prepared, jobs.step)
        self._program.stage(*products)
        return out

    def _swiglu(
        self,
        x: Tensor,
        norm: Norm,
        gate_up: _Stack,
        down: _Stack,
        limit: float,
        jobs: _Jobs,
        out: Tensor,
        residual: Tensor | None = None,
    ) -> list[list[Step]]:
        """The steps of its four stages."""
        (form, inputs), (_, activated) = self._operand(len(x), gate_up), self._operand(len(out), down)
        projected = self._program.empty(len(out), gate_up.rows)
        return [
            [operand.normalize(len(x), x, *norm, form, inputs), jobs.step],
            [jobs.multiply(gate_up, inputs, projected)],
            [operand.activate(len(out), projected, limit, form, activated)],
            [jobs.multiply(down, activated, out, residual)],
        ]


def _read_ahead(routes: Routes) -> None:
    """In the order in which the kernels take the experts, so that the first are computed while the last arrive."""
    for expert in sorted(set(routes.experts.flatten().tolist())):
        host_memory.read_ahead(routes.bank.pool[routes.bank.slots[expert]])


def _expert_stacks(bank: ExpertBank) -> Iterator[_Stack]:
    for matrix in bank.layout.matrices(bank.pool[0]):
        tiles = matrix.tiles
        stacked = tiles.as_strided((len(bank.pool), *tiles.shape), (bank.pool.stride(0), *tiles.stride()))
        yield _Stack(stacked, matrix.scheme, matrix.columns)
