from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import ling_edge
from ling_edge.cli.display import Bars, notify, show_table
from ling_edge.cli.options import Device, DeviceOption, JsonOption, ModelArgument, check_json_target, write_json
from ling_edge.text import read_text


def evaluate(
    model: ModelArgument,
    reference: Annotated[str, typer.Option(metavar="SOURCE", help="The checkpoint that MODEL was made from.")],
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="UTF-8 text to use instead of the default.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=2, help="Use only the start of the text.")] = None,
    json_file: JsonOption = None,
    device: DeviceOption = Device.auto,
) -> None:
    """Measure what quantizing cost, against transformers on the original weights."""
    from ling_edge.quant import accuracy
    from ling_edge.quant.source import locate

    check_json_target(json_file)
    text = text or accuracy.DEFAULT_TEXT
    content = read_text(text)
    with Bars() as progress:
        source, loaded = locate(reference), ling_edge.load(model, device, notify=notify, progress=progress)
        report = accuracy.evaluate(loaded, source, content, max_tokens, progress)
    release = report.reference_release
    if release != "bf16":
        release = f"the {release} release, itself quantized: its own loss against bf16 is not counted"
    change = report.perplexity / report.reference_perplexity - 1
    spread = f"median {report.kl_median:.3g}, 90% {report.kl_p90:.3g}, 99% {report.kl_p99:.3g}"
    show_table(
        [
            ("Model", f"{report.model} on {report.device}"),
            ("Reference", f"{report.reference} ({release})"),
            ("Text", f"{text.name}, {report.tokens:,} tokens"),
            ("KL divergence", f"mean {report.kl_mean:.3g}"),
            ("", f"{spread}, max {report.kl_max:.3g}"),
            ("Top-1 agreement", f"{report.top1_agreement:.2%}"),
            ("Perplexity", f"{report.perplexity:,.3f}, against {report.reference_perplexity:,.3f} ({change:+.2%})"),
        ]
    )
    write_json(json_file, asdict(report) | {"text": text.name})
