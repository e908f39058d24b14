"""The `export` command."""

import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from ling_edge.cli.terminal.display import Bars, folder_size, notify, show_table


def export(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or hub id, made by `quantize --portable`.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
) -> None:
    """Write a portable model as a compressed-tensors checkpoint, the format of vLLM and SGLang."""
    from ling_edge.quant.export.checkpoint import export as write
    from ling_edge.quant.sources.source import locate

    started = time.perf_counter()
    located = locate(model, notify)
    out = out.expanduser()
    _, download_bytes = located.download
    if located.converted and download_bytes:
        notify(f"{located.label} needs a download of {decimal(download_bytes)}.")
    with Bars() as progress:
        encodings = write(located, out, progress, notify=notify)
    experts = []
    for encoding, count in Counter(encodings.values()).items():
        noun = "layer" if count == 1 else "layers"
        experts.append(f"{encoding.label} in {count} {noun}")
    show_table(
        [
            ("Checkpoint", str(out)),
            ("Experts", "; ".join(experts)),
            ("Size", folder_size(out)),
            ("Time", f"{time.perf_counter() - started:.1f} s"),
            ("Status", "vLLM's loader reads this format; it has not been served on a GPU"),
            ("vLLM needs", """--hf-overrides '{"head_dim": 128}'"""),
        ]
    )
