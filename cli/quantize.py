import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from ling_edge.cli.display import Bars, notify, show_table


class Experts(StrEnum):
    int4 = "int4"
    fp8 = "fp8"


class Dense(StrEnum):
    int8 = "int8"
    bf16 = "bf16"
    int4 = "int4"


def quantize(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A folder or hub id: a bf16, fp8 or int4 release.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    experts: Annotated[Experts, typer.Option(help="The routed experts, nearly all of the weights.")] = Experts.int4,
    dense: Annotated[Dense, typer.Option(help="The other large matrices.")] = Dense.int8,
) -> None:
    """Turn a Ling 3.0 checkpoint into a self-contained quantized model."""
    from ling_edge.format.schemes import BY_CODE
    from ling_edge.quant import convert
    from ling_edge.quant.recipe import Recipe
    from ling_edge.quant.source import locate

    started, located, out = time.perf_counter(), locate(source), out.expanduser()
    if size := located.download[1]:
        notify(f"{located.label} needs a download of {decimal(size)}.")
    with Bars() as progress:
        manifest = convert.quantize(located, out, Recipe(BY_CODE[experts], BY_CODE[dense]), progress)
    carried = ", the release's own codes and scales" if manifest.release == experts else ""
    show_table(
        [
            ("Model", str(out)),
            ("Source", f"{manifest.source} ({manifest.release})"),
            ("Experts", f"{experts}{carried}"),
            ("Dense", dense),
            ("Size", decimal(sum(path.stat().st_size for path in out.iterdir()))),
            ("Time", f"{time.perf_counter() - started:.1f} s"),
        ]
    )
