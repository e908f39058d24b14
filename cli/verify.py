from typing import Annotated

import typer

from ling_edge.cli.terminal.display import Bars, notify, results, show_table
from ling_edge.errors import LingEdgeError


def verify(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A quantized model's folder or hub id.")],
) -> None:
    """Check a model's files against the checksums that were stored with them."""
    from ling_edge.format.folder import ModelFolder
    from ling_edge.format.integrity import damaged_files
    from ling_edge.format.manifest import Manifest
    from ling_edge.quant.cache import runnable_folder

    with Bars() as progress:
        path = runnable_folder(model, None, notify, progress)
        checksums = Manifest.read(path).checksums
        damaged = list(damaged_files(path, checksums, progress))
    if damaged:
        show_table(damaged)
        raise LingEdgeError(
            f"{path} is not as it was written. Fetch those files again, or delete it and quantize again."
        )
    ModelFolder(path)
    if checksums:
        results.print(f"All {len(checksums)} files match their checksums.")
    else:
        results.print("Every tensor is there, but this folder holds no checksums, so their contents were not checked.")
