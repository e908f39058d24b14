"""The `serve` command."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ling_edge
from ling_edge.cli.options import (
    BitsOption,
    CacheDiskOption,
    ContextOption,
    Device,
    DeviceOption,
    DraftsOption,
    GpuMemoryOption,
    MethodOption,
    ModelArgument,
    YesOption,
    parse_bits,
    parse_size,
    tokens_option,
)
from ling_edge.cli.terminal.display import Bars, notify
from ling_edge.cli.terminal.questions import confirm_long_work
from ling_edge.progress import Progress

if TYPE_CHECKING:
    from ling_edge.engine.sampling import Options

_ANSWER_SECONDS = 60  # a server in a detached container or tmux has a terminal that nobody watches
_DEFAULTS = "Defaults for requests that do not say"
_CHECKPOINTS = "the checkpoint's"


def _default(meaning: str | None, usual: str) -> Any:
    return typer.Option(help=meaning, show_default=usual, rich_help_panel=_DEFAULTS)


def _default_tokens(meaning: str, usual: str) -> Any:
    return tokens_option(help=meaning, show_default=usual, rich_help_panel=_DEFAULTS)


def serve(
    model: ModelArgument,
    host: Annotated[str, typer.Option(help="Any but this machine's own needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8080,
    api_key: Annotated[str | None, typer.Option(envvar="LING_EDGE_API_KEY", help="Clients must send it.")] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="Let a site's pages use the server, such as https://chat.example.com."),
    ] = None,
    device: DeviceOption = Device.auto,
    bits: BitsOption = "auto",
    method: MethodOption = None,
    yes: YesOption = False,
    context: ContextOption = None,
    gpu_memory: GpuMemoryOption = None,
    drafts: DraftsOption = True,
    snapshot_memory: Annotated[
        str, typer.Option(metavar="SIZE", help="RAM for earlier conversations, up to a quarter of what is free.")
    ] = "4GB",
    cache_disk: CacheDiskOption = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, max=8, help="The most replies at once.", show_default="as many as fit, up to 8")
    ] = None,
    think: Annotated[
        bool, typer.Option(help="Let the model reason before it answers.", rich_help_panel=_DEFAULTS)
    ] = True,
    reasoning_budget: Annotated[int | None, _default_tokens("Close the reasoning after this many.", "none")] = None,
    max_tokens: Annotated[int | None, _default_tokens("Per reply, with its reasoning.", "32768")] = None,
    temperature: Annotated[float | None, _default("0 is greedy.", _CHECKPOINTS)] = None,
    top_p: Annotated[float | None, _default(None, _CHECKPOINTS)] = None,
    top_k: Annotated[int | None, _default("0 keeps every token.", _CHECKPOINTS)] = None,
    min_p: Annotated[float | None, _default("A fraction of the likeliest token's probability.", "0")] = None,
    presence_penalty: Annotated[float | None, _default("From -2 to 2, over the reply.", "0")] = None,
    frequency_penalty: Annotated[float | None, _default("From -2 to 2, over the reply.", "0")] = None,
    repetition_penalty: Annotated[float | None, _default("Over the prompt and the reply.", "1")] = None,
    seed: Annotated[int | None, _default("Makes the replies repeatable.", "random")] = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs, with a chat page."""
    loading: dict[str, Any] = {
        "bits": parse_bits(bits),
        "method": method.value if method else None,
        "confirm": None if yes else partial(confirm_long_work, patience=_ANSWER_SECONDS),
        "context": context,
        "gpu_memory": parse_size("--gpu-memory", gpu_memory),
        "snapshot_memory": parse_size("--snapshot-memory", snapshot_memory),
        "cache_disk": parse_size("--cache-disk", cache_disk),
        "parallel": parallel,
        "drafts": drafts,
    }
    sampling: Options = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
    }
    name = Path(model).resolve().name if Path(model).is_dir() else model
    with _until_stopped():
        from ling_edge.server.access.policy import AccessPolicy
        from ling_edge.server.monitoring.log_format import logging_to
        from ling_edge.server.monitoring.stderr import nonblocking_stderr
        from ling_edge.server.running import listen, serving

        policy = AccessPolicy(api_key, allow_origin or ())
        with (
            listen(host, port, policy) as listener,
            nonblocking_stderr(),
            logging_to(notify),
            serving(name, listener, policy) as service,
        ):
            address = _address(host, listener.getsockname()[1])
            notify(f"Listening on {address}. Requests get a 503 until the model has loaded.")
            from ling_edge.server.defaults import RequestDefaults  # which imports torch

            defaults = RequestDefaults(think, reasoning_budget, sampling)
            with Bars() as bars:
                loaded = ling_edge.load(model, device, **loading, notify=notify, progress=_both(bars, service.report))
            worker = service.start(loaded, defaults)
            url = f"http://{address}"
            notify(f"Serving {name} at {url}/v1, with a context of {loaded.context:,} tokens. Ctrl-C stops it.")
            notify(f"The chat page is at {url}/")
            worker.run()


def _address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def _both(first: Progress, second: Progress) -> Progress:
    def report(stage: str, done: int, total: int) -> None:
        first(stage, done, total)
        second(stage, done, total)

    return report


@contextmanager
def _until_stopped() -> Iterator[None]:
    """Ends the block quietly on Ctrl-C, and treats SIGTERM in the same way."""
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, usual)
