"""Takes the padding off a batch, since the engine gives each sequence its own length."""

from typing import NamedTuple

import torch
from torch import Tensor

from ling_edge.errors import LingEdgeError


class Row(NamedTuple):
    """A row is one sequence of a batch: its real tokens, and the columns in which they stand."""

    tokens: list[int]
    columns: Tensor


def unpadded(input_ids: Tensor | None, attention_mask: Tensor | None) -> list[Row]:
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or not input_ids.numel():
        raise LingEdgeError(
            "input_ids must be a tensor of shape [batch, tokens] that is not empty. "
            'A tokenizer returns one with return_tensors="pt".'
        )
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    if mask.shape != input_ids.shape:
        raise LingEdgeError(
            f"attention_mask has the shape {list(mask.shape)}, and must have that of input_ids, "
            f"{list(input_ids.shape)}."
        )
    columns = [row.nonzero()[:, 0] for row in mask.cpu()]
    return [Row(ids[kept].tolist(), kept) for ids, kept in zip(input_ids.cpu(), columns, strict=True)]
