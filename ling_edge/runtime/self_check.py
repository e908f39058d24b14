"""Checks a loaded model's kernels against their float32 twins, on its own device, weights and shapes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Sampler, Sampling
from ling_edge.engine.sequence import NotFinite, Usage
from ling_edge.engine.speculation import Draft, Drafter, Match
from ling_edge.format.schemes import ROW_STEP, TILE
from ling_edge.format.weights import Weights
from ling_edge.kernels.interface import CACHE_WIDTH, DECODE_TOKENS, Routes
from ling_edge.kernels.reference import ReferenceBackend, draw
from ling_edge.model.batch import Batch, Rows
from ling_edge.model.blocks import FeedForward, Kda, Mla, build_layer
from ling_edge.model.ling import Ling
from ling_edge.model.loader import Loader
from ling_edge.model.pool import Pool, upload
from ling_edge.model.state import State
from ling_edge.offload.host.mailbox import Stalled
from ling_edge.runtime import offload_check

if TYPE_CHECKING:
    from ling_edge.offload.experts import OffloadedExperts

# Rounding activations to int8 or fp16 stays several times below these, and a faulty kernel lands far above.
_LIMITS = {"cpu": 0.08, "cuda": 0.025}
_CACHED = 2100  # positions before the attended ones, so that each split of the sequence has some
_ATTENDED = {"prefill": 40, "decode": 1}  # tokens
_ROUTED = {"prefill": DECODE_TOKENS + 1, "decode": 1}  # fewer, as the twin expands each expert that they reach
_STEPS = 5


class Check(NamedTuple):
    """The result of comparing one kernel with its float32 twin."""

    name: str
    error: float  # relative
    passed: bool
    fallback: str | None = None  # how the model runs on, if it failed and the model can do without it


def check_kernels(engine: Engine, weights: Weights) -> Iterator[Check]:
    """Yields every check. The worker's come first, and turn off what fails them, so that the others run without it."""
    model = engine.model
    limit = _LIMITS[model.backend.device.type]
    if model.offload:
        yield from check_worker(model, model.offload)
    engine.lend_state()
    try:
        for name, error in _errors(engine, weights):
            model.check_worker()
            yield Check(name, error, error < limit)  # NaN fails
    except Stalled:
        yield Check("waiting for the CPU", math.inf, False)


def check_worker(model: Ling, offload: "OffloadedExperts") -> Iterator[Check]:
    """Checks each of the worker's jobs, and turns off one that fails."""
    if offload.handoff and offload.reads_files:
        errors = offload_check.staging_errors(model, offload)
        if errors:
            offload.drop_worker()
        fallback = "Experts are sent from the files without graphs, which is several times slower."
        yield Check("experts staged by the CPU", errors, not errors, fallback)
    if offload.handoff:
        error = offload_check.sharing_error(model, offload)
        offload.cpu_share.possible = bool(offload.handoff) and error < _LIMITS["cpu"]
        fallback = "The GPU computes all of them, which may be slower."
        yield Check("experts computed by the CPU", error, offload.cpu_share.possible, fallback)


def _errors(engine: Engine, weights: Weights) -> Iterator[tuple[str, float]]:
    """The first block of each kind and scheme stands for the rest, which launch the same compiled kernels."""
    model = engine.model
    attention_layers: dict[str, int] = {}
    feed_forward_layers: dict[str, int] = {}
    layers = list(model.layers)
    if model.mtp:  # its experts may have a scheme of their own
        layers.append((model.mtp.attention, model.mtp.feed_forward))
    for layer, (attention, feed_forward) in enumerate(layers):
        attention_layers.setdefault(type(attention).__name__.upper(), layer)
        feed_forward_layers.setdefault(_feed_forward_name(feed_forward), layer)
    for name, layer in attention_layers.items():
        attention, _ = layers[layer]
        twin_attention, _ = build_layer(weights, ReferenceBackend(), layer)
        yield from _attention(model, name, attention, twin_attention)
    for name, layer in feed_forward_layers.items():
        _, feed_forward = layers[layer]
        _, twin = build_layer(weights, ReferenceBackend(), layer)
        if layer == model.architecture.dense_layers:
            yield from _router(model, feed_forward, twin)
        yield from _feed_forward(model, name, feed_forward, twin)
    if model.mtp:
        yield from _mtp_projection(model, weights)
    yield from _head(model, weights)
    yield "sampling", _draws(engine)
    if model.offload:
        yield from offload_check.prefill_errors(model, model.offload, min(engine.prefiller.chunk, engine.context))
    misses = offload_check.ForcedMisses(model)
    yield "decode loop", _decode_loop(engine, misses.evict)
    if model.offload:
        yield "slots after the decode loop", misses.wrong_records()
    if engine.context > _STEPS:
        yield "batched graphs", _batched_graphs(engine)


def _feed_forward_name(block: FeedForward) -> str:
    if block.routing is None:
        return "MLP"
    _, bank = block.routing
    return f"{bank.layout.scheme.code} experts"


def _inputs(model: Ling, tokens: int) -> tuple[Tensor, Tensor]:
    """Returns the same inputs on the host and on the device. They are small, so that the residual hides nothing."""
    x = torch.randn(tokens, model.architecture.hidden, generator=torch.Generator().manual_seed(tokens)) / 16
    return x, x.to(model.backend.device)


def _error(ours: Tensor, expected: Tensor) -> float:
    return float((ours.cpu() - expected).norm() / expected.norm().clamp_min(1e-30))


def _attention(model: Ling, name: str, ours: Kda | Mla, twin: Kda | Mla) -> Iterator[tuple[str, float]]:
    states = [
        State.alone(model.architecture, block.backend, _CACHED + sum(_ATTENDED.values())) for block in (ours, twin)
    ]
    if isinstance(ours, Mla):
        entries = torch.randn(_CACHED, CACHE_WIDTH, generator=torch.Generator().manual_seed(0)).half()
        for state in states:
            state.pool.entries[ours.layer][:_CACHED] = entries
            state.advance(_CACHED)
    for phase, tokens in _ATTENDED.items():
        x, moved = _inputs(model, tokens)
        if phase == "decode":
            found = _step(ours, moved, states[0])
        else:
            found = ours(moved, states[0])
            states[0].advance(tokens)
        yield f"{name}, {phase}", _error(found - moved, twin(x, states[1]) - x)
        states[1].advance(tokens)


def _step(run: Callable[[Tensor, Batch], Tensor], x: Tensor, state: State) -> Tensor:
    """Takes one token through the decode kernels of a block or a model, with plain launches."""
    batch = Batch(state.pool, 1)
    batch.arrange([Rows(state.slot, state.length)])
    state.advance(1)
    return run(x, batch)


def _feed_forward(model: Ling, name: str, ours: FeedForward, twin: FeedForward) -> Iterator[tuple[str, float]]:
    for phase, tokens in _ROUTED.items():
        x, moved = _inputs(model, tokens)
        routes = None
        same = None
        if ours.routing and twin.routing:
            routes = ours.backend.route(moved, ours.norm, *ours.routing)
            same = Routes(twin.routing[1], routes.experts.cpu(), routes.weights.cpu())
        added = ours.backend.feed_forward(moved, ours.norm, ours.mlp, routes) - moved
        yield f"{name}, {phase}", _error(added, twin.backend.feed_forward(x, twin.norm, twin.mlp, same) - x)


def _router(model: Ling, ours: FeedForward, twin: FeedForward) -> Iterator[tuple[str, float]]:
    """Yields the median token's error, since a right kernel too may break a near tie the other way."""
    for phase, tokens in (("prefill", 3 * DECODE_TOKENS), ("decode", 3)):
        spreads = []
        for block, x in zip((twin, ours), _inputs(model, tokens), strict=True):
            assert block.routing
            routes = block.backend.route(x, block.norm, *block.routing)
            empty = torch.zeros(tokens, model.architecture.experts)
            spreads.append(empty.scatter(1, routes.experts.cpu().long(), routes.weights.cpu()))
        expected, found = spreads
        errors = torch.tensor(list(map(_error, found, expected)))
        yield f"router, {phase}", float(errors.median())


def _draws(engine: Engine) -> float:
    """Returns the fraction of drawn tokens that differ from the twin's."""
    sampler = Sampler(Sampling(1.0, seed=0), engine.bias, (), 2)
    backend = engine.model.backend
    wrong = 0
    logits = torch.randn(len(engine.bias), generator=torch.Generator().manual_seed(0)).to(backend.device)
    for place in range(2):
        wrong += int(backend.draw(logits, sampler.buffers, place) != draw(logits, sampler.buffers, place))
    return wrong / 2


def _mtp_projection(model: Ling, weights: Weights) -> Iterator[tuple[str, float]]:
    ours, twin = (
        Loader.of_layer(weights, device, model.architecture.layers).matrix("eh_proj")
        for device in (model.backend.device, torch.device("cpu"))
    )
    for phase, tokens in _ROUTED.items():
        x, moved = (halves.reshape(tokens, -1) for halves in _inputs(model, 2 * tokens))
        yield f"MTP projection, {phase}", _error(model.backend.linear(moved, ours), ReferenceBackend().linear(x, twin))


def _head(model: Ling, weights: Weights) -> Iterator[tuple[str, float]]:
    """Checks only the head's last rows, since the twin would expand gigabytes."""
    load = Loader(weights, torch.device("cpu"))
    head = weights.stored_matrix("head")
    skipped = max(0, head.rows // ROW_STEP - 16) * ROW_STEP
    last = replace(head, tiles=head.tiles[skipped // TILE :], rows=head.rows - skipped)
    for phase, tokens in _ROUTED.items():
        x, moved = _inputs(model, tokens)
        expected = ReferenceBackend().linear(x, last, norm=load.norm("norm"))
        yield f"head, {phase}", _error(model.output.products(moved)[:, skipped:], expected)


class _OneDraft(Drafter):
    """A drafter that proposes once: a right token and then a wrong one."""

    def __init__(self, right: int) -> None:
        super().__init__(mtp=False)
        self._draft = Draft(2, (right, 0))

    def propose(self, match: Match, most: int, sequences: int) -> Draft:
        draft = self._draft
        self._draft = Draft()
        return draft if draft.size <= most else Draft()

    def time(self, draft: Draft, sequences: int, seconds: float) -> None:
        pass


def _decode_loop(engine: Engine, between: Callable[[], None]) -> float:
    """Decodes with plain launches, and then as a reply does: a draft, and steps that are queued ahead in graphs.

    It returns the fraction of tokens that differ, plus the error of the recurrent state, which no slip escapes.
    """
    model = engine.model
    decoder = engine.decoder
    steps = min(_STEPS, engine.context - 1)
    state = State.alone(engine.architecture, model.backend, steps)
    expected = [1]
    for _ in range(steps):
        embedded = model.embed(expected[-1:]).to(model.backend.device)
        hidden_states = _step(model.decode, embedded, state) if state.length else model.forward(embedded, state)
        expected.append(int((model.logits(hidden_states)[0] + engine.bias).argmax()))
    between()
    engine.forget()
    drafter = decoder.drafter
    try:
        decoder.drafter = _OneDraft(expected[:3][-1])
        tokens = list(engine.generate([1], Sampling(0, seed=0, max_tokens=steps), (), Usage()))
    except NotFinite:
        return 1.0
    finally:
        decoder.drafter = drafter
    wrong = sum(ours != theirs for ours, theirs in zip(tokens, expected[1:], strict=True))
    return wrong / steps + _state_error(engine.pool, 0, state)


def _batched_graphs(engine: Engine) -> float:
    """Compares a recorded pass over two sequences with plain launches for each alone. Their pages are out of order."""
    model = engine.model
    pool = engine.pool
    passes = engine.decoder.passes
    device = model.backend.device
    engine.lend_state()
    tokens = {pool.slots - 1: [2, 3], 0: [4, 5, 6]}  # by slot
    twins = {}
    for page, (slot, text) in enumerate(tokens.items()):
        pool.map_pages(slot, 0, [1 - page])
        pool.states[slot] = 0
        twins[slot] = State.alone(engine.architecture, model.backend, len(text))
        for state in (State(pool, model.backend, slot), twins[slot]):
            model.forward(model.embed(text[:-1]).to(device), state)
    expected = [_step(model.decode, model.embed(text[-1:]).to(device), twins[slot]) for slot, text in tokens.items()]
    expected_scores = torch.cat([model.output.products(each).cpu() for each in expected])
    upload(passes.tokens[: len(tokens)], [text[-1] for text in tokens.values()])
    scored = passes.score([Rows(slot, len(text) - 1) for slot, text in tokens.items()])
    errors = [*map(_error, scored.scores, expected_scores), *(_state_error(pool, *pair) for pair in twins.items())]
    return float(torch.tensor(errors).max())


def _state_error(pool: Pool, slot: int, twin: State) -> float:
    """Each layer counts alike, since the last ones show a slip in the experts best."""
    errors = [_error(state.memory[slot], twin.recurrent(layer).memory.cpu()) for layer, state in pool.kda.items()]
    return float(torch.tensor([0.0, *errors]).max())
