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
    located = locate(model)
    out = out.expanduser()
    if located.converted and (size := located.download[1]):
        notify(f"{located.label} needs a download of {decimal(size)}.")
    with Bars() as progress:
        layers = Counter(write(located, out, progress).values())
    show_table(
        [
            ("Checkpoint", str(out)),
            (
                "Experts",
                "; ".join(
                    f"{encoding.label} in {count} layer{'s' * (count > 1)}" for encoding, count in layers.items()
                ),
            ),
            ("Size", folder_size(out)),
            ("Time", f"{time.perf_counter() - started:.1f} s"),
            ("Status", "format-compatible; not loaded by vLLM or SGLang"),
        ]
    )
