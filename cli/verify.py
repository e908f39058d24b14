"""The `verify` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from ling_edge.cli.terminal.display import Bars, notify, results, show_table

if TYPE_CHECKING:
    from ling_edge.format.folder import ModelFolder
    from ling_edge.format.verification import Difference


def verify(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A quantized model's folder or hub id.")],
    accept_edits: Annotated[
        bool,
        typer.Option(
            "--accept-edits", help="Store new checksums for the config, tokenizer and template. Never for weights."
        ),
    ] = False,
) -> None:
    """Check a model's files against the checksums that were stored with them."""
    from ling_edge.format.folder import ModelFolder
    from ling_edge.format.manifest import Manifest
    from ling_edge.format.verification import damage_error, find_differences
    from ling_edge.quant.cache import runnable_folder

    with Bars() as progress:
        path = runnable_folder(model, None, notify, progress)
        checksums = Manifest.read(path).checksums
        differences = find_differences(path, checksums, progress, reread=True)
    can_accept = accept_edits and all(each.is_text for each in differences)
    if differences and not can_accept:
        show_table((each.name, each.fault) for each in differences)
        raise damage_error(path, differences)
    folder = ModelFolder(path)
    if differences:
        _accept(folder, differences)
    elif checksums:
        results.print(f"All {len(checksums)} files match their checksums.")
    else:
        results.print("Every tensor is there, but this folder holds no checksums, so their contents were not checked.")


def _accept(folder: "ModelFolder", edits: "list[Difference]") -> None:
    from ling_edge.chat.files import ChatFiles
    from ling_edge.format.manifest import store_checksums

    ChatFiles(folder.path, folder.config)  # files that cannot be loaded are not accepted
    checksums = dict(folder.manifest.checksums)
    for edit in edits:
        if edit.found is None:
            del checksums[edit.name]
        else:
            checksums[edit.name] = edit.found
    store_checksums(folder.path, checksums)
    results.print(f"The weights match their checksums. Accepted the changes to {', '.join(e.name for e in edits)}.")
