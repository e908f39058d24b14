"""Block sizes, warps and pipeline stages of each launch. They never depend on the prompt's length."""

from dataclasses import dataclass, field
from typing import Any

Launch = dict[str, int]


def _launch(**settings: int) -> Any:
    return field(default_factory=lambda: settings)


@dataclass(frozen=True)
class Tuning:
    """These fit the 99 KiB of shared memory that every supported card has."""

    tall_matvec: Launch = _launch(ROWS=16, WORDS=64, BATCH=4, num_warps=4)
    short_matvec: Launch = _launch(ROWS=8, WORDS=128, BATCH=4, num_warps=8)  # too few rows to fill the card otherwise
    gate_up: Launch = _launch(ROWS=16, WORDS=64, BATCH=4, num_warps=8)
    down: Launch = _launch(ROWS=8, WORDS=64, BATCH=4, num_warps=4)
    matmul: Launch = _launch(TOKENS=128, ROWS=64, DEPTH=64, num_warps=4, num_stages=3)
    router_matmul: Launch = _launch(TOKENS=32, ROWS=64, DEPTH=32, num_warps=4, num_stages=2)
    grouped: Launch = _launch(TOKENS=64, ROWS=128, DEPTH=64, num_warps=4, num_stages=3)
    kda_step: Launch = _launch(num_warps=8, num_stages=1)
    kda_factor: Launch = _launch(num_warps=4)
    kda_scan: Launch = _launch(STRIP=32, num_warps=2, num_stages=3)
    decode_attention: Launch = _launch(SPLITS=64, ROWS=16, BLOCK=32, num_warps=4, num_stages=2)
    prefill_attention: Launch = _launch(SPLITS=1, ROWS=32, BLOCK=32, num_warps=8, num_stages=2)
