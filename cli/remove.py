"""`ling-edge rm` deletes what `ling-edge list` shows."""

from typing import Annotated

import typer
from rich.filesize import decimal

from ling_edge.cli.terminal.display import notify, printable, results
from ling_edge.cli.terminal.questions import ask, can_ask
from ling_edge.errors import LingEdgeError


def remove(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="As `ling-edge list` shows them.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")] = False,
) -> None:
    """Delete cached conversions, downloads or other cached files. It never deletes a folder of your own."""
    from ling_edge.quant.storage.inventory import conversions_of, find_entries

    entries = find_entries(names)
    for entry in entries:  # so that either all are deleted or none
        entry.check_removable()
    for entry in entries:
        if entry.path.is_symlink():
            notify(f"{entry.name}: a link. Only the link goes, and {entry.path.resolve()} stays.")
        else:
            notify(f"{entry.name}: {entry.description}, {decimal(entry.size)}.")
    if not yes and not can_ask():
        raise LingEdgeError("Nothing was deleted, since there is no terminal to ask at. Add --yes to go ahead.")
    if not yes and not ask("Delete this?" if len(entries) == 1 else f"Delete these {len(entries)}?"):
        notify("Nothing was deleted.")
        raise typer.Exit(1)
    for entry in entries:
        freed = entry.freeable
        entry.remove()
        results.print(f"Deleted {printable(entry.name)}, which freed {decimal(freed)}.")
    for entry in entries:
        if kept := conversions_of(entry.name):
            notify(f"What was converted from {entry.name} is kept, and still runs: {', '.join(kept)}.")
