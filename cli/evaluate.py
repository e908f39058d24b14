"""`ling-edge eval` measures quantized models against their reference."""

import os
from pathlib import Path
from typing import Annotated

import typer

from ling_edge.cli.options import (
    Device,
    DeviceOption,
    JsonOption,
    check_html_target,
    check_json_target,
    tokens_option,
    write_json,
)
from ling_edge.cli.terminal.display import Bars, notify
from ling_edge.errors import LingEdgeError


def evaluate(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Folders or hub ids, shown side by side.")],
    reference: Annotated[str, typer.Option(metavar="SOURCE", help="The checkpoint that they were made from.")],
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text, or a data set as JSON or JSON Lines. It may be gzipped.")
    ] = None,
    max_tokens: Annotated[int | None, tokens_option(2, help="Use only the start of the text's domains.")] = None,
    sequence_length: Annotated[
        int | None, tokens_option(1, help="The most tokens in a sequence, such as 8K.", show_default="512")
    ] = None,
    noise_floor: Annotated[bool, typer.Option(help="Also run the reference in bf16, to show its own error.")] = True,
    json_file: JsonOption = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one page with plots.")] = None,
    device: DeviceOption = Device.auto,
) -> None:
    """Measure what quantizing cost, against transformers on the original weights."""
    check_json_target(json_file)
    check_html_target(html)
    if html and json_file and html.resolve() == json_file.resolve():
        raise LingEdgeError(f"--json and --html both name {html}. Give each a file of its own.")

    # transformers' layers make large temporaries, and huge pages spare them most of their page faults on Linux. torch
    # reads this setting once, before its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

    from ling_edge.cli.terminal.report import show_report
    from ling_edge.quant.cache import runnable_folder
    from ling_edge.quant.evaluation import accuracy
    from ling_edge.quant.evaluation.passages import Text
    from ling_edge.quant.evaluation.report_page import render_page
    from ling_edge.quant.sources.source import locate
    from ling_edge.runtime.devices import check_device

    check_device(device)
    content = Text.read(text, notify)
    with Bars() as progress:
        source = locate(reference, notify, progress)
        accuracy.check_sequence_length(sequence_length, source.architecture, source.label)  # before any conversion
        folders = [runnable_folder(model, device.value, notify, progress) for model in models]
        report = accuracy.evaluate(
            folders,
            source,
            content,
            max_tokens=max_tokens,
            sequence_length=sequence_length,
            noise_floor=noise_floor,
            device=device.value,
            notify=notify,
            progress=progress,
        )
    try:
        show_report(report)
    finally:  # a closed pipe must not lose the files
        write_json(json_file, report.to_json())
        if html:
            html.write_text(render_page(report), encoding="utf-8", errors="replace")
