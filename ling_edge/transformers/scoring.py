"""The logits and the loss of a padded batch, as `forward` returns them."""

import torch
import torch.nn.functional as F
from rich.filesize import decimal
from torch import Tensor

from ling_edge import host_memory
from ling_edge.engine.engine import Engine
from ling_edge.engine.sequence import ContextFull
from ling_edge.errors import LingEdgeError
from ling_edge.transformers.padding import Row

_IGNORED = -100  # the label that transformers leaves out of a loss


def kept_columns(width: int, logits_to_keep: int | Tensor) -> Tensor:
    """Returns the last so many columns, with 0 for all of them, or else the columns that a tensor lists."""
    columns = torch.arange(width)
    return columns[logits_to_keep.cpu()] if isinstance(logits_to_keep, Tensor) else columns[-logits_to_keep:]


def batch_logits(engine: Engine, rows: list[Row], kept: Tensor) -> Tensor:
    """Returns float32 [rows, kept columns, vocabulary] on the host, with zeros at the padding."""
    shape = len(rows), len(kept), engine.architecture.vocabulary
    needed = 4 * torch.Size(shape).numel()
    free = host_memory.available_ram()
    if needed > free:
        raise ContextFull(
            f"The logits of {len(rows) * len(kept):,} tokens need {decimal(needed)} of RAM, and {decimal(free)} is "
            "free. Use a smaller batch, or logits_to_keep."
        )
    logits = torch.zeros(shape)
    for row, row_logits in zip(rows, logits, strict=True):
        places = torch.isin(kept, row.columns).nonzero()[:, 0]
        if not len(places):
            continue
        positions = torch.searchsorted(row.columns, kept[places])  # of those columns among the row's tokens
        start = int(positions.min())
        for piece in engine.logits(row.tokens[: int(positions.max()) + 1], skipped=start):
            is_here = (start <= positions) & (positions < start + len(piece))
            row_logits[places[is_here]] = piece[positions[is_here] - start]
            start += len(piece)
    return logits


def next_labels(labels: Tensor, rows: list[Row], width: int, kept: Tensor) -> Tensor:
    """Returns the label that each kept column predicts. Padding predicts nothing, and is not predicted."""
    if labels.shape != (len(rows), width):
        raise LingEdgeError(f"labels has the shape {list(labels.shape)}, and must have that of input_ids.")
    shifted = F.pad(labels.cpu()[:, 1:], (0, 1), value=_IGNORED)[:, kept]
    is_scored = torch.stack([torch.isin(kept, row.columns) & torch.isin(kept + 1, row.columns) for row in rows])
    return shifted.masked_fill(~is_scored, _IGNORED)
