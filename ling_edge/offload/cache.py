"""One cache on the GPU for the routed experts of many layers. The GPU keeps its books, so decode needs no host."""

from pathlib import Path

import torch
from torch import Tensor

from ling_edge.format.experts import PAGE
from ling_edge.kernels.cuda import cache as kernels
from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.kernels.interface import DECODE_TOKENS
from ling_edge.offload.plan import ExpertGroup
from ling_edge.offload.store import HostStore, Transfer
from ling_edge.offload.usage import load_usage, policy, save_usage
from ling_edge.progress import Progress, no_progress

_SCAN = 2048  # priorities at a time
_LOADED_AT_ONCE = 128  # records, which the disk is asked for together


class ExpertCache:
    def __init__(self, backend: CudaBackend, group: ExpertGroup, usage_file: Path | None = None) -> None:
        """It takes its memory on the GPU now, and is of use after `load`."""
        self.group = group
        self._backend = backend
        self._usage_file = usage_file
        self.experts = group.experts // len(group.layers)  # in a layer
        self.pool = backend.empty(group.cached, group.layout.record_bytes, dtype=torch.uint8)
        self.slots, self.host_slots = (backend.empty(group.experts, dtype=torch.int32) for _ in range(2))  # or -1
        self.priority = backend.empty(group.experts)
        self._policy = policy().to(backend.device)
        self.usage = backend.empty(self._policy.shape[1], group.experts)
        self.jobs = backend.empty(1 + kernels.JOB.value * group.least_cached, dtype=torch.int32)
        self._addresses = backend.empty(max(group.pinned, 1), dtype=torch.int64)  # of each home
        self._unfinished = self.reads_files = False

    def load(self, files: list[Tensor], progress: Progress = no_progress) -> None:
        """The most used experts go to the GPU, and the next get homes. Where RAM has more room, some have both."""
        group = self.group
        usage = load_usage(self._usage_file, self.group.experts)
        self.store = store = HostStore(files, group, self._backend.device, progress)
        self.reads_files = len(store.host_slots) < group.needed_pins
        scores = policy()[1] @ usage
        interleaved = torch.arange(group.experts).view(-1, self.experts).T.flatten()  # a cold start favours no layer
        ranked = interleaved[scores[interleaved].argsort(descending=True, stable=True)]
        in_host_slots = ranked[min(group.cached, group.experts - len(store.host_slots)) :][: len(store.host_slots)]
        slots = _numbered(ranked[: group.cached], group.experts)
        host_slots = _numbered(in_host_slots, group.experts)
        everyone = list(map(Transfer, range(group.experts), slots.tolist(), host_slots.tolist()))
        for first in range(0, group.experts, _LOADED_AT_ONCE):
            batch = everyone[first : first + _LOADED_AT_ONCE]
            store.fill_host_slots([transfer for transfer in batch if transfer.host_slot >= 0])
            store.send((transfer for transfer in batch if transfer.slot >= 0), self.pool)
            progress("Loading experts", first + len(batch), group.experts)
        self.slots.copy_(slots)
        self.host_slots.copy_(host_slots)
        self.usage.copy_(usage)
        self.priority.copy_(scores.masked_fill(slots < 0, torch.inf))
        self._addresses[: len(store.host_slots)] = torch.tensor(
            [host_slot.data_ptr() for host_slot in store.host_slots], dtype=torch.int64
        )
        self.jobs.zero_()

    def fetch(self, layer: int, experts: Tensor) -> None:
        """Brings the experts [T, R] of the cache's `layer`-th layer into their slots, for up to a decode's tokens."""
        group = self.group
        launch = self._backend.launch
        self.repair()
        self._unfinished = True
        tables = self.slots, self.host_slots, self.usage, self.priority, self._policy, self.jobs
        scan = min(_SCAN, 1 << (group.experts.bit_length() - 2))
        shape = self.experts, group.experts, scan, DECODE_TOKENS * group.routes, len(self.usage)
        launch(kernels.assign, (1,), experts, experts.numel(), layer * self.experts, *tables, *shape, num_warps=16)
        size = group.layout.record_bytes
        launch(kernels.fill, (size // PAGE,), self.jobs, self._addresses, self.pool, size, PAGE // 4, num_warps=8)
        if self.reads_files:
            self.store.send(
                (Transfer(key, slot, -1) for key, slot, host_slot, _ in self._last_jobs() if host_slot < 0), self.pool
            )
        self._unfinished = False

    def repair(self) -> None:
        """After an interrupted `fetch` the books are ahead of the records. The files can redo its moves."""
        if self._unfinished:
            jobs = self._last_jobs()
            self.store.fill_host_slots(
                [Transfer(evicted, -1, host_slot) for _, _, host_slot, evicted in jobs if evicted >= 0]
            )
            self.store.send((Transfer(key, slot, -1) for key, slot, _, _ in jobs), self.pool)
            self._unfinished = False

    def trial_errors(self) -> int:
        """Fetches one expert, with a write-back if the cache ever makes those, and counts the wrong records."""
        slots = self.slots.cpu()
        host_slots = self.host_slots.cpu()
        layers = torch.arange(len(self.slots)) // self.experts
        if (slots >= 0).all():
            return 0
        wanted = int(((slots < 0) * (1 + (host_slots >= 0))).argmax())
        evicted = int(((slots >= 0) * (1 + (host_slots < 0) + 2 * (layers != layers[wanted]))).argmax())
        self.priority[evicted] = -1
        layer, expert = divmod(wanted, self.experts)
        self.fetch(layer, torch.full((1, self.group.routes), expert, dtype=torch.int32, device=self.pool.device))
        return self.misplaced([wanted, evicted])

    def misplaced(self, keys: list[int]) -> int:
        """The slots and homes of these experts that differ from their files."""
        slots = self.slots.tolist()
        host_slots = self.host_slots.tolist()
        copies = [(key, self.pool[slots[key]].cpu()) for key in keys if slots[key] >= 0]
        copies += [(key, self.store.host_slots[host_slots[key]]) for key in keys if host_slots[key] >= 0]
        return sum(not torch.equal(copy, self.store.mapped(key)) for key, copy in copies)

    def _last_jobs(self) -> list[list[int]]:
        jobs = self.jobs.cpu()
        return jobs[1:].view(-1, kernels.JOB.value)[: int(jobs[0])].tolist()

    def save_usage(self) -> None:
        if self._usage_file:
            save_usage(self._usage_file, self.usage)


def _numbered(keys: Tensor, count: int) -> Tensor:
    """Each key's place among `keys`, or -1."""
    return torch.full((count,), -1).index_put_((keys,), torch.arange(len(keys)))
