"""Options that several commands share."""

import json
import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ling_edge.errors import LingEdgeError


class Device(StrEnum):
    """These are the choices of --device."""

    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


class Experts(StrEnum):
    """These are the choices of --experts."""

    int4 = "int4"
    fp8 = "fp8"


class Method(StrEnum):
    """These are the choices of --method."""

    calibrated = "calibrated"
    fast = "fast"
    quanto = "quanto"


_DENSE_CODES = ("int4-rotated", "int5", "int6", "int8", "bf16", "int4")
_DENSE_WIDTHS = {"4.5": "int4-rotated", "5": "int5", "6": "int6", "8": "int8", "16": "bf16"}


def _dense_code(text: str) -> str:
    typed = text.strip().lower().replace(",", ".")
    code = _DENSE_WIDTHS.get(typed, typed)
    if code not in _DENSE_CODES:
        raise typer.BadParameter(f"{text} is not one of {', '.join(_DENSE_CODES)}.")
    return code


def token_count(text: str | int) -> int:
    """Typer passes an option's default through here too, as a number."""
    match = re.fullmatch(r"\s*(\d{1,12}|\d{1,3}(?:,\d{3}){1,3})\s*(k?)\s*", str(text), re.IGNORECASE | re.ASCII)
    if not match:
        raise typer.BadParameter(f"{text} is not a number of tokens, such as 8192 or 32K.")
    digits, suffix = match.groups()
    count = int(digits.replace(",", ""))
    return count * 1024 if suffix else count


def tokens_option(least: int = 0, **settings: Any) -> Any:
    def parse(text: str | int) -> int:
        count = token_count(text)
        if count < least:
            raise typer.BadParameter(f"It must be at least {least}.")
        return count

    return typer.Option(metavar="TOKENS", parser=parse, **settings)


ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder or hub id. If it is not quantized yet, that is done first.")
]
DeviceOption = Annotated[Device, typer.Option(help="auto takes a GPU if there is one that can run the model.")]
ContextOption = Annotated[
    int | None,
    tokens_option(
        help="Prompt and reply together, such as 8192 or 32K.",
        show_default="what suits the memory",
    ),
]
GpuMemoryOption = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Use no more than this, such as 24GB.", show_default="what is free")
]
CacheDiskOption = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Disk for long prompts, which then outlast a restart.", show_default="off"),
]
DraftsOption = Annotated[bool, typer.Option(help="Guess tokens ahead where that is faster. Replies stay the same.")]
DenseOption = Annotated[
    str | None,
    typer.Option(
        metavar="SCHEME",
        parser=_dense_code,
        help="The other large matrices: int4-rotated (or 4.5), int5, int6, int8, bf16, or plain int4.",
        show_default="about 2 bits above the experts",
    ),
]
BitsOption = Annotated[
    str,
    typer.Option(
        metavar="B",
        help="If MODEL is not quantized yet: the bits of its experts, from 2 to 4.5. "
        "auto reuses any conversion, or makes the largest that keeps this machine off the disk.",
    ),
]
MethodOption = Annotated[
    Method | None,
    typer.Option(
        help="If MODEL is not quantized yet: how it is rounded. fast reads no text, and is less accurate.",
        show_default="any conversion, or else calibrated",
    ),
]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before a long conversion or download.")]
JsonOption = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the results as JSON.")]


def parse_size(option: str, text: str | None) -> int | None:
    """80GB and 80G are 80 * 10^9 bytes, and 80GiB is 80 * 2^30."""
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,15}\.?\d*|\.\d+)\s*([kmgt])(i?)b?\s*", text, re.IGNORECASE | re.ASCII)
    if not match or not float(match[1]):
        raise LingEdgeError(f"{option} {text} is not a size. Give a number and a unit, such as 80GB or 74.5GiB.")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    power = "kmgt".index(prefix.lower()) + 1
    return round(float(number) * base**power)


def parse_bits(text: str) -> float | Literal["auto"]:
    """Reads 3, 3.5, 3,5, 3bit, 3-bit, 3 bpw or auto."""
    if text.strip().lower() == "auto":
        return "auto"
    match = re.fullmatch(r"\s*(\d{1,3}(?:[.,]\d*)?)[\s-]*(?:b|bits?|bpw)?\s*", text, re.IGNORECASE | re.ASCII)
    if not match:
        raise LingEdgeError(f"--bits {text} is not a size. Give auto, or a number from 2 to 4.5, such as 3 or 3.25.")
    return float(match[1].replace(",", "."))


def parse_size_of_experts(bits: str | None, experts: Experts | None) -> float | Literal["auto"] | None:
    """Reads --bits in a command that has --experts too. The two can agree only on int4."""
    if bits is None:
        return None
    size = parse_bits(bits)
    if experts and (experts, size) != (Experts.int4, 4.5):
        raise LingEdgeError(f"--bits {bits} and --experts {experts} ask for different experts. Drop one of them.")
    return size


def check_json_target(path: Path | None) -> None:
    check_target("--json", path, _holds_results)


def check_html_target(path: Path | None) -> None:
    check_target("--html", path, lambda start: b'<meta name="generator" content="ling-edge eval">' in start)


def check_target(option: str, path: Path | None, is_ours: Callable[[bytes], bool]) -> None:
    """Runs before the work, so that a slip in the path neither wastes it nor replaces a file of another kind."""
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
    return opens and any(key in start for key in (b'"kl_mean":', b'"decode_tokens_per_second":', b'"gpu_bytes":'))


def write_json(path: Path | None, results: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
