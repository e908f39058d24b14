"""The `ling-edge` command. Commands import torch inside their bodies, so that `--help` stays instant."""

import io
import sys
from typing import Annotated

import typer

from ling_edge.cli import bench, chat, demo, doctor, evaluate, export, listing, plan, quantize, remove, serve, verify
from ling_edge.cli.terminal.display import results, show_error
from ling_edge.errors import LingEdgeError

app = typer.Typer(
    help="Quantize Ling 3.0 and run it on one GPU or a CPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("chat")(chat.chat)
app.command("serve")(serve.serve)
app.command("quantize")(quantize.quantize)
app.command("list")(listing.list_kept)
app.command("rm")(remove.remove)
app.command("export")(export.export)
app.command("eval")(evaluate.evaluate)
app.command("verify")(verify.verify)
app.command("bench")(bench.bench)
app.command("plan")(plan.plan)
app.command("doctor")(doctor.doctor)
app.command("demo")(demo.demo)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        results.print(f"ling-edge {version('ling-edge')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # files get UTF-8, and a terminal what it can show
            encoding = None if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="replace")
    try:
        app(prog_name="ling-edge")
    except LingEdgeError as error:
        show_error(str(error))
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        show_error(f"{error.strerror or error}{place}. Check the path, its permissions and the free disk space.")
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        show_error("Out of memory. Close other programs, shorten the prompt, or on a GPU lower --gpu-memory.")
    sys.exit(1)


def _is_out_of_memory(error: Exception) -> bool:
    """torch reports a failed allocation or memory map as a plain RuntimeError."""
    shortages = "out of memory", "allocate memory", "device not ready"  # the last is WSL's
    return isinstance(error, MemoryError) or any(words in str(error) for words in shortages)
