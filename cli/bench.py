"""The `bench` command."""

import time
from dataclasses import asdict
from typing import Annotated

import typer
from rich.filesize import decimal

import ling_edge
from ling_edge.cli.options import (
    BitsOption,
    ContextOption,
    Device,
    DeviceOption,
    GpuMemoryOption,
    JsonOption,
    MethodOption,
    ModelArgument,
    YesOption,
    check_json_target,
    parse_bits,
    parse_size,
    tokens_option,
    write_json,
)
from ling_edge.cli.terminal.display import Bars, notify, show_table
from ling_edge.cli.terminal.questions import confirm_long_work


def bench(
    model: ModelArgument,
    prompt_tokens: Annotated[int, tokens_option(1)] = 512,
    new_tokens: Annotated[int, tokens_option(1)] = 128,
    parallel: Annotated[int, typer.Option(min=1, max=8, help="Decode so many replies as one batch.")] = 1,
    json_file: JsonOption = None,
    device: DeviceOption = Device.auto,
    bits: BitsOption = "auto",
    method: MethodOption = None,
    yes: YesOption = False,
    context: ContextOption = None,
    gpu_memory: GpuMemoryOption = None,
) -> None:
    """Measure prefill and decode speed, load time and memory."""
    check_json_target(json_file)
    size = parse_bits(bits)
    gpu_bytes = parse_size("--gpu-memory", gpu_memory)
    with Bars() as progress:
        started = time.perf_counter()
        loaded = ling_edge.load(
            model,
            device,
            bits=size,
            method=method.value if method else None,
            context=context,
            gpu_memory=gpu_bytes,
            drafts=False,
            notify=notify,
            progress=progress,
            confirm=None if yes else confirm_long_work,
        )
        load_seconds = time.perf_counter() - started
        from ling_edge.runtime.guard import running_kernels
        from ling_edge.runtime.speed import measure

        with running_kernels():
            speed = measure(loaded.engine, loaded.folder, prompt_tokens, new_tokens, progress, parallel)
    on_gpu = f", {decimal(speed.peak_gpu_bytes)} on the GPU" if speed.peak_gpu_bytes else ""
    each = f" of each of {parallel} replies" if parallel > 1 else ""
    bytes_read = speed.decode_bytes_per_second
    limit = speed.memory_bytes_per_second
    show_table(
        [
            ("Device", speed.device),
            ("Load", f"{load_seconds:.1f} s"),
            ("Prefill", f"{speed.prefill_tokens_per_second:,.1f} tokens/s over {speed.prompt_tokens:,} tokens"),
            ("Decode", f"{speed.decode_tokens_per_second:,.1f} tokens/s over {speed.new_tokens:,} tokens{each}"),
            (
                "Weights read" if parallel == 1 else "Weights read, at least",
                f"{bytes_read / 1e9:,.1f} GB/s, {bytes_read / limit:.0%} of the measured {limit / 1e9:,.1f} GB/s",
            ),
            ("Peak memory", f"{decimal(speed.peak_ram_bytes)} of RAM{on_gpu}"),
        ]
    )
    write_json(json_file, {"model": loaded.folder.path.resolve().name, "load_seconds": load_seconds} | asdict(speed))
