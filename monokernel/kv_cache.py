"""The KV cache: pages that are allocated on demand, and kept for the conversations that were used last.

A page that two sequences share is full, and is never written again. A sequence gets its own copy of a part-filled one.
"""

import weakref
from array import array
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
    """The pages of a request in progress. When memory runs out, one that is not `seated` loses them."""

    def __init__(self) -> None:
        self.pages: list[Page] = []
        self.computed = 0  # how many positions have entries
        self.seated = False

    def trim(self, positions: int) -> None:
        del self.pages[pages_for(positions) :]

    def clear(self) -> None:
        self.pages, self.computed = [], 0


@dataclass(frozen=True)
class SequenceView:
    """A sequence as a kernel takes it, with the memory that the record points to."""

    record: _core.Sequence
    memory: object


class KvCache:
    """It is used only in a turn, when no launch is running."""

    def __init__(self, shape: _core.Shape, rope: Rope, device: torch.device, capacity: int) -> None:
        self._shape, self._rope, self._device, self.capacity = shape, rope, device, capacity
        self._turns = torch.empty(0, 2, shape.head_width // 2, dtype=torch.float32, device=device)
        self._live: weakref.WeakSet[Page] = weakref.WeakSet()
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._kept: list[Conversation] = []  # the least recently used first

    @property
    def live_pages(self) -> int:
        return len(self._live)

    def free_pages(self) -> int:
        """How many can be had with nothing evicted."""
        return self.capacity - len(self._live)

    def offer(self, tokens: list[int], pages: list[Page]) -> None:
        """Keeps the tokens' entries for later requests."""
        if not tokens:
            return
        new = Conversation(np.asarray(array("i", tokens)), pages[: pages_for(len(tokens))])
        related = {old: old.shared_length(new.tokens) for old in self._kept}
        # Of two conversations where one continues the other, only the longer is kept.
        new = next((old for old, length in related.items() if length == len(new.tokens)), new)
        others = [old for old, length in related.items() if length < len(old.tokens) and old is not new]
        self._kept = [*others, new][-MOST_CONVERSATIONS:]

    def reuse(self, tokens: list[int], lease: Lease) -> None:
        """Gives the lease the longest prefix of the tokens that has entries."""
        self._leases.add(lease)
        wanted = np.asarray(array("i", tokens))
        lengths = [conversation.shared_length(wanted) for conversation in self._kept]
        if (length := max(lengths, default=0)) == 0:
            return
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
        lease.pages, lease.computed = pages, length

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

    def _evict(self, sparing: Lease) -> bool:
        """Drops the least recently used conversation, or failing that the pages of a request that is not running."""
        if self._kept:
            del self._kept[0]
            return True
        for lease in self._leases:
            if lease is not sparing and lease.pages and not lease.seated:
                lease.clear()
                return True
        return False

    def _new_page(self, lease: Lease) -> Page:
        while True:
            try:
                if len(self._live) < self.capacity:
                    page = Page(torch.empty(self._shape.page_bytes, dtype=torch.uint8, device=self._device))
                    self._live.add(page)
                    return page
            except torch.OutOfMemoryError:
                pass  # something else has taken memory that was free at load
            if not self._evict(sparing=lease):
                positions = len(self._live) * PAGE_POSITIONS
                raise NotEnoughMemoryError(f"there is no memory for the KV cache beyond {positions} positions")
