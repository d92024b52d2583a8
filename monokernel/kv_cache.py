"""The KV cache: pages of positions, allocated when a launch can first reach them."""

import torch

from monokernel._core import PAGE_POSITIONS, Shape
from monokernel.rope import Rope


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_POSITIONS)


def page_bytes(shape: Shape) -> int:
    return 4 * shape.page_words


class KvCache:
    def __init__(self, shape: Shape, rope: Rope, device: torch.device) -> None:
        self._shape, self._rope, self._device = shape, rope, device
        self._turns = torch.empty(0, 2, shape.head_width // 2, device=device)

    def extend(self, pages: list[torch.Tensor], positions: int) -> None:
        while len(pages) < pages_for(positions):
            pages.append(torch.empty(self._shape.page_words, dtype=torch.int32, device=self._device))

    def turns(self, positions: int) -> torch.Tensor:
        """The RoPE table. It is made a page at a time, so no entry depends on how the table grew."""
        starts = range(len(self._turns), positions, PAGE_POSITIONS)
        if starts:
            new = torch.cat(
                [self._rope.turns(start, start + PAGE_POSITIONS, self._shape.head_width) for start in starts]
            )
            self._turns = torch.cat([self._turns, new.to(self._device)])
        return self._turns
