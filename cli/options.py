"""Options that several commands share."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ling_edge.errors import LingEdgeError


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder or hub id. If it is not quantized yet, that is done first.")
]
DeviceOption = Annotated[Device, typer.Option(help="auto takes a GPU if the model fits one.")]
JsonOption = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the results as JSON.")]


def check_json_target(path: Path | None) -> None:
    """Before the work, so that a slip in the path neither wastes it nor replaces a file of another kind."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise LingEdgeError(f"--json {path} cannot be written. Name a file in a folder that exists.")
    if path.is_file() and path.stat().st_size and not _holds_results(path):
        raise LingEdgeError(f"--json {path} would replace a file that is not an earlier result. Choose another name.")


def _holds_results(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096)
    return start.startswith(b'{\n  "model":') and (b'"kl_mean":' in start or b'"decode_tokens_per_second":' in start)


def write_json(path: Path | None, results: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
