"""What is kept of a pass over some sequences, and how far one such pass is from another.

Shapes: T tokens in all, P of them sampled, L layers, D hidden size, E experts, R routes per token, V vocabulary.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ling_edge.engine.engine import Engine
from ling_edge.format.architecture import Architecture
from ling_edge.kernels.interface import LOGIT_ROWS
from ling_edge.progress import Progress
from ling_edge.quant.calibration.layerwise import HiddenStates

SAMPLE_STRIDE = 32  # all layers' hidden states at every token would take 430 KB a token at flash's size
TOP = 5
# On a CPU, the logits of this many tokens are compared at a time. Their temporaries stay in the cache, and the heap
# uses them again. Those of all LOGIT_ROWS would be fresh pages each time, whose faults cost more than the arithmetic.
_COMPARED_ROWS = 4

Head = Callable[[Tensor], Tensor]
"""A head turns rows of a trace's `states` into their logits. Its next call may overwrite them."""


class Trace(NamedTuple):
    """A trace is what is kept of a model's pass over some sequences."""

    states: Tensor  # [T, D]: the head's input
    layer_outputs: Tensor  # [L, P, D]: each layer's output at the sampled tokens
    routes: Tensor  # int16 [L, T, R], and zero in dense layers

    @classmethod
    def empty(cls, architecture: Architecture, lengths: Sequence[int]) -> "Trace":
        a = architecture
        tokens = sum(lengths)
        return cls(
            torch.empty(tokens, a.hidden),
            torch.empty(a.layers, len(sampled_rows(lengths)), a.hidden),
            torch.zeros(a.layers, tokens, a.experts_per_token, dtype=torch.int16),
        )


class Predictor(NamedTuple):
    """A predictor is a trace with the head that gives its logits."""

    name: str
    trace: Trace
    head: Head


class Scores(NamedTuple):
    """Scores say how far a trace is from the reference's. Those of successive batches join along the first axis."""

    kl: Tensor  # [T]
    top1: Tensor  # [T]
    top5: Tensor  # [T]
    loss: Tensor  # [T]
    reference_loss: Tensor  # [T]
    routes: Tensor  # [T]: the fraction of the reference's routes that were taken, over the layers with experts
    layer_routes: Tensor  # [batches, L]: that fraction by layer, summed over the tokens
    hidden_state_error: Tensor  # [P, L]
    routed: Tensor  # [batches, L, E]: the tokens that the reference sent to each expert

    @classmethod
    def join(cls, batches: Sequence["Scores"]) -> "Scores":
        return cls(*map(torch.cat, zip(*batches, strict=True)))


def sampled_rows(lengths: Sequence[int]) -> list[int]:
    """Counts back from each sequence's end, since its first token's hidden state is not typical."""
    ends = zip(lengths, accumulate(lengths), strict=True)
    return [row for length, end in ends for row in range(end - 1, end - 1 - length, -SAMPLE_STRIDE)]


def trace_model(engine: Engine, sequences: list[list[int]], stage: str, progress: Progress) -> Trace:
    """Runs the prefill kernels, in the state and the chunks that the engine's plan has room for.

    All sequences pass through a layer before the next, so that its weights are read once.
    """
    model = engine.model
    chunk = engine.prefiller.chunk
    state = engine.lend_state()
    lengths = list(map(len, sequences))
    pieces = [min(chunk, length - start) for length in lengths for start in range(0, length, chunk)]
    device = model.backend.device
    trace = Trace.empty(model.architecture, lengths)
    trace.states.copy_(model.embed([token for sequence in sequences for token in sequence]))
    hidden_states = HiddenStates(trace.states, lengths)
    for layer, (attention, feed_forward) in enumerate(model.layers):
        progress(stage, layer, len(model.layers))
        model.with_room(chunk, partial(hidden_states.attend, attention, state, device, chunk))
        for x, chosen in zip(trace.states.split(pieces), trace.routes[layer].split(pieces), strict=True):
            x.copy_(model.with_room(len(x), partial(feed_forward, x.to(device), chosen.copy_)))
        trace.layer_outputs[layer] = trace.states[sampled_rows(lengths)]
    model.check_worker()
    progress(stage, 1, 1)
    return trace


def divergence(ours: Tensor, theirs: Tensor) -> Tensor:
    """Returns KL(theirs || ours) for each row of log probabilities."""
    return (theirs - ours).mul_(theirs.exp()).sum(-1).clamp_min(0)


def compare_logits(logits: Tensor, reference_logits: Tensor, targets: Tensor) -> Tensor:
    """Returns [5, T]: KL(reference || model), top-1 and top-5 agreement, the model's loss and the reference's."""
    return _compare_each([logits], reference_logits, targets)[0]


def _compare_each(all_logits: Sequence[Tensor], reference_logits: Tensor, targets: Tensor) -> Tensor:
    """Returns [N, 5, T]: what `compare_logits` does, for N models."""
    results = torch.empty(len(all_logits), 5, len(targets), device=reference_logits.device)
    step = max(_COMPARED_ROWS, torch.get_num_threads()) if reference_logits.is_cpu else LOGIT_ROWS
    for start in range(0, len(targets), step):
        rows = slice(start, start + step)
        theirs, their_top, their_loss = _predictions(reference_logits[rows], targets[rows])
        for result, logits in zip(results, all_logits, strict=True):
            ours, our_top, loss = _predictions(logits[rows], targets[rows])
            agreeing = (our_top[:, 0] == their_top[:, 0]).float()
            kl = divergence(ours, theirs)
            result[:, rows] = torch.stack([kl, agreeing, _overlap(our_top, their_top), loss, their_loss])
    return results


def _predictions(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the log probabilities, the likeliest tokens and the loss."""
    log_probabilities = logits.log_softmax(-1)
    loss = -log_probabilities.gather(1, targets[:, None])[:, 0]
    return log_probabilities, log_probabilities.topk(TOP).indices, loss


def score(
    architecture: Architecture,
    predictors: Sequence[Predictor],
    reference: Predictor,
    targets: Tensor,
    progress: Progress,
) -> list[Scores]:
    """Scores all predictors together, since the reference's logits are costly to compute and too large to keep."""
    stage = "Comparing the predictions"
    by_token = torch.empty(len(predictors), 5, len(targets))
    for start in range(0, len(targets), LOGIT_ROWS):
        progress(stage, start, len(targets))
        rows = slice(start, start + LOGIT_ROWS)
        expected = reference.head(reference.trace.states[rows])
        logits = [each.head(each.trace.states[rows]).to(expected.device) for each in predictors]
        by_token[:, :, rows] = _compare_each(logits, expected, targets[rows].to(expected.device))
        del logits  # so that the heads can use their memory again
    progress(stage, len(targets), len(targets))
    pairs = zip(predictors, by_token, strict=True)
    return [_scores(architecture, each.trace, reference.trace, compared) for each, compared in pairs]


def _scores(architecture: Architecture, trace: Trace, reference: Trace, by_token: Tensor) -> Scores:
    overlaps = torch.stack(list(map(_overlap, trace.routes, reference.routes)))  # [L, T]
    moe_layers = [layer for layer in range(architecture.layers) if architecture.is_moe(layer)]
    moe_overlaps = overlaps[moe_layers] if moe_layers else overlaps
    distance = (trace.layer_outputs - reference.layer_outputs).norm(dim=-1)
    error = distance / reference.layer_outputs.norm(dim=-1).clamp_min(1e-30)
    routed = torch.stack([routes.flatten().bincount(minlength=architecture.experts) for routes in reference.routes])
    kl, top1, top5, loss, reference_loss = by_token
    routes = moe_overlaps.mean(0)
    return Scores(kl, top1, top5, loss, reference_loss, routes, overlaps.sum(1)[None], error.T, routed[None])


def _overlap(ours: Tensor, theirs: Tensor) -> Tensor:
    """Returns the fraction of each row of `theirs` that is in that row of `ours`, in any order."""
    return (ours[:, None, :] == theirs[:, :, None]).any(-1).float().mean(-1)
