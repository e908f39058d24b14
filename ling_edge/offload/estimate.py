"""A plan's decode speed, from the bytes that a token moves. It is an estimate, not a measurement."""

import numpy as np

from ling_edge.offload.plan import PROCESS_BYTES, Plan

# Where the card is not at hand, its bandwidth is guessed from its memory: that of a fast card of each size.
_BANDWIDTHS = {8: 450e9, 12: 670e9, 16: 960e9, 24: 1000e9, 32: 1790e9, 48: 960e9, 80: 3070e9}
LINKS = {"PCIe 4": 25e9, "PCIe 5": 50e9}
DISK_BYTES_PER_SECOND = 2e9
_EFFICIENCY = 0.49  # the fraction of an H100's bandwidth that flash's decode reached
_COPY_BYTES_PER_SECOND = 10e9  # from the file cache into the staging buffer
_LAUNCH_SECONDS = 2e-5  # that a layer takes however small it is
_UNGRAPHED_SECONDS = 2e-4  # for each layer, when the host makes every launch
# From the fraction of experts that are cached to the fraction of synthetic routes that hit: see benchmarks/hit_rate.py.
HIT_RATES = {
    0: 0,
    0.005: 0.14,
    0.02: 0.42,
    0.04: 0.51,
    0.08: 0.61,
    0.125: 0.68,
    0.25: 0.80,
    0.4: 0.89,
    0.6: 0.95,
    0.8: 0.98,
    1: 1,
}


def typical_bandwidth(gpu_bytes: int) -> float:
    nearest = min(_BANDWIDTHS, key=lambda gigabytes: abs(gigabytes * 1e9 - gpu_bytes))
    return _BANDWIDTHS[nearest]


def hit_rate(cached_fraction: float) -> float:
    return float(np.interp(cached_fraction, list(HIT_RATES), list(HIT_RATES.values())))


def decode_speed(plan: Plan, experts_per_token: int, ram: int, bandwidth: float, link: float) -> float:
    """Returns tokens a second, given the bytes a second that the GPU reads from its own memory and from RAM."""
    routed_bytes = experts_per_token * sum(len(group.layers) * group.layout.record_bytes for group in plan.groups)
    layers = sum(len(group.layers) for group in plan.groups)
    seconds = max((plan.dense_bytes + routed_bytes) / (_EFFICIENCY * bandwidth), _LAUNCH_SECONDS * layers)
    if plan.resident:
        return 1 / seconds
    missed_bytes = routed_bytes * (1 - hit_rate(plan.cached_experts / plan.experts))
    seconds += missed_bytes / link
    if plan.reads_files:
        total_bytes = sum(group.experts * group.layout.record_bytes for group in plan.groups)
        unpinned = 1 - plan.pinned_experts / (plan.experts - plan.cached_experts)
        disk_bytes = 0.0
        if not plan.pinned_experts:  # then the system's file cache has the RAM, and keeps the most used experts
            disk_bytes = min(routed_bytes * (1 - hit_rate((ram - PROCESS_BYTES) / total_bytes)), missed_bytes)
        seconds += missed_bytes * max(unpinned, 0) / _COPY_BYTES_PER_SECOND + disk_bytes / DISK_BYTES_PER_SECOND
        seconds += _UNGRAPHED_SECONDS * layers
    return 1 / seconds
