"""Counts who holds each page of a pool. Sequences and snapshots with a common prefix share its pages."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from ling_edge.model.pool import Pool

SPARE_PAGES = 3  # beyond a whole context, for the page that a resumed sequence copies and for its next tokens


@dataclass(eq=False)
class Page:
    """A page holds the latents of up to PAGE tokens. Only the sequence that it was made for writes to it."""

    index: int  # in the pool, unless it is swapped out
    swapped: Tensor | None = None  # its contents, while a GPU's pool has no room for them
    users: int = 0  # running sequences
    snapshots: int = 0


class PageAllocator:
    """The allocator hands out the lowest free page first, so that a pool on the CPU touches as little RAM as it can."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.free = list(range(pool.pages))  # a heap
        self.idle: dict[Page, None] = {}  # in the pool for snapshots alone, least recently used first
        self.used = 0  # pages that have a user
        self.swapped = 0

    @property
    def resident(self) -> int:
        return self._pool.pages - len(self.free)

    def new(self) -> Page:
        self.used += 1
        return Page(heapq.heappop(self.free), users=1)

    def use(self, pages: Iterable[Page]) -> None:
        for page in pages:
            self.used += page.users == 0
            page.users += 1
            self.idle.pop(page, None)

    def leave(self, pages: list[Page]) -> None:
        for page in reversed(pages):  # so that a prefix stays in the pool longer than what follows it
            page.users -= 1
            if page.users == 0:
                self.used -= 1
                self.idle[page] = None
                self._free_if_unheld(page)

    def keep(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.snapshots += 1

    def forget(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.snapshots -= 1
            self._free_if_unheld(page)

    def swap_out(self) -> None:
        """Moves the least recently used of the idle pages to the host."""
        page = next(iter(self.idle))
        page.swapped = self._pool.read_page(page.index)
        del self.idle[page]
        self.swapped += 1
        heapq.heappush(self.free, page.index)

    def swap_in(self, page: Page) -> None:
        assert page.swapped is not None and page.users
        page.index = heapq.heappop(self.free)
        self._pool.write_page(page.index, page.swapped)
        page.swapped = None
        self.swapped -= 1

    def _free_if_unheld(self, page: Page) -> None:
        if page.users or page.snapshots:
            return
        if page.swapped is None:
            del self.idle[page]
            heapq.heappush(self.free, page.index)
        else:
            page.swapped = None
            self.swapped -= 1
