"""`ling-edge chat` answers one prompt, or holds a conversation at the terminal."""

from typing import Annotated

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
from ling_edge.cli.terminal.conversation import Conversation
from ling_edge.cli.terminal.display import Bars, notify
from ling_edge.cli.terminal.piped import is_terminal, read_piped_text
from ling_edge.cli.terminal.questions import confirm_long_work
from ling_edge.errors import LingEdgeError

_INTERRUPTED = 130
_CHECKPOINTS = "the checkpoint's"


def chat(
    model: ModelArgument,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Answer once. Piped input is added to it, or used alone.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    think: Annotated[bool, typer.Option(help="Let the model reason before it answers.")] = True,
    reasoning_budget: Annotated[
        int | None, tokens_option(help="End the reasoning after this many tokens.", show_default="no limit")
    ] = None,
    max_tokens: Annotated[
        int | None, tokens_option(help="Per reply, with its reasoning.", show_default="32768")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.", show_default=_CHECKPOINTS)] = None,
    top_p: Annotated[float | None, typer.Option(show_default=_CHECKPOINTS)] = None,
    top_k: Annotated[int | None, typer.Option(help="0 keeps every token.", show_default=_CHECKPOINTS)] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the replies repeatable.")] = None,
    device: DeviceOption = Device.auto,
    bits: BitsOption = "auto",
    method: MethodOption = None,
    yes: YesOption = False,
    context: ContextOption = None,
    gpu_memory: GpuMemoryOption = None,
    drafts: DraftsOption = True,
    cache_disk: CacheDiskOption = None,
) -> None:
    """Chat with a model, such as inclusionAI/Ling-3.0-tiny."""
    size = parse_bits(bits)
    gpu_bytes = parse_size("--gpu-memory", gpu_memory)
    disk_bytes = parse_size("--cache-disk", cache_disk)
    from ling_edge.engine.sampling import Options, Sampling

    options: Options = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "seed": seed,
    }
    Sampling().updated(**options)  # a slip in these is better found before a download
    if not is_terminal():
        parts = [prompt, read_piped_text(is_optional=prompt is not None)]
        prompt = "\n\n".join(filter(None, parts))
    if prompt is not None and not prompt.strip():
        raise LingEdgeError("The prompt is empty. Give --prompt TEXT, pipe text in, or run from a terminal.")
    with Bars() as progress:
        loaded = ling_edge.load(
            model,
            device,
            bits=size,
            method=method.value if method else None,
            context=context,
            gpu_memory=gpu_bytes,
            drafts=drafts,
            cache_disk=disk_bytes,
            notify=notify,
            progress=progress,
            confirm=None if yes else confirm_long_work,
        )
    conversation = Conversation(loaded, system, think, options, reasoning_budget)
    if prompt is None:
        conversation.run()
    elif not conversation.ask(prompt):
        raise typer.Exit(_INTERRUPTED)
