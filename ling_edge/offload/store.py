"""Where an expert is when it is not on the GPU: at a home in pinned RAM, or failing that in its mapped file."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ling_edge import host_memory
from ling_edge.kernels.interface import streams
from ling_edge.offload.plan import ExpertGroup
from ling_edge.progress import Progress

_STAGED = 8  # records on their way from the files at once


class Transfer(NamedTuple):
    key: int
    slot: int
    host_slot: int  # or -1


class HostStore:
    def __init__(self, files: list[Tensor], group: ExpertGroup, device: torch.device, progress: Progress) -> None:
        """`files` holds each layer's records [E, bytes]. There are fewer homes than planned if pinning fails."""
        self._files = files
        self._streams = streams(device)
        size = group.layout.record_bytes
        staging = host_memory.pinned((_STAGED, size), torch.uint8, device)
        staging = torch.empty(_STAGED, size, dtype=torch.uint8) if staging is None else staging
        self._staging = deque((record, self._streams.Event()) for record in staging)
        self.host_slots: list[Tensor] = []
        for first in range(0, group.pinned, group.per_chunk):
            progress("Pinning RAM", first, group.pinned)
            chunk = host_memory.pinned((min(group.per_chunk, group.pinned - first), size), torch.uint8, device)
            if chunk is None:
                break
            self.host_slots += chunk.unbind()
        progress("Pinning RAM", group.pinned, group.pinned)

    def mapped(self, key: int) -> Tensor:
        layer, expert = divmod(key, len(self._files[0]))
        return self._files[layer][expert]

    def fill_host_slots(self, transfers: Sequence[Transfer]) -> None:
        """Copies experts from the files to their homes, at once."""
        for key, _, _ in transfers:
            host_memory.read_ahead(self.mapped(key))
        for key, _, host_slot in transfers:
            self.host_slots[host_slot].copy_(self.mapped(key))

    def send(self, transfers: Iterable[Transfer], pool: Tensor) -> None:
        """Queues the copies on the current stream. It waits only to reuse the staging buffer."""
        from_files = []
        for transfer in transfers:
            if transfer.host_slot >= 0:
                pool[transfer.slot].copy_(self.host_slots[transfer.host_slot], non_blocking=True)
            else:
                from_files.append(transfer)
                host_memory.read_ahead(self.mapped(transfer.key))
        for key, slot, _ in from_files:
            self._staging.rotate()
            record, sent = self._staging[0]
            sent.synchronize()
            pool[slot].copy_(record.copy_(self.mapped(key)), non_blocking=True)
            sent.record()
