"""Quantize Ling 3.0 and run it on one GPU or a CPU."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from ling_edge.errors import LingEdgeError
from ling_edge.progress import Notify, Progress, no_progress

if TYPE_CHECKING:
    from ling_edge.chat.model import Model

__all__ = ["MINIATURE", "LingEdgeError", "load"]

_log = logging.getLogger(__name__)

MINIATURE = Path(__file__).parent / "miniature"
"""A checkpoint in Ling 3.0's architecture and layout, trained on a toy dialogue. It is not Ling."""


def load(
    path: str | Path,
    device: str = "auto",
    *,
    notify: Notify = _log.warning,
    progress: Progress = no_progress,
) -> "Model":
    """Opens a model folder or hub id. A checkpoint that is not quantized yet goes through the cache folder first.

    `device` is auto, cpu, cuda, or reference for the slow float32 twin of the kernels.
    """
    # Imported here because torch takes a second, and `ling-edge --help` imports this package.
    from ling_edge.chat.model import Model
    from ling_edge.engine.devices import check_device, choose_backend
    from ling_edge.format.folder import ModelFolder
    from ling_edge.quant.cache import runnable_folder

    check_device(device)
    folder = ModelFolder(runnable_folder(path, device, notify, progress))
    return Model(folder, choose_backend(device, folder, notify, progress), progress)
