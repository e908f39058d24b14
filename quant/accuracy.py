"""What quantizing cost: a model's next-token distributions against its reference's, over a text."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ling_edge.chat.model import Model
from ling_edge.errors import LingEdgeError
from ling_edge.progress import Progress, no_progress
from ling_edge.quant.checkpoint import Checkpoint
from ling_edge.quant.output import require_space
from ling_edge.quant.reference import Reference
from ling_edge.quant.source import Source

DEFAULT_TEXT = Path(__file__).parent / "texts" / "evaluation" / "prose.txt"
SEQUENCE_TOKENS = 512
_BATCH_SEQUENCES = 64  # per pass of the reference over its weights; this bounds memory on long texts


@dataclass(frozen=True)
class Report:
    model: str
    reference: str
    reference_release: str  # bf16, or the fp8 or int4 of a release that is itself quantized
    device: str
    tokens: int  # that were scored
    kl_mean: float
    kl_median: float
    kl_p90: float
    kl_p99: float
    kl_max: float
    top1_agreement: float
    perplexity: float
    reference_perplexity: float


def compare(logits: Tensor, reference_logits: Tensor, targets: Tensor) -> Tensor:
    """Per token [T, 4]: KL(reference || model), whether the best tokens agree, and each side's loss."""
    ours, theirs = logits.log_softmax(-1), reference_logits.log_softmax(-1)
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).clamp_min(0)
    losses = (-side.gather(1, targets[:, None])[:, 0] for side in (ours, theirs))
    return torch.stack([divergence, (ours.argmax(-1) == theirs.argmax(-1)).float(), *losses], dim=1)


def evaluate(
    model: Model,
    source: Source,
    text: str,
    max_tokens: int | None = None,
    progress: Progress = no_progress,
) -> Report:
    tokens = model.encode(text)[:max_tokens]
    if len(tokens) < 2:
        raise LingEdgeError("The text has fewer than two tokens, so there is nothing to predict. Give a longer one.")
    # Each window is read from a fresh state, and holds one more token than it feeds: the last target.
    length = min(SEQUENCE_TOKENS, model.folder.architecture.context)
    windows = [tokens[start : start + length + 1] for start in range(0, len(tokens) - 1, length)]
    checkpoint = _matching_checkpoint(model, source, progress)
    reference, scores = Reference(checkpoint, model.engine.model.backend.device), []
    for first in range(0, len(windows), _BATCH_SEQUENCES):
        scores += _score(model, reference, windows[first : first + _BATCH_SEQUENCES], progress)
    divergence, agreement, loss, reference_loss = torch.cat(scores).double().numpy().T
    if not np.isfinite(divergence).all():
        raise LingEdgeError("The model's scores are NaN or infinite, so its files are damaged. Quantize again.")
    median, p90, p99, largest = np.percentile(divergence, [50, 90, 99, 100]).tolist()
    return Report(
        model=model.folder.path.resolve().name,
        reference=source.label,
        reference_release=checkpoint.release,
        device=model.device,
        tokens=len(divergence),
        kl_mean=float(divergence.mean()),
        kl_median=median,
        kl_p90=p90,
        kl_p99=p99,
        kl_max=largest,
        top1_agreement=float(agreement.mean()),
        perplexity=float(np.exp(loss.mean())),
        reference_perplexity=float(np.exp(reference_loss.mean())),
    )


def _matching_checkpoint(model: Model, source: Source, progress: Progress) -> Checkpoint:
    ours, theirs = model.folder.architecture, source.architecture
    for name in ("vocabulary", "hidden", "layers", "experts"):
        if getattr(ours, name) != getattr(theirs, name):
            raise LingEdgeError(
                f"{source.label} is a different model ({name}: {getattr(theirs, name)}, against {getattr(ours, name)})."
                f" Give the checkpoint that this one was made from, {model.folder.manifest.source}."
            )
    require_space(source.download)
    return Checkpoint(source.fetch(progress))


def _score(model: Model, reference: Reference, windows: list[list[int]], progress: Progress) -> list[Tensor]:
    states, head, scores = reference.final_states([window[:-1] for window in windows], progress), reference.head(), []
    for done, (window, state) in enumerate(zip(windows, states, strict=True)):
        progress("Running the quantized model", done, len(windows))
        targets, start = torch.tensor(window[1:], device=head.device), 0
        for logits in model.engine.logits(window[:-1]):
            rows = slice(start, start + len(logits))
            scores.append(compare(logits, state[rows] @ head.T, targets[rows]).cpu())
            start = rows.stop
    progress("Running the quantized model", len(windows), len(windows))
    return scores
