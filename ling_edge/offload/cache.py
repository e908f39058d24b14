"""One cache on the GPU for the routed experts of many layers. The GPU keeps its books, so decode needs no host."""

from pathlib import Path

import torch
from torch import Tensor

from ling_edge.format.experts import PAGE
from ling_edge.kernels.cuda import cache as kernels
from ling_edge.kernels.cuda.backend import CudaBackend
from ling_edge.kernels.interface import DECODE_TOKENS
from ling_edge.offload.plan import Share
from ling_edge.offload.store import HostStore, Transfer
from ling_edge.offload.usage import load_usage, policy, save_usage
from ling_edge.progress import Progress, no_progress

_SCAN = 2048  # priorities at a time
_LOADED_AT_ONCE = 128  # records, which the disk is asked for together


class ExpertCache:
    def __init__(self, backend: CudaBackend, share: Share, usage_file: Path | None = None) -> None:
        """It takes its memory on the GPU now, and is of use after `load`."""
        self.share, self._backend, self._usage_file = share, backend, usage_file
        self.experts = share.experts // len(share.layers)  # in a layer
        self.pool = backend.empty(share.cached, share.layout.record_bytes, dtype=torch.uint8)
        self.slots, self.homes = (backend.empty(share.experts, dtype=torch.int32) for _ in range(2))  # or -1
        self.priority, self._policy = backend.empty(share.experts), policy().to(backend.device)
        self.usage = backend.empty(self._policy.shape[1], share.experts)
        self.jobs = backend.empty(1 + kernels.JOB.value * share.least_cached, dtype=torch.int32)
        self._addresses = backend.empty(max(share.pinned, 1), dtype=torch.int64)  # of each home
        self._unfinished = self.reads_files = False

    def load(self, files: list[Tensor], progress: Progress = no_progress) -> None:
        """The most used experts go to the GPU, and the next get homes. Where RAM has more room, some have both."""
        share, usage = self.share, load_usage(self._usage_file, self.share.experts)
        self.store = store = HostStore(files, share, self._backend.device, progress)
        self.reads_files = len(store.homes) < share.needed_pins
        scores = policy()[1] @ usage
        interleaved = torch.arange(share.experts).view(-1, self.experts).T.flatten()  # a cold start favours no layer
        ranked = interleaved[scores[interleaved].argsort(descending=True, stable=True)]
        housed = ranked[min(share.cached, share.experts - len(store.homes)) :][: len(store.homes)]
        slots, homes = _numbered(ranked[: share.cached], share.experts), _numbered(housed, share.experts)
        everyone = list(map(Transfer, range(share.experts), slots.tolist(), homes.tolist()))
        for first in range(0, share.experts, _LOADED_AT_ONCE):
            batch = everyone[first : first + _LOADED_AT_ONCE]
            store.house([transfer for transfer in batch if transfer.home >= 0])
            store.send((transfer for transfer in batch if transfer.slot >= 0), self.pool)
            progress("Loading experts", first + len(batch), share.experts)
        self.slots.copy_(slots)
        self.homes.copy_(homes)
        self.usage.copy_(usage)
        self.priority.copy_(scores.masked_fill(slots < 0, torch.inf))
        self._addresses[: len(store.homes)] = torch.tensor([home.data_ptr() for home in store.homes], dtype=torch.int64)
        self.jobs.zero_()

    def fetch(self, layer: int, experts: Tensor) -> None:
        """Brings the experts [T, R] of the cache's `layer`-th layer into their slots, for up to a decode's tokens."""
        share, launch = self.share, self._backend.launch
        self.repair()
        self._unfinished = True
        books = self.slots, self.homes, self.usage, self.priority, self._policy, self.jobs
        scan = min(_SCAN, 1 << (share.experts.bit_length() - 2))
        shape = self.experts, share.experts, scan, DECODE_TOKENS * share.routes, len(self.usage)
        launch(kernels.assign, (1,), experts, experts.numel(), layer * self.experts, *books, *shape, num_warps=16)
        size = share.layout.record_bytes
        launch(kernels.fill, (size // PAGE,), self.jobs, self._addresses, self.pool, size, PAGE // 4, num_warps=8)
        if self.reads_files:
            self.store.send(
                (Transfer(key, slot, -1) for key, slot, home, _ in self._last_jobs() if home < 0), self.pool
            )
        self._unfinished = False

    def repair(self) -> None:
        """After an interrupted `fetch` the books are ahead of the records. The files can redo its moves."""
        if self._unfinished:
            jobs = self._last_jobs()
            self.store.house([Transfer(evicted, -1, home) for _, _, home, evicted in jobs if evicted >= 0])
            self.store.send((Transfer(key, slot, -1) for key, slot, _, _ in jobs), self.pool)
            self._unfinished = False

    def trial_errors(self) -> int:
        """Fetches one expert, with a write-back if the cache ever makes those, and counts the wrong records."""
        slots, homes, layers = self.slots.cpu(), self.homes.cpu(), torch.arange(len(self.slots)) // self.experts
        if (slots >= 0).all():
            return 0
        wanted = int(((slots < 0) * (1 + (homes >= 0))).argmax())
        evicted = int(((slots >= 0) * (1 + (homes < 0) + 2 * (layers != layers[wanted]))).argmax())
        self.priority[evicted] = -1
        layer, expert = divmod(wanted, self.experts)
        self.fetch(layer, torch.full((1, self.share.routes), expert, dtype=torch.int32, device=self.pool.device))
        return self.misplaced([wanted, evicted])

    def misplaced(self, keys: list[int]) -> int:
        """The slots and homes of these experts that differ from their files."""
        slots, homes = self.slots.tolist(), self.homes.tolist()
        copies = [(key, self.pool[slots[key]].cpu()) for key in keys if slots[key] >= 0]
        copies += [(key, self.store.homes[homes[key]]) for key in keys if homes[key] >= 0]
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
