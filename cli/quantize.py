"""The `quantize` command."""

import functools
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from ling_edge.cli.options import DenseOption, Device, Experts, Method, parse_size, parse_size_of_experts
from ling_edge.cli.terminal.display import Bars, folder_size, notify, show_table
from ling_edge.errors import LingEdgeError

if TYPE_CHECKING:
    from ling_edge.format.manifest import Manifest
    from ling_edge.format.schemes import Scheme
    from ling_edge.quant.recipe import Recipe
    from ling_edge.quant.sources.source import Source


def quantize(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A folder or hub id: a bf16, fp8 or int4 release.")],
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="A new or empty folder, or one that this command left unfinished.")
    ],
    bits: Annotated[
        str | None,
        typer.Option(
            metavar="B",
            help="The bits of the routed experts, nearly all of the weights: 2 to 4.5 in quarters, "
            "or auto for the most that keep this machine off the disk.",
            show_default="4.5, which is int4",
        ),
    ] = None,
    experts: Annotated[Experts | None, typer.Option(help="In place of --bits.", show_default=False)] = None,
    dense: DenseOption = None,
    method: Annotated[
        Method, typer.Option(help="fast reads no text, and quanto is a baseline for int4.")
    ] = Method.calibrated,
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="UTF-8 text, or a data set in JSON or JSON Lines; it may be gzipped."),
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Such as 50GB. Each layer gets the bits that help most.")
    ] = None,
    portable: Annotated[bool, typer.Option("--portable", help="Keep to what `export` can write.")] = False,
    report: Annotated[bool, typer.Option(help="End with a short measure of what quantizing cost.")] = True,
    device: Annotated[Device, typer.Option(help="auto takes a GPU that has room for one layer.")] = Device.auto,
) -> None:
    """Turn a Ling 3.0 checkpoint into a self-contained quantized model, and report what that cost."""
    max_bytes = parse_size("--max-size", max_size)
    size = parse_size_of_experts(bits, experts)
    if size is not None and max_bytes:
        raise LingEdgeError("--max-size chooses the experts' bits for each layer. Drop it, or --bits.")
    if size == "auto" and (portable or method is Method.quanto):
        other = "--portable" if portable else "--method quanto"
        raise LingEdgeError(f"{other} has no experts smaller than int4 to choose from. Drop it, or --bits auto.")
    from ling_edge.format.schemes import BY_CODE
    from ling_edge.quant import convert
    from ling_edge.quant.allocation.expected_kl import describe_accuracy
    from ling_edge.quant.announcements import announce_spare_download
    from ling_edge.quant.recipe import Recipe, experts_of
    from ling_edge.quant.sources.source import locate

    if calibration:
        calibration = calibration.expanduser()
    scheme = experts_of(size) if isinstance(size, float) else BY_CODE[experts or Experts.int4]
    recipe = Recipe(scheme, BY_CODE[dense] if dense else None, method.value, portable, calibration, max_bytes)
    once = functools.cache(notify)  # the report would repeat the conversion's notices
    started = time.perf_counter()
    out = out.expanduser()
    with Bars() as progress:
        located = locate(source, notify, progress)
        _announce_download(located)
        if size == "auto":
            recipe = _sized_to_machine(recipe, located, out, device)
        elif scheme.trellis:
            notify(describe_accuracy(scheme.bits, located.release, recipe.calibrates))
        manifest = convert.quantize(located, out, recipe, progress, device=device, notify=once, keep_reference=True)
    show_table(
        [
            ("Model", str(out)),
            ("Source", f"{manifest.source} ({manifest.release})"),
            ("Experts", _describe_experts(manifest)),
            ("Dense", _describe_dense(manifest)),
            ("Size", folder_size(out)),
            ("Time", f"{time.perf_counter() - started:.1f} s"),
        ]
    )
    if report:
        from ling_edge.cli.terminal.report import show_short_report
        from ling_edge.quant.evaluation.accuracy import short_report
        from ling_edge.quant.output.card import awaits_report, write_card

        # A GPU with room for a layer need not have room for the dense weights of all.
        report_device = Device.cpu if device is Device.cpu else Device.auto
        with progress:
            measured = short_report(out, located, report_device, once, progress)
        if awaits_report(out, manifest):
            write_card(out, manifest, measured)
        show_short_report(measured)
    announce_spare_download(located, notify)


def _announce_download(source: "Source") -> None:
    _ = source.architecture  # another kind of model is refused without talk of downloading it
    folder, size = source.download
    if size and not source.converted:
        notify(f"{source.label} needs a download of {decimal(size)} into {folder}.")


def _sized_to_machine(recipe: "Recipe", source: "Source", out: Path, device: Device) -> "Recipe":
    """A conversion that `out` holds or has begun keeps its size."""
    from ling_edge.quant.allocation.sizes import auto_bits
    from ling_edge.quant.output.earlier import recipe_in
    from ling_edge.quant.recipe import experts_of
    from ling_edge.runtime.devices import check_device
    from ling_edge.runtime.fit import Machine
    from ling_edge.runtime.startup import Limits

    check_device(device)
    if begun := recipe_in(out, source, recipe.in_each_size()):
        return begun
    bits = auto_bits(recipe, source, Machine.installed(device, Limits()), notify)
    return replace(recipe, experts=experts_of(bits))


def _describe_experts(manifest: "Manifest") -> str:
    from ling_edge.quant.evaluation.report_tables import ranges

    layers = defaultdict["Scheme", list[int]](list)
    for layer, scheme in manifest.expert_schemes.items():
        layers[scheme].append(layer)
    parts = []
    for scheme in sorted(layers, key=lambda scheme: scheme.bits_per_weight):
        part = f"{scheme.bits:g} bits" if scheme.trellis else scheme.code.partition("-")[0]
        if len(layers) > 1:
            noun = "layer" if len(layers[scheme]) == 1 else "layers"
            part += f" in {noun} {ranges(layers[scheme])}"
        if scheme.code == manifest.release:
            part += ", the release's own codes and scales"
        parts.append(part)
    rounded = any(scheme.bits < 8 and scheme.code != manifest.release for scheme in layers)
    if rounded and manifest.method:
        parts.append(_describe_method(manifest))
    return ("; " if len(layers) > 1 else ", ").join(parts)


def _describe_dense(manifest: "Manifest") -> str:
    scheme = manifest.schemes["head"]
    if scheme.rotation > 1 and manifest.calibration:
        return f"{scheme.code}, {_describe_method(manifest)}"
    return scheme.code


def _describe_method(manifest: "Manifest") -> str:
    if manifest.calibration:
        return f"{manifest.method} on {manifest.calibration.tokens:,} tokens"
    return str(manifest.method)
