"""The CPU backend, which turns each of the model's operations into stages of Numba kernels."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ling_edge import host_memory
from ling_edge.format.architecture import HEAD, LATENT, ROPE
from ling_edge.format.schemes import Matrix, Scheme
from ling_edge.kernels import reference
from ling_edge.kernels.cpu import attention, kda, matmul, operand, routing, sampling, shortlist
from ling_edge.kernels.cpu.coarse_head import coarse_reading
from ling_edge.kernels.cpu.codegen.compilation import Step
from ling_edge.kernels.cpu.codes import Reading
from ling_edge.kernels.cpu.execution.program import Program
from ling_edge.kernels.cpu.execution.scheduler import THREADS, align_torch_threads
from ling_edge.kernels.cpu.jobs import Jobs, Stack, expert_stacks, jobs_by_route, jobs_in_turn
from ling_edge.kernels.interface import (
    CACHE_WIDTH,
    LEAST_DRAW_WIDTH,
    ExpertBank,
    KdaState,
    KdaWeights,
    LatentCache,
    MlaWeights,
    Mlp,
    Norm,
    Router,
    Routes,
    Run,
    SamplingBuffers,
)

_NO_NORM = None, 0.0
_ATTENDED_TOKENS = 64  # at a time, since each takes a partial result for every thread


def _operation[Method: Callable[..., Any]](method: Method) -> Method:
    """Runs the stages that `method` adds as soon as it returns, unless they are being deferred or recorded."""

    @wraps(method)
    def deferred(self: "CpuBackend", *arguments: Any, **named: Any) -> Any:
        return self.defer(partial(method, self, *arguments, **named))

    return cast(Method, deferred)


class _Operands:
    """These are norm(x) in each form that a product asks for, with the steps that prepare each form once."""

    def __init__(self, program: Program, x: Tensor, norm: Norm | None) -> None:
        self._program = program
        self._x = x
        self._norm = norm or _NO_NORM
        self._by_form: dict[int, Tensor] = {}
        self.steps: list[Step] = []

    def for_scheme(self, scheme: Scheme) -> Tensor:
        form = operand.form_for(scheme)
        if form not in self._by_form:
            tokens, columns = self._x.shape
            self._by_form[form] = self._program.empty(tokens, operand.row_words(columns, form))
            self.steps.append(operand.normalize(tokens, self._x, *self._norm, form, self._by_form[form]))
        return self._by_form[form]


class CpuBackend:
    """This backend runs the model on the processor's cores, from weights that stay mapped in their files."""

    device = torch.device("cpu")
    cache_dtype = torch.float32
    prefill_chunk = 512
    reads_ahead = False  # for a model that RAM cannot hold

    def __init__(self) -> None:
        self._program = Program()
        self._deferring = False
        self.shortlists: WeakKeyDictionary[Matrix, shortlist.Shortlist] = WeakKeyDictionary()  # by head

    def compile(self, schemes: Mapping[str, Scheme]) -> None:
        """Readies the products for a model's schemes, by tensor, so that its first reply does not wait for them."""
        readings = {coarse_reading(scheme) for name, scheme in schemes.items() if name == "head"}
        for reading in readings | set(map(Reading, schemes.values())):
            if reading:
                matmul.multiplier(reading)

    def defer[Result](self, work: Callable[[], Result], /) -> Result:
        """Collects all the operations of `work`, and runs them in one call once it has returned.

        Python is twice as fast when no weights have just passed through its caches. This is no context manager, since
        Ctrl-C can leave one of those half closed.
        """
        if self._deferring:
            return work()
        try:
            self._deferring = True
            self._program.clear()
            result = work()
            self._program.run()
            self._program.clear()
        finally:
            self._deferring = False
        return result

    def record(self, work: Callable[[], object]) -> Callable[[], None]:
        before = (self._program, self._deferring)
        recorded = Program()
        try:
            self._program = recorded
            self._deferring = True
            work()
        finally:
            self._program, self._deferring = before

        def replay() -> None:
            recorded.run()
            # Penalties and grammars use torch between two tokens. Only decoding does this, since the count can change
            # the last bits of torch's matrix products, and so those of a conversion.
            align_torch_threads()

        return replay

    @_operation
    def enqueue(self, work: Callable[[], object]) -> None:
        self._program.call(work)

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        out = torch.empty(len(tokens), table.shape[1])
        self.enqueue(lambda: out.copy_(table[tokens]))
        return out

    @_operation
    def draw(self, logits: Tensor, buffers: SamplingBuffers, index: int) -> Tensor:
        program = self._program
        token = program.empty(1, dtype=torch.int64)
        if buffers.width <= LEAST_DRAW_WIDTH:
            program.stage(sampling.draw(1, logits, buffers.bias, buffers.settings, buffers.uniforms, index, token))
        else:
            program.call(lambda: token.copy_(reference.draw(logits, buffers, index)))
        return token

    @_operation
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        extra: Matrix | None = None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        out = self._linear(x, [matrix, extra] if extra else [matrix], norm, residual)
        return out[:, : matrix.rows + (extra.rows if extra else 0)]

    @_operation
    def score(self, x: Tensor, head: Matrix, norm: Norm, buffers: SamplingBuffers) -> Tensor:
        if not shortlist.suits(head, len(x), buffers):
            return self.linear(x, head, norm=norm)
        if head not in self.shortlists:
            self.shortlists[head] = shortlist.Shortlist(head)
        return self.shortlists[head].score(self._program, x, norm, buffers)

    @_operation
    def route(self, x: Tensor, norm: Norm, router: Router, bank: ExpertBank) -> Routes:
        program = self._program
        logits = self._linear(x, [router.matrix], norm)
        work = program.empty(len(x), len(router.bias) + router.groups)
        experts = program.empty(len(x), router.experts_per_token, dtype=torch.int32)
        weights = program.empty(len(x), router.experts_per_token)
        program.stage(
            routing.select(len(x), logits, router.bias, router.groups_per_token, router.scale, work, experts, weights)
        )
        return Routes(bank, experts, weights)

    @_operation
    def feed_forward(self, x: Tensor, norm: Norm, mlp: Mlp, routes: Routes | None) -> Tensor:
        program = self._program
        if routes and self.reads_ahead:
            program.call(partial(_read_ahead, routes))
        out = program.empty(*x.shape)
        gate_up = Stack.of(mlp.gate_up)
        down = Stack.of(mlp.down)
        inputs = _Operands(program, x, norm)
        paths = [self._swiglu(inputs, gate_up, down, mlp.limit, jobs_in_turn(program, len(x)), out, residual=x)]
        arrange: tuple[Step, ...] = ()
        if routes:
            bank = routes.bank
            routed = program.empty(routes.experts.numel(), x.shape[1])
            jobs = jobs_by_route(program, routes)
            arrange = jobs.steps
            paths.append(self._swiglu(inputs, *expert_stacks(bank), bank.limit, jobs, routed))
        program.stage(*inputs.steps, *arrange)
        for steps in zip(*paths, strict=True):  # the shared and the routed experts run side by side
            program.stage(*steps)
        if routes:
            program.stage(routing.add_routed(len(x) * routing.PARTS, routed, routes.weights, out))
        return out

    @_operation
    def kda(self, projected: Tensor, weights: KdaWeights, state: KdaState) -> Tensor:
        runs = self._program.hold(torch.tensor([Run(0, 0, len(projected), True)], dtype=torch.int32))
        return self.kda_step(projected, weights, KdaState(state.window[None], state.memory[None]), runs)

    @_operation
    def kda_step(self, projected: Tensor, weights: KdaWeights, pool: KdaState, runs: Tensor) -> Tensor:
        program = self._program
        tokens = len(projected)
        heads = pool.memory.shape[1]
        out = program.empty(tokens, heads * HEAD)
        parts = 1
        while heads * parts < THREADS and parts * kda.STRIP < HEAD:
            parts *= 2
        gates = weights.convolution, weights.decay_rate, weights.decay_bias, weights.decay_floor
        program.stage(kda.recur(heads * parts * len(runs), projected, *gates, *pool, runs, parts, out))
        slide = kda.slide(heads * len(runs), projected, pool.window, runs)
        program.stage(slide, kda.gate(tokens, projected, *weights.norm, out))
        return out

    @_operation
    def append(self, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> None:
        self._program.stage(attention.append(len(compressed), compressed, *weights.latent_norm, *cache))

    @_operation
    def attend(self, query: Tensor, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> Tensor:
        tokens = len(query)
        heads = query.shape[1] // (HEAD + ROPE)
        rows = tokens * heads
        program = self._program
        jobs = jobs_in_turn(self._program, rows, heads)
        plain = program.empty(rows, HEAD)
        absorbed = program.empty(rows + attention.HEAD_LANES, CACHE_WIDTH)[:rows]  # a tile may read past the end
        split = attention.split_queries(tokens, query, cache.rotations, cache.positions, plain, absorbed)
        program.stage(attention.append(tokens, compressed, *weights.latent_norm, *cache), split)
        program.stage(jobs.multiply(Stack.of(weights.key_up, heads), plain, absorbed))
        for first in range(0, tokens, _ATTENDED_TOKENS):
            end = first + _ATTENDED_TOKENS
            self._mix(absorbed[first * heads : end * heads], compressed[first:end, CACHE_WIDTH:], cache, first)
        out = program.empty(rows, HEAD)
        program.stage(jobs.multiply(Stack.of(weights.value_up, heads), absorbed[:, :LATENT], out))
        return out.view(tokens, -1)

    def _mix(self, absorbed: Tensor, gates: Tensor, cache: LatentCache, skipped: int) -> None:
        """Stages the attention of some tokens, which replaces their queries [T H, 576] by mixtures of latents."""
        program = self._program
        tokens, heads = gates.shape
        padded = heads + -heads % attention.HEAD_LANES
        task_tokens = attention.TASK_TOKENS if len(cache.slots) == 1 else 1
        tasks = -(-tokens // task_tokens) * THREADS
        partials = program.empty(tokens, THREADS, padded, LATENT)
        softmax = program.empty(tokens, THREADS, 2, padded)
        places = cache.entries, cache.page_table, cache.slots, cache.positions
        program.stage(attention.attend(tasks, absorbed, heads, task_tokens, *places, skipped, partials, softmax))
        program.stage(attention.merge(len(absorbed), partials, softmax, cache.positions, skipped, gates, absorbed))

    def _linear(self, x: Tensor, parts: list[Matrix], norm: Norm | None, residual: Tensor | None = None) -> Tensor:
        """Stages the products with all `parts`, side by side. The last part's rows come with their padding."""
        stacks = list(map(Stack.of, parts))
        jobs = jobs_in_turn(self._program, len(x))
        start = 0
        out = self._program.empty(len(x), sum(stack.rows for stack in stacks))
        inputs = _Operands(self._program, x, norm)
        products = []
        for stack in stacks:
            products.append(jobs.multiply(stack, inputs.for_scheme(stack.scheme), out[:, start:], residual))
            start += stack.rows
        self._program.stage(*inputs.steps)
        self._program.stage(*products)
        return out

    def _swiglu(
        self,
        inputs: _Operands,
        gate_up: Stack,
        down: Stack,
        limit: float,
        jobs: Jobs,
        out: Tensor,
        residual: Tensor | None = None,
    ) -> list[Step]:
        """Returns the step of each of a SwiGLU's three stages, which follow that of its inputs."""
        form = operand.form_for(down.scheme)
        activated = self._program.empty(len(out), operand.row_words(down.columns, form))
        projected = self._program.empty(len(out), gate_up.rows)
        return [
            jobs.multiply(gate_up, inputs.for_scheme(gate_up.scheme), projected),
            operand.activate(len(out), projected, limit, form, activated),
            jobs.multiply(down, activated, out, residual),
        ]


def _read_ahead(routes: Routes) -> None:
    """Asks the disk for the experts in the kernels' order, so that the first are computed while the last arrive."""
    for expert in sorted(set(routes.experts.flatten().tolist())):
        host_memory.read_ahead(routes.bank.pool[routes.bank.slots[expert]])
