"""Where an expert is when it is not on the GPU: at a home in pinned RAM, or failing that in its mapped file."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ling_edge import host_memory
from ling_edge.kernels.interface import streams
from ling_edge.offload.plan import Share
from ling_edge.progress import Progress

_STAGED = 8  # records on their way from the files at once


class Transfer(NamedTuple):
    key: int
    slot: int
    home: int  # or -1


class HostStore:
    def __init__(self, files: list[Tensor], share: Share, device: torch.device, progress: Progress) -> None:
        """`files` holds each layer's records [E, bytes]. There are fewer homes than planned if pinning fails."""
        self._files, self._streams = files, streams(device)
        size = share.layout.record_bytes
        staging = host_memory.pinned((_STAGED, size), torch.uint8, device)
        staging = torch.empty(_STAGED, size, dtype=torch.uint8) if staging is None else staging
        self._staging = deque((record, self._streams.Event()) for record in staging)
        self.homes: list[Tensor] = []
        for first in range(0, share.pinned, share.per_chunk):
            progress("Pinning RAM", first, share.pinned)
            chunk = host_memory.pinned((min(share.per_chunk, share.pinned - first), size), torch.uint8, device)
            if chunk is None:
                break
            self.homes += chunk.unbind()
        progress("Pinning RAM", share.pinned, share.pinned)

    def mapped(self, key: int) -> Tensor:
        layer, expert = divmod(key, len(self._files[0]))
        return self._files[layer][expert]

    def house(self, transfers: Sequence[Transfer]) -> None:
        """Copies experts from the files to their homes, at once."""
        for key, _, _ in transfers:
            host_memory.read_ahead(self.mapped(key))
        for key, _, home in transfers:
            self.homes[home].copy_(self.mapped(key))

    def send(self, transfers: Iterable[Transfer], pool: Tensor) -> None:
        """Queues the copies on the current stream. It waits only to reuse the staging buffer."""
        unhoused = []
        for transfer in transfers:
            if transfer.home >= 0:
                pool[transfer.slot].copy_(self.homes[transfer.home], non_blocking=True)
            else:
                unhoused.append(transfer)
                host_memory.read_ahead(self.mapped(transfer.key))
        for key, slot, _ in unhoused:
            self._staging.rotate()
            record, sent = self._staging[0]
            sent.synchronize()
            pool[slot].copy_(record.copy_(self.mapped(key)), non_blocking=True)
            sent.record()
