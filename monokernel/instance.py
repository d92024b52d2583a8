"""One model on the device: the target, or its draft model."""

from collections.abc import Callable

import torch

from monokernel import _core
from monokernel.backends.base import Backend, Kernel
from monokernel.kv_cache import KvCache, Lease
from monokernel.memory import Budget
from monokernel.prefill import PrefillChunk
from monokernel.rope import Rope
from monokernel.weights import Weights


class Instance:
    """Its weights, its KV cache, and the memory that its passes use."""

    def __init__(
        self, role: _core.Role, weights: Weights, rope: Rope, kernel: Kernel, backend: Backend, budget: Budget
    ) -> None:
        self.role, self.weights, self.shape, self.budget = role, weights, weights.shape, budget
        self._kernel, self._backend = kernel, backend
        self.cache = KvCache(self.shape, rope, backend.device, budget.pages)
        self._mailboxes = torch.empty(self.shape.mailbox_words, dtype=torch.int32, device=backend.device)
        self._partials = torch.empty(self.shape.partial_words, dtype=torch.int32, device=backend.device)
        self._residual = torch.empty(
            _core.MAX_ROWS, self.shape.stream_width, dtype=torch.float32, device=backend.device
        )
        words = self.shape.shuffled * backend.workers * _core.MAX_ROWS * self.shape.widest_input
        self._reordered = torch.empty(words, dtype=torch.int32, device=backend.device)
        self.partials_are_empty = False  # every launch leaves them so, unless it stalls

    def record(self, positions: int) -> _core.Instance:
        """Readies the memory for a launch in which no sequence gets longer than `positions`."""
        self._mailboxes.fill_(-1)
        if not self.partials_are_empty and positions > _core.PAGE_POSITIONS:
            self._partials.fill_(-1)
            self.partials_are_empty = True
        return _core.Instance(
            shape=self.shape,
            weights=self.weights.record(),
            mailboxes=self._mailboxes.data_ptr(),
            partials=self._partials.data_ptr(),
            residual=self._residual.data_ptr(),
            reordered=self._reordered.data_ptr(),
        )

    def needs_prefill(self, lease: Lease, end: int) -> bool:
        return end - lease.computed > self._backend.longest_by_rows

    def prefill(self, tokens: list[int], lease: Lease, end: int, between_layers: Callable[[], None]) -> None:
        """Makes the next chunk of the entries up to `end`."""
        end = min(end, lease.computed + self.budget.chunk_tokens)
        self.chunk(lease, end, self._backend.prefill_dtype).fill_cache(tokens[lease.computed : end], between_layers)
        lease.computed = end

    def chunk(self, lease: Lease, end: int, dtype: torch.dtype) -> PrefillChunk:
        sequence, slice_bytes = self.cache.view(lease, end), self.budget.slice_bytes
        return PrefillChunk(self.weights, self.role, self._kernel, dtype, slice_bytes, sequence, lease.computed)
