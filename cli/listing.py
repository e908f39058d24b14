"""`ling-edge list` shows what takes up the disk."""

import re
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size
from rich.filesize import decimal

from ling_edge.cache_folder import cache_root
from ling_edge.cli.terminal.display import notify, printable, results

if TYPE_CHECKING:
    from ling_edge.quant.storage.entry import Entry


def list_kept() -> None:
    """List the cached conversions, the downloads behind them, and what else takes up the disk."""
    from ling_edge.quant.sources.hub import hub_cache_folder
    from ling_edge.quant.storage.conversions import conversions
    from ling_edge.quant.storage.downloads import downloads
    from ling_edge.quant.storage.inventory import other_entries

    sections: dict[str, Sequence[Entry]] = {
        f"Conversions in {cache_root()}": conversions(),
        f"Downloads in {hub_cache_folder()}": downloads(),
        f"Other files in {cache_root()}": other_entries(),
    }
    for title, entries in sections.items():
        if entries:
            results.print(printable(title), style="bold")
            _show_rows([_row(entry) for entry in entries])
            results.print()
    if any(sections.values()):
        notify("`ling-edge rm NAME` deletes one. Folders that you named yourself are not listed.")
    else:
        notify(f"There are no conversions in {cache_root()}, and no downloads of Ling in {hub_cache_folder()}.")


def _row(entry: "Entry") -> dict[str, str]:
    return {
        "NAME": entry.name,
        "SOURCE": re.sub(r"(@[0-9a-f]{7})[0-9a-f]{33}$", r"\1", entry.source),
        "BITS": entry.bits,
        "METHOD": entry.method,
        "SIZE": decimal(entry.size),
        "LAST USED": time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)),
        "STATE": entry.state,
    }


def _show_rows(rows: list[dict[str, str]]) -> None:
    """Empty columns are left out. No line is folded to fit, so that a name can be copied or piped whole."""
    columns = [title for title in rows[0] if any(row[title] for row in rows)]
    lines = [columns, *([" ".join(printable(row[title]).split()) for title in columns] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        results.print("  ".join(map(set_cell_size, line, widths)).rstrip())
