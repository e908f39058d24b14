"""The `doctor` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from ling_edge.cli.options import Device, DeviceOption
from ling_edge.cli.terminal.display import Bars, notify, results, show_table
from ling_edge.errors import LingEdgeError

if TYPE_CHECKING:
    from ling_edge.runtime.self_check import Check


def doctor(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Check on its weights, not the built-in miniature's.")
    ] = None,
    device: DeviceOption = Device.auto,
) -> None:
    """Show the hardware, measure its memory, and check every kernel against its reference."""
    from ling_edge.format.folder import ModelFolder
    from ling_edge.progress import no_notices
    from ling_edge.quant.cache import runnable_folder
    from ling_edge.quant.diagnosis import diagnose
    from ling_edge.runtime.devices import open_backend
    from ling_edge.runtime.hardware import describe

    with Bars() as progress:
        backend = open_backend(device, 0, no_notices, progress)
    on_gpu = backend.device.type == "cuda"
    show_table(describe(on_gpu))
    with Bars() as progress:
        folder = None
        if model:
            folder = ModelFolder(runnable_folder(model, device, notify, progress))
            folder.verify(notify, progress)
        checks = list(diagnose(folder, backend, progress))
    show_checks(checks, on_gpu)


def show_checks(checks: "list[tuple[str, Check]]", on_gpu: bool) -> None:
    """Shows each check beside the name of its model, and raises an error if any failed."""
    results.print("\nRelative error of each kernel against its float32 reference", style="bold")
    rows = []
    for name, check in checks:
        verdict = "ok" if check.passed else "FAILED"
        rows.append((f"{name}: {check.name}", f"{check.error:.1e}  {verdict}"))
    show_table(rows)
    failed = sum(not check.passed for _, check in checks)
    if failed:
        remedy = "Update the driver and Triton, or use --device cpu" if on_gpu else "Update Numba"
        raise LingEdgeError(f"{failed} of {len(checks)} checks failed. {remedy}.")
    results.print(f"All {len(checks)} checks passed.")
