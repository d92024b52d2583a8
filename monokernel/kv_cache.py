"""The KV cache: pages that are allocated on demand, and kept for the conversations that were used last.

A page that two sequences share is full, and is never written again. A sequence gets its own copy of a part-filled one.
"""

import weakref
from array import array
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from monokernel import _core
from monokernel._core import PAGE_POSITIONS
from monokernel.errors import NotEnoughMemoryError
from monokernel.rope import Rope

MOST_CONVERSATIONS = 32


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_POSITIONS)


class Page:
    def __init__(self, memory: torch.Tensor) -> None:
        self.memory, self.address = memory, memory.data_ptr()


@dataclass(eq=False)
class Conversation:
    tokens: NDArray[np.int32]
    pages: list[Page]

    def shared_length(self, tokens: NDArray[np.int32]) -> int:
        length = min(len(tokens), len(self.tokens))
        differs = tokens[:length] != self.tokens[:length]
        return int(differs.argmax()) if differs.any() else length


class Lease:
    """The pages of a request in progress. When memory runs out, the cache takes them back for another request."""

    def __init__(self) -> None:
        self.pages: list[Page] = []


@dataclass(frozen=True)
class SequenceView:
    """A sequence as a kernel takes it, with the memory that the record points to."""

    record: _core.Sequence
    memory: object


class KvCache:
    """The caller holds the engine's lock, except for offer()."""

    def __init__(self, shape: _core.Shape, rope: Rope, device: torch.device, capacity: int) -> None:
        self._shape, self._rope, self._device, self._capacity = shape, rope, device, capacity
        self._turns = torch.empty(0, 2, shape.head_width // 2, dtype=torch.float32, device=device)
        self._live: weakref.WeakSet[Page] = weakref.WeakSet()
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._kept: list[Conversation] = []  # the least recently used first
        self._offered: deque[Conversation] = deque()

    @property
    def live_pages(self) -> int:
        return len(self._live)

    def offer(self, tokens: list[int], pages: list[Page]) -> None:
        """Keeps the tokens' entries for later requests. It never waits, so any thread or finaliser can call it."""
        if tokens and pages:
            self._offered.append(Conversation(np.asarray(array("i", tokens)), pages[: pages_for(len(tokens))]))

    def reuse(self, tokens: list[int], lease: Lease) -> int:
        """Gives the lease the longest prefix of the tokens that has entries, and returns its length."""
        self._admit_offered()
        wanted = np.asarray(array("i", tokens))
        lengths = [conversation.shared_length(wanted) for conversation in self._kept]
        if (length := max(lengths, default=0)) == 0:
            return 0
        source = self._kept[lengths.index(length)]
        # To share a system prompt with a conversation is not to use it.
        if 2 * length >= len(source.tokens):
            self._kept.remove(source)
            self._kept.append(source)
        pages = source.pages[: pages_for(length)]
        del source  # so that evicting it frees its other pages
        if length % PAGE_POSITIONS:
            original, pages[-1] = pages[-1], self._new_page(lease)
            pages[-1].memory.copy_(original.memory)
        lease.pages = pages
        return length

    def room(self, lease: Lease) -> int:
        """How many positions the lease can have with nothing evicted."""
        self._admit_offered()
        return (len(lease.pages) + self._capacity - len(self._live)) * PAGE_POSITIONS

    def view(self, lease: Lease, positions: int) -> SequenceView:
        """Adds pages to the lease, until it holds that many positions."""
        self._leases.add(lease)
        pages = lease.pages
        while len(pages) < pages_for(positions):
            pages.append(self._new_page(lease))
        # The RoPE table is made a page at a time, so that no entry depends on how it grew.
        if starts := range(len(self._turns), positions, PAGE_POSITIONS):
            new = [self._rope.turns(start, start + PAGE_POSITIONS, self._shape.head_width) for start in starts]
            self._turns = torch.cat([self._turns, torch.cat(new).to(self._device)])
        table = torch.tensor([page.address for page in pages], dtype=torch.int64, device=self._device)
        record = _core.Sequence(pages=table.data_ptr(), turns=self._turns.data_ptr())
        return SequenceView(record, (table, self._turns, [*pages]))

    def clear(self) -> None:
        while self._evict(sparing=None):
            pass

    def _evict(self, sparing: Lease | None) -> bool:
        """Drops the least recently used conversation, or failing that another request's pages."""
        self._admit_offered()
        if self._kept:
            del self._kept[0]
            return True
        for lease in self._leases:
            if lease is not sparing and lease.pages:
                lease.pages = []
                return True
        return False

    def _admit_offered(self) -> None:
        while self._offered:
            new = self._offered.popleft()
            related = {old: old.shared_length(new.tokens) for old in self._kept}
            # Of two conversations where one continues the other, only the longer is kept.
            new = next((old for old, length in related.items() if length == len(new.tokens)), new)
            self._kept = [old for old, length in related.items() if length < len(old.tokens) and old is not new]
            self._kept = [*self._kept, new][-MOST_CONVERSATIONS:]

    def _new_page(self, lease: Lease) -> Page:
        self._admit_offered()
        while True:
            try:
                if len(self._live) < self._capacity:
                    page = Page(torch.empty(self._shape.page_bytes, dtype=torch.uint8, device=self._device))
                    self._live.add(page)
                    return page
            except torch.OutOfMemoryError:
                pass  # something else has taken memory that was free at load
            if not self._evict(sparing=lease):
                positions = len(self._live) * PAGE_POSITIONS
                raise NotEnoughMemoryError(f"there is no memory for the KV cache beyond {positions} positions")
