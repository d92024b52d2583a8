"""Runs requests on one model, in token ids. One prefill or one launch at a time has the device."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch

from monokernel import _core
from monokernel.backends.base import Backend
from monokernel.checkpoint import Checkpoint
from monokernel.errors import DeviceError, KernelError, NotEnoughMemoryError, one_line
from monokernel.flight import Flight
from monokernel.job import Job
from monokernel.kv_cache import KvCache
from monokernel.launcher import Launcher
from monokernel.memory import Storage, divide_memory
from monokernel.prefill import PrefillChunk
from monokernel.streaming import Arrivals
from monokernel.weights import Weights, expected_bytes

logger = logging.getLogger("monokernel")

# A launch needs its KV pages beforehand, so a long reply takes one launch for each this many tokens.
TOKENS_PER_LAUNCH = 2048
# Rounding alone moves the logits by a few percent at most, and a fault by about their whole size.
SELF_CHECK_ERROR = 0.25


class Engine:
    @torch.inference_mode(False)  # or the workspace could not be written outside the caller's mode
    def __init__(self, checkpoint: Checkpoint, backend: Backend, storage: Storage, choosable: int) -> None:
        description, free = checkpoint.description, backend.free_memory()
        self.backend, self.shape = backend, description.shape()
        self.shape.fp8_cache, self.shape.splits = storage.fp8_cache, backend.attention_splits(self.shape.kv_heads)
        limit = description.max_context
        divide_memory(self.shape, limit, expected_bytes(checkpoint, storage.packed), free, backend, storage)
        self.weights = Weights(checkpoint, backend, self.shape, storage.packed)
        self.budget = divide_memory(self.shape, limit, self.weights.nbytes, free, backend, storage)
        if storage.max_context is None and self.budget.max_context < limit:
            logger.warning("max_context is %d, the most that fits, of %d", self.budget.max_context, limit)

        self.tokens_per_launch = TOKENS_PER_LAUNCH
        self.cache = KvCache(self.shape, description.rope, backend.device, self.budget.pages)
        self._keeps_prefixes = storage.prefix_cache
        self._kernel = backend.prepare(self.shape, self.weights.plan)
        self.launcher = Launcher(self.weights, self._kernel, backend, choosable)
        self._lock = threading.RLock()
        self._closed = threading.Event()
        weakref.finalize(self, _finalise, self._closed, self._lock, self.launcher.flights)
        if self._kernel.is_new:
            self._check_kernel()

    def generate(self, job: Job) -> Arrivals:
        """Yields tokens as they arrive. Closing the generator cancels the kernel."""
        try:
            while job.tokens_left and not job.stopped:
                with self._flight(job, partial(self._launch_reply, job)) as flight:
                    while flight.verdict is None:
                        if tokens := flight.read():
                            job.tokens += [words[0] for words in tokens]
                            job.computed = len(job.tokens) - 1
                            yield tokens
                    job.stopped = flight.verdict == _core.STOPPED
        finally:
            pages, job.lease.pages = job.lease.pages, []
            # However the request ended, these entries were complete: a pass that is voted on has written them all.
            if self._keeps_prefixes:
                self.cache.offer(job.tokens[: job.computed], pages)

    def logits(self, tokens: list[int], skip: int = 0) -> torch.Tensor:
        """From the decode kernel. The first `skip` tokens have no logits, and get their entries as a prompt's do."""
        job, results = Job(tokens), []

        def launch() -> Flight:
            self._catch_up(job, skip)
            size = (len(tokens) - job.computed, self.shape.outputs(_core.Stage.HEAD))
            results.append(torch.full(size, torch.nan, dtype=torch.float32, device=self.backend.device))
            return self.launcher.launch(job, self.cache.view(job.lease, len(tokens)), 0, results[0])

        with self._flight(job, launch) as flight:
            flight.read()
        return results[0][skip - job.computed :, : self.shape.vocabulary]

    def close(self) -> None:
        """A stream that is still held keeps the engine alive, so the memory is let go by hand."""
        _shut_down(self._closed, self._lock, self.launcher.flights)
        with self._lock:
            self.cache.clear()
            del self.weights, self.launcher, self._kernel

    def _launch_reply(self, job: Job) -> Flight:
        if not job.lease.pages:
            self._catch_up(job, len(job.tokens) - 1)
        # Most replies end early, so a conversation is evicted for no more than a page's worth of tokens.
        room = max(self.cache.room(job.lease) - len(job.tokens), _core.PAGE_POSITIONS)
        count = min(job.tokens_left, self.tokens_per_launch, room)
        return self.launcher.launch(job, self.cache.view(job.lease, len(job.tokens) + count - 1), count, None)

    def _catch_up(self, job: Job, length: int) -> None:
        """Gets entries for the first `length` tokens from the cache and from prefill, but leaves the kernel a few."""
        job.computed = self.cache.reuse(job.tokens[:length], job.lease)
        if job.launches == 0:
            job.cached = job.computed
        while length - job.computed > self.backend.longest_by_rows:
            end = min(length, job.computed + self.budget.chunk_tokens)
            chunk = self._chunk(job, end, self.backend.prefill_dtype)
            chunk.fill_cache(job.tokens[job.computed : end], self._check_open)
            job.computed = end

    def _chunk(self, job: Job, end: int, dtype: torch.dtype) -> PrefillChunk:
        sequence = self.cache.view(job.lease, end)
        return PrefillChunk(self.weights, self._kernel, dtype, self.budget.slice_bytes, sequence, job.computed)

    def _check_kernel(self) -> None:
        """Compares a few rows of the new kernel with the prefill path, which shares none of its matrix products."""
        tokens = [(7919 * index + 100) % self.shape.vocabulary for index in range(_core.MAX_ROWS + 1)]
        with self._device():
            expected = self._chunk(Job(tokens), len(tokens), torch.float32).logits(tokens)
        try:
            error = float((self.logits(tokens) - expected).norm() / expected.norm().clamp(min=1e-30))
            finding = None if error <= SELF_CHECK_ERROR else f"its logits are {error:.0%} from the prefill path's"
        except KernelError as failure:
            if not expected.isfinite().all():
                raise  # both paths agree, so the weights are at fault
            finding = str(failure)
        if finding:
            raise DeviceError(
                f'the kernel compiled for {self.backend.describe()} failed its check: {finding}; device="cpu" works'
            )
        self._kernel.approve()

    @contextmanager
    def _device(self) -> Iterator[None]:
        with self._lock:
            self._check_open()
            for flight in self.launcher.flights:
                # This thread is not reading that stream now, and may never be. If it does, the request launches again.
                if flight.owner is threading.current_thread():
                    flight.cancel()
                while not flight.finished():
                    time.sleep(0.001)
                flight.join()
            self._check_open()
            try:
                with torch.autocast(self.backend.device.type, enabled=False):
                    yield
            except torch.OutOfMemoryError as error:
                raise NotEnoughMemoryError(f"memory that was free at load is now in use: {one_line(error)}") from error

    @contextmanager
    def _flight(self, job: Job, launch: Callable[[], Flight]) -> Iterator[Flight]:
        """One turn on the device runs from the job's prefill to its launch, so that every turn makes progress."""
        flight = None
        try:
            with self._device():
                flight = launch()
            job.launches += 1
            yield flight
        finally:
            if flight:
                flight.cancel()
                flight.join()
        flight.raise_if_failed(self.shape.layers)
        self._check_open()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ValueError("the model is closed")


def _shut_down(closed: threading.Event, lock: AbstractContextManager[bool], flights: list[Flight]) -> None:
    """No kernel may outlive its memory, or the interpreter."""
    closed.set()
    for flight in flights:
        flight.cancel()  # whoever has the lock may be waiting for it
    with lock:
        for flight in flights:
            flight.cancel()
            flight.join()


def _finalise(closed: threading.Event, lock: AbstractContextManager[bool], flights: list[Flight]) -> None:
    """At exit, a daemon thread's request gets time to unwind: freeing a tensor after that can abort the process."""
    busy = [flight.owner for flight in flights if flight.owner.daemon and not flight.finished()]
    _shut_down(closed, lock, flights)
    for thread in set(busy) - {threading.current_thread()}:
        thread.join(timeout=1)
