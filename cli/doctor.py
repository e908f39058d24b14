from typing import Annotated

import typer

from ling_edge.cli.options import Device, DeviceOption
from ling_edge.cli.terminal.display import Bars, notify, results, show_table
from ling_edge.errors import LingEdgeError


def doctor(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="Check on its weights, not the built-in miniature's.")
    ] = None,
    device: DeviceOption = Device.auto,
) -> None:
    """Show the hardware, measure its memory, and check every kernel against its reference."""
    from ling_edge.progress import no_notices
    from ling_edge.quant.cache import runnable_folder
    from ling_edge.quant.diagnosis import diagnose
    from ling_edge.runtime.devices import open_backend
    from ling_edge.runtime.hardware import describe

    with Bars() as progress:
        backend = open_backend(device, 0, no_notices, progress)
    show_table(describe(backend.device.type == "cuda"))
    with Bars() as progress:
        folder = runnable_folder(model, device, notify, progress) if model else None
        checks = list(diagnose(folder, backend, progress))
    results.print("\nRelative error of each kernel against its float32 reference", style="bold")
    show_table((f"{name}: {c.name}", f"{c.error:.1e}  {'ok' if c.passed else 'FAILED'}") for name, c in checks)
    if failed := sum(not check.passed for _, check in checks):
        remedy = (
            "Update the driver and Triton, or use --device cpu" if backend.device.type == "cuda" else "Update Numba"
        )
        raise LingEdgeError(f"{failed} of {len(checks)} checks failed. {remedy}.")
    results.print(f"All {len(checks)} checks passed.")
