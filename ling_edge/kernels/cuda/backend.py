"""The CUDA backend. Most operations have one form for decode, up to DECODE_TOKENS tokens, and one for prefill."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ling_edge.format.architecture import HEAD, LATENT, ROPE, WIDTH_STEP
from ling_edge.format.schemes import Matrix
from ling_edge.kernels import reference
from ling_edge.kernels.cuda import attention, kda, products, routing, sampling
from ling_edge.kernels.cuda.cache import embed
from ling_edge.kernels.cuda.launching.launcher import Launcher
from ling_edge.kernels.cuda.products import padded_rows
from ling_edge.kernels.interface import (
    DECODE_TOKENS,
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
    SamplingBuffers,
)

_STRIP = 512  # columns of the experts' inputs that one warp readies


class CudaBackend(Launcher):
    """Implements `Backend` with Triton kernels. Launches are asynchronous already, so it defers nothing."""

    cache_dtype = torch.float16
    prefill_chunk = 4096

    def defer[Result](self, work: Callable[[], Result], /) -> Result:
        return work()

    def enqueue(self, work: Callable[[], object]) -> None:
        work()

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        hidden = table.shape[1]
        out = self.empty(len(tokens), hidden)
        grid = (hidden // WIDTH_STEP, len(tokens))
        self.launch(embed, grid, table, tokens, out, HIDDEN=hidden, BLOCK=WIDTH_STEP, num_warps=1)
        return out

    def draw(self, logits: Tensor, buffers: SamplingBuffers, index: int) -> Tensor:
        if buffers.width != LEAST_DRAW_WIDTH:
            return reference.draw(logits, buffers, index)
        blocks = cdiv(len(logits), self.tuning.shortlist["BLOCK"])
        keys = self.empty(blocks * buffers.width, dtype=torch.int64)
        token = self.empty(1, dtype=torch.int64)
        self.launch(
            sampling.shortlist,
            (blocks,),
            logits,
            buffers.bias,
            keys,
            VOCABULARY=len(logits),
            WIDTH=buffers.width,
            **self.tuning.shortlist,
        )
        self.launch(
            sampling.draw,
            (1,),
            keys,
            buffers.settings,
            buffers.uniforms,
            index,
            token,
            COUNT=len(keys),
            PADDED=next_power_of_2(len(keys)),
            WIDTH=buffers.width,
            num_warps=8,
        )
        return token

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        extra: Matrix | None = None,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        out = self.empty(len(x), padded_rows(matrix) + padded_rows(extra), lasting=residual is not None)
        if len(x) <= DECODE_TOKENS:
            products.decode_linear(self, x, matrix, out, extra=extra, norm=norm, residual=residual)
        else:
            operand = products.prepare(self, x, norm=norm, rotation=matrix.scheme.rotation)
            products.prefill_linear(self, operand, matrix, out, residual=residual)
            if extra:
                if extra.scheme.rotation != matrix.scheme.rotation:
                    del operand  # before the next is allocated
                    operand = products.prepare(self, x, norm=norm, rotation=extra.scheme.rotation)
                products.prefill_linear(self, operand, extra, out[:, matrix.rows :])
        extra_rows = extra.rows if extra else 0
        return out[:, : matrix.rows + extra_rows]

    def score(self, x: Tensor, head: Matrix, norm: Norm, buffers: SamplingBuffers) -> Tensor:
        return self.linear(x, head, norm=norm)

    def route(self, x: Tensor, norm: Norm, router: Router, bank: ExpertBank) -> Routes:
        tokens, hidden = x.shape
        strip = math.gcd(hidden, _STRIP)
        logits = self.empty(tokens, padded_rows(router.matrix))
        if tokens <= DECODE_TOKENS:
            products.decode_linear(self, x, router.matrix, logits, norm=norm)
            inputs = self.empty(len(routing.ROTATIONS), tokens, hidden)
            input_blocks = hidden // strip  # these ready the experts' inputs, beside the block that chooses
        else:
            operand = products.prepare(self, x, norm=norm, dtype=torch.float32)
            products.prefill_linear(self, operand, router.matrix, logits, settings=self.tuning.router_matmul)
            inputs = None
            input_blocks = 0
        experts = self.empty(tokens, router.experts_per_token, dtype=torch.int32)
        weights = self.empty(tokens, router.experts_per_token)
        self.launch(
            routing.select,
            (tokens, 1 + input_blocks),
            logits,
            logits.stride(0),
            router.bias,
            router.scale,
            experts,
            weights,
            inputs,
            x,
            norm.weight,
            norm.epsilon,
            GROUPS=router.groups,
            SIZE=len(router.bias) // router.groups,
            OPEN_GROUPS=router.groups_per_token,
            ROUTES=router.experts_per_token,
            HIDDEN=hidden,
            PADDED=next_power_of_2(hidden),
            STRIP=strip,
            num_warps=1,
        )
        return Routes(bank, experts, weights, inputs)

    def feed_forward(self, x: Tensor, norm: Norm, mlp: Mlp, routes: Routes | None) -> Tensor:
        if len(x) <= DECODE_TOKENS:
            return products.decode_feed_forward(self, x, norm, mlp, routes)
        return products.prefill_feed_forward(self, x, norm, mlp, routes)

    def kda_step(self, projected: Tensor, weights: KdaWeights, pool: KdaState, runs: Tensor) -> Tensor:
        heads = pool.memory.shape[1]
        out = self.empty(len(projected), heads * HEAD)
        scratch = self.empty(heads, DECODE_TOKENS, kda.STEP_INPUTS.value, HEAD)
        self.launch(
            kda.step,
            (heads, len(runs)),
            projected,
            projected.stride(0),
            runs,
            pool.window,
            weights.convolution,
            weights.decay_rate,
            weights.decay_bias,
            weights.decay_floor,
            weights.norm.weight,
            weights.norm.epsilon,
            scratch,
            pool.memory,
            pool.window.stride(0),
            pool.memory.stride(0),
            out,
            WIDTH=heads * HEAD,
            **self.tuning.kda_step,
        )
        return out

    def kda(self, projected: Tensor, weights: KdaWeights, state: KdaState) -> Tensor:
        tokens = len(projected)
        heads = len(state.memory)
        width = heads * HEAD
        chunk = kda.CHUNK.value
        chunks = cdiv(tokens, chunk)
        out = self.empty(tokens, width)
        factors = self.empty(heads, chunks, kda.FACTORS.value * chunk * HEAD)
        mixing = self.empty(heads, chunks, chunk * chunk)
        decays = self.empty(heads, chunks, HEAD)
        self.launch(
            kda.factor_chunks,
            (chunks, heads),
            projected,
            projected.stride(0),
            tokens,
            state.window,
            weights.convolution,
            weights.decay_rate,
            weights.decay_bias,
            weights.decay_floor,
            factors,
            mixing,
            decays,
            WIDTH=width,
            **self.tuning.kda_factor,
        )
        self.launch(
            kda.scan_chunks,
            (heads, HEAD // self.tuning.kda_scan["STRIP"]),
            factors,
            mixing,
            decays,
            tokens,
            state.memory,
            out,
            WIDTH=width,
            **self.tuning.kda_scan,
        )
        self.launch(
            kda.finish_chunks,
            (chunks, heads),
            projected,
            projected.stride(0),
            tokens,
            state.window,
            weights.norm.weight,
            weights.norm.epsilon,
            out,
            WIDTH=width,
        )
        return out

    def append(self, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> None:
        self.launch(
            attention.append,
            (len(compressed),),
            compressed,
            compressed.stride(0),
            len(compressed) // len(cache.slots),
            weights.latent_norm.weight,
            weights.latent_norm.epsilon,
            *cache,
            cache.page_table.stride(0),
        )

    def attend(self, query: Tensor, compressed: Tensor, weights: MlaWeights, cache: LatentCache) -> Tensor:
        tokens = len(query)
        heads = query.shape[1] // (HEAD + ROPE)
        rows = tokens * heads
        sequences = len(cache.slots)
        count = tokens // sequences
        settings = self.tuning.decode_attention if tokens <= DECODE_TOKENS else self.tuning.prefill_attention
        splits = settings["SPLITS"]
        self.append(compressed, weights, cache)
        unrotated = query.unflatten(1, (heads, -1))[..., :HEAD]
        absorbed = self._per_head(unrotated, weights.key_up)
        partials = self.empty(rows, splits, LATENT)
        log_weights = self.empty(rows, splits)
        self.launch(
            attention.attend,
            (cdiv(count * heads, settings["ROWS"]), splits, sequences),
            query,
            query.stride(0),
            absorbed,
            count,
            *cache,
            cache.page_table.stride(0),
            partials,
            log_weights,
            HEADS=heads,
            **settings,
        )
        mixed = self.empty(tokens, heads, LATENT)
        columns = LATENT if splits == 1 else HEAD
        self.launch(
            attention.merge,
            (rows, LATENT // columns),
            partials,
            log_weights,
            cache.positions,
            count,
            compressed,
            compressed.stride(0),
            mixed,
            HEADS=heads,
            SPLITS=splits,
            BLOCK=settings["BLOCK"],
            COLUMNS=columns,
        )
        return self._per_head(mixed, weights.value_up)

    def _per_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Multiplies each head of x [T, H, columns] by its own block of the matrix's rows."""
        out = self.empty(len(x), matrix.rows)
        if len(x) <= DECODE_TOKENS:
            products.decode_linear(self, x, matrix, out)
        else:
            operand = products.prepare(self, x.flatten(0, 1))
            products.prefill_linear(self, operand, matrix, out)
        return out
