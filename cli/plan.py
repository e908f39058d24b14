"""The `plan` command."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from ling_edge.cli.options import ContextOption, JsonOption, check_json_target, parse_size, write_json
from ling_edge.cli.quantize import Experts
from ling_edge.cli.terminal.display import results, show_table

if TYPE_CHECKING:
    from ling_edge.format.weights import Weights
    from ling_edge.offload.plan import Memory


def plan(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A folder, hub id or config.json. No weights are read.")
    ],
    gpu_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Such as 24GB.", show_default="what is free here")
    ] = None,
    ram: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Free RAM, such as 60GB.", show_default="what is free here")
    ] = None,
    context: ContextOption = None,
    experts: Annotated[Experts | None, typer.Option(help="If MODEL is not quantized yet.", show_default="int4")] = None,
    json_file: JsonOption = None,
) -> None:
    """Show where a model would go in this machine or another, and estimate its speed. It needs no GPU."""
    gpu_bytes = parse_size("--gpu-memory", gpu_memory)
    ram_bytes = parse_size("--ram", ram)
    check_json_target(json_file)
    import torch

    from ling_edge import host_memory
    from ling_edge.format.schemes import BY_CODE
    from ling_edge.offload.estimate import typical_bandwidth
    from ling_edge.offload.plan import Memory
    from ling_edge.quant.allocation.outline import outline
    from ling_edge.runtime.devices import cuda_obstacle, free_gpu_bytes
    from ling_edge.runtime.hardware import read_bandwidth

    scheme = BY_CODE[experts] if experts else None
    label, weights = outline(model, scheme)
    if ram_bytes is None:
        memory = Memory(0, host_memory.available_ram(), host_memory.pin_limit())
    else:
        memory = Memory(0, ram_bytes)
    if gpu_bytes:
        figures = _on_gpu(label, weights, memory._replace(gpu=gpu_bytes), typical_bandwidth(gpu_bytes), context)
    elif obstacle := cuda_obstacle():
        figures = _on_cpu(label, weights, memory.ram, context, obstacle)
    else:
        bandwidth = read_bandwidth(torch.device("cuda"))
        figures = _on_gpu(label, weights, memory._replace(gpu=free_gpu_bytes()), bandwidth, context)
    write_json(json_file, {"model": label} | figures)


def _on_cpu(label: str, weights: "Weights", ram: int, context: int | None, obstacle: str) -> dict[str, Any]:
    from ling_edge.runtime.cpu_plan import plan_cpu

    made = plan_cpu(weights, ram, context)
    disk = "not read after loading"
    if made.weight_bytes + made.working_bytes > ram:
        disk = "part of the model is read from the disk again and again"
    elif made.ram_bytes > ram:
        disk = "read for some experts once the context grows long"
    show_table(
        [
            ("Model", label),
            ("Device", f"the CPU: {obstacle}"),
            ("Context", f"{made.context:,} tokens"),
            ("RAM", f"{decimal(made.ram_bytes)} of {decimal(ram)}"),
            ("  weights", decimal(made.weight_bytes)),
            ("  context", f"{decimal(made.context_bytes)}, taken as it fills"),
            ("  working memory", decimal(made.working_bytes)),
            ("Disk", disk),
        ]
    )
    if made.notice:
        results.print(made.notice, soft_wrap=False)
    results.print("To plan for a GPU, give its memory, as in --gpu-memory 24GB.")
    return {"gpu_bytes": 0, "ram_bytes": min(made.ram_bytes, ram), "cached_experts": 0, "context": made.context}


def _on_gpu(label: str, weights: "Weights", memory: "Memory", bandwidth: float, context: int | None) -> dict[str, Any]:
    from ling_edge.offload import estimate
    from ling_edge.offload.footprint import RUNTIME_BYTES
    from ling_edge.offload.plan import make_plan

    made = make_plan(weights, memory, context)
    routes = weights.architecture.experts_per_token
    speeds = {
        name: estimate.decode_speed(made, routes, memory.ram, bandwidth, link) for name, link in estimate.LINKS.items()
    }
    hits = estimate.hit_rate(made.cached_experts / max(made.experts, 1))
    if made.resident:
        speed = f"{max(speeds.values()):.0f} tokens/s"
        cached = "all"
    else:
        speed = ", ".join(f"{value:.0f} tokens/s over {name}" for name, value in speeds.items())
        cached = f"{made.cached_experts:,} of {made.experts:,}"
    show_table(
        [
            ("Model", label),
            ("Context", f"{made.context:,} tokens, read in chunks of {min(made.prefill_chunk, made.context):,}"),
            ("GPU", f"{decimal(made.gpu_bytes)} of {decimal(memory.gpu)}"),
            ("  experts", f"{decimal(made.expert_bytes)}: {cached}"),
            ("  other weights", decimal(made.dense_bytes + made.mtp_bytes)),
            ("  context", decimal(made.state_bytes)),
            ("  working memory", decimal(made.working_bytes + RUNTIME_BYTES)),
            ("RAM", f"{decimal(made.ram_bytes)} of {decimal(memory.ram)}, with {made.pinned_experts:,} experts pinned"),
            ("Disk", "read for missing experts, which is slow" if made.reads_files else "not read after loading"),
            ("Estimated decode", speed),
        ]
    )
    if made.reads_files:
        results.print(f"With {decimal(made.ram_to_spare_disk)} of RAM that can be pinned, the disk would not be read.")
    assumed = f"a card that reads {bandwidth / 1e9:,.0f} GB/s"
    if not made.resident:
        assumed += f", and the {hits:.0%} of cache hits that synthetic routes get"
    results.print(f"The estimate is not a measurement. It assumes {assumed}.", style="dim", soft_wrap=False)
    figures = ("gpu_bytes", "ram_bytes", "cached_experts", "pinned_experts", "experts", "context", "reads_files")
    return {name: getattr(made, name) for name in figures} | {"estimated_decode_tokens_per_second": speeds}
