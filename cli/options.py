"""Options that several commands share."""

import json
import re
from collections.abc import Callable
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


def parse_size(option: str, text: str) -> int:
    """80GB and 80G are 80 * 10^9 bytes, and 80GiB is 80 * 2^30."""
    match = re.fullmatch(r"\s*(\d{1,15}\.?\d*|\.\d+)\s*([kmgt])(i?)b?\s*", text, re.IGNORECASE | re.ASCII)
    if not match:
        raise LingEdgeError(f"{option} {text} is not a size. Give a number and a unit, such as 80GB or 74.5GiB.")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2].lower()) + 1))


def check_json_target(path: Path | None) -> None:
    _check_target("--json", path, _holds_results)


def check_html_target(path: Path | None) -> None:
    _check_target("--html", path, lambda start: b'<meta name="generator" content="ling-edge eval">' in start)


def _check_target(option: str, path: Path | None, is_ours: Callable[[bytes], bool]) -> None:
    """Before the work, so that a slip in the path neither wastes it nor replaces a file of another kind."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise LingEdgeError(f"{option} {path} cannot be written. Name a file in a folder that exists.")
    if not path.is_file():
        return
    with path.open("rb") as file:
        start = file.read(4096).replace(b"\r\n", b"\n")
    if start and not is_ours(start):
        raise LingEdgeError(f"{option} {path} would replace a file that is not an earlier result. Choose another name.")


def _holds_results(start: bytes) -> bool:
    opens = start.startswith((b'{\n  "model":', b'{\n  "models":'))
    return opens and (b'"kl_mean":' in start or b'"decode_tokens_per_second":' in start)


def write_json(path: Path | None, results: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
