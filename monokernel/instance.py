"""One model on the device: the target, or its draft model."""

from collections.abc import Callable

import torch

from monokernel import _core
from monokernel.backends.base import Backend, Kernel
from monokernel.job import Job
from monokernel.kv_cache import KvCache, Lease, Page, SequenceView
from monokernel.memory import Budget
from monokernel.prefill import PrefillChunk
from monokernel.rope import Rope
from monokernel.state_cache import StateCache
from monokernel.weights import Weights


class Instance:
    """Its weights, its KV cache, and the memory that its passes use."""

    def __init__(
        self,
        role: _core.Role,
        weights: Weights,
        ropes: tuple[Rope, ...],
        kernel: Kernel,
        backend: Backend,
        budget: Budget,
    ) -> None:
        self.role, self.weights, self.shape, self.budget = role, weights, weights.shape, budget
        self._kernel, self._backend = kernel, backend
        self.cache = (StateCache if self.shape.recurrent_layers else KvCache)(
            self.shape, ropes, backend.device, budget.pages
        )
        self._mailboxes = torch.empty(self.shape.mailbox_words, dtype=torch.int32, device=backend.device)
        self._partials = torch.empty(self.shape.partial_words, dtype=torch.int32, device=backend.device)
        self._residual = torch.empty(
            2, _core.MAX_ROWS, self.shape.stream_width, dtype=torch.float32, device=backend.device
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
            addend=self._residual[1].data_ptr(),
            reordered=self._reordered.data_ptr(),
        )

    def needs_prefill(self, job: Job) -> bool:
        return self._prefill_end(job) - job.leases[self.role].computed > self._backend.longest_by_rows

    def prefill(self, job: Job, target: "Instance", between_layers: Callable[[], None]) -> None:
        """Makes the job's next chunk of entries. A chunk ends where a snapshot is wanted."""
        lease = job.leases[self.role]
        start = max(lease.computed, self.shape.first_position)
        marks = [mark.position for mark in lease.marks or () if mark.position > start]
        end = min(self._prefill_end(job), start + self.budget.chunk_tokens, *marks)
        source = target.cache.view(job.leases[target.role], end - 1) if self.shape.fuses else None
        chunk, state = self.chunk(lease, end, self._backend.prefill_dtype, source)
        chunk.fill_cache(job.tokens[start:end], between_layers, None if job.routes is None else job.routes[start:end])
        lease.computed, lease.state = end, state

    def chunk(
        self, lease: Lease, end: int, dtype: torch.dtype, source: SequenceView | None = None
    ) -> tuple[PrefillChunk, Page | None]:
        """Also returns the recurrent state that it will leave. A multi-token head reads the target's `source`."""
        view = self.cache.view(lease, end)
        chore = _core.Chore(role=self.role, sequence=view.record, target=(source or view).record)
        states = self.cache.fork(lease) if isinstance(self.cache, StateCache) else None
        if states:
            chore.state, chore.next_state = (state.address for state in states)
        start, memory = max(lease.computed, self.shape.first_position), (view, source, states)
        return PrefillChunk(
            self.weights, self._kernel, dtype, self.budget.slice_bytes, chore, start, memory
        ), states and states[1]

    def _prefill_end(self, job: Job) -> int:
        """A multi-token head can go only one position further than the target has."""
        reach = job.leases[_core.Role.TARGET].computed + 1
        return min(job.prefill_end, reach) if self.shape.fuses else job.prefill_end
