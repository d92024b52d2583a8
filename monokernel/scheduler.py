"""Decides which requests share the device, and when.

There is no thread of its own. A request's reader that has nothing left to read takes a turn: it ends the launch that
is running at a step's edge, does one chunk of its own prefill if it needs any, and launches again for everyone.
"""

import math
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from queue import Empty

import torch

from monokernel import _core
from monokernel._core import MAX_REQUESTS, PAGE_POSITIONS, Role
from monokernel.backends.base import Backend
from monokernel.errors import NotEnoughMemoryError, QueueFullError, one_line
from monokernel.flight import Flight, Reply
from monokernel.instance import Instance
from monokernel.job import Job
from monokernel.kv_cache import pages_for, state_pages
from monokernel.launcher import Launcher
from monokernel.seating import choose_seated

MOST_WAITING = 256
# A launch needs its KV pages beforehand, so a long reply takes one launch for each this many tokens.
TOKENS_PER_LAUNCH = 2048
# After a chunk of prefill, the other requests have the device for this share of the time that it took.
DECODE_SHARE = 0.5
LONGEST_NAP = 0.1  # seconds; no bell rings when a stream that nobody reads gives up its seat


class Scheduler:
    def __init__(self, instances: list[Instance], launcher: Launcher, backend: Backend, keeps_prefixes: bool) -> None:
        self.tokens_per_launch, self.most_waiting = TOKENS_PER_LAUNCH, MOST_WAITING
        self._instances, self._launcher, self._backend = instances, launcher, backend
        self._keeps_prefixes = keeps_prefixes
        self._jobs: list[Job] = []  # in the order of arrival. Only a turn removes any
        self._flight: Flight | None = None
        self._next_chunk_at = self._busy_at = 0.0
        self._lock = threading.RLock()
        self._in_turn = self._closed = False

    def replies(self, job: Job) -> Generator[Reply, None, None]:
        """The job's reply from each launch. The caller reads one to its end before it asks for the next."""
        try:
            self._jobs.append(job)
            if sum(not other.gone for other in self._jobs[:]) > MAX_REQUESTS + self.most_waiting:
                raise QueueFullError(f"{MAX_REQUESTS} requests are running and {self.most_waiting} are waiting")
            while True:
                reply = self._await_reply(job)
                yield reply
                self._check_open()
                if job.ends_with(reply):
                    return
        finally:
            self._leave(job)

    def cancel(self, job: Job) -> None:
        """For any thread. The job's reader gets a CancelledError, whether it is queued, in prefill or decoding."""
        job.cancelled = True
        if job.reply and job.reply.verdict is None:
            job.reply.flight.ask_to_yield()
        job.bell.put(None)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """The device, with no launch running."""
        with self._lock:
            self._check_open()
            self._in_turn = True
            try:
                self._land()
                with torch.autocast(self._backend.device.type, enabled=False), torch.inference_mode(False):
                    yield
            except torch.OutOfMemoryError as error:
                raise _out_of_memory(error) from error
            finally:
                self._in_turn, self._busy_at = False, time.monotonic()

    def close(self) -> list[threading.Thread]:
        """No kernel may outlive its memory, or the interpreter. Returns the threads that had requests."""
        self._closed = True
        if flight := self._flight:
            flight.ask_to_yield()
        with self._lock:
            if self._flight:
                self._flight.land()
            jobs, self._jobs, self._instances = self._jobs, [], []
            with suppress(AttributeError):
                del self._launcher
            for job in jobs:
                if job.logits_from is None:
                    job.tensors = []
                for lease in job.leases.values():
                    lease.clear()
                job.bell.put(None)
        return [job.reader for job in jobs if not job.gone]

    def _await_reply(self, job: Job) -> Reply:
        job.reader, job.waiting = threading.current_thread(), True
        try:
            while True:
                with self._lock:
                    self._check_wanted(job)
                    nap = 0.0 if job.unread or job.error else self._advance(job)
                    if job.unread:
                        job.launches += 1
                        return job.unread.popleft()
                    if job.error:
                        raise job.error
                with suppress(Empty):
                    job.bell.get(timeout=min(nap, LONGEST_NAP * (1 + len(self._jobs) // 32)))
        finally:
            job.waiting = False

    def _leave(self, job: Job) -> None:
        """This may run in a finaliser, even in the middle of a turn, so it never waits for the lock."""
        job.gone = True
        # On a GPU, reading logits would wait for the launch anyway.
        if job.reply and (job.reply.verdict is None or job.logits_from is not None):
            job.reply.flight.land()
        if self._lock.acquire(blocking=False):
            try:
                aboard = any(other.reply and other.reply.verdict is None for other in self._jobs[:])
                if not (self._closed or self._in_turn or aboard):
                    with self.turn():
                        pass
            finally:
                self._lock.release()
        for other in islice((other for other in self._jobs[:] if other.waiting), MAX_REQUESTS):
            other.bell.put(None)

    def _advance(self, job: Job) -> float:
        """Takes a turn if that would help the job. Returns how long to wait before trying again."""
        if self._flight and not self._flight.finished():
            self._busy_at = time.monotonic()
        idle = time.monotonic() - self._busy_at > LONGEST_NAP
        # A failure must be taken in at once, by whoever sees it first.
        if not (job.reply and job.reply.flight is self._flight and _failed(job.reply)):
            if job not in self._seated(job, idle):
                return math.inf
            if (nap := self._leave_running(job)) > 0:
                return nap
        with self.turn():
            seated = self._seated(job, idle)
            for other in self._jobs[:]:
                for lease in other.leases.values():
                    lease.seated = other in seated
            for other in seated:
                with _blaming(other):
                    self._attach(other)
            seated = [other for other in seated if not other.error]
            if job in seated and (instance := self._prefiller(job)) and self._may_prefill(seated):
                start = time.monotonic()
                instance.prefill(job, self._instances[0], partial(self._check_wanted, job))
                self._next_chunk_at = start + (time.monotonic() - start) * (1 + DECODE_SHARE)
            self._launch([other for other in seated if not (other.cancelled or self._prefiller(other))])
        return 0.0

    def _seated(self, asker: Job, idle: bool) -> list[Job]:
        state = max(state_pages(instance.shape) for instance in self._instances)
        return choose_seated(self._jobs[:], asker, idle, self._instances[0].cache.capacity, state)

    def _leave_running(self, asker: Job) -> float:
        """How long the launch must still be left alone."""
        if not self._flight or self._flight.finished():
            return 0.0
        if any(job.suspect and job.reply and job.reply.flight is self._flight for job in self._jobs[:]):
            return LONGEST_NAP
        return self._next_chunk_at - time.monotonic() if asker.attached and self._prefiller(asker) else 0.0

    def _may_prefill(self, seated: list[Job]) -> bool:
        return time.monotonic() >= self._next_chunk_at or all(map(self._prefiller, seated))

    def _prefiller(self, job: Job) -> Instance | None:
        """A model that lacks too many of the job's entries to make them in the kernel."""
        instances = self._launcher.instances_for(job)
        return next((one for one in instances if one.needs_prefill(job)), None)

    def _attach(self, job: Job) -> None:
        """Gives a job that has no entries whatever the prefix cache has."""
        for instance in self._launcher.instances_for(job):
            if not (lease := job.leases[instance.role]).pages:
                # A job that lost its pages must not start from more of the cache than it did before.
                known = job.tokens[: job.cached if job.attached else job.prefill_end]
                instance.cache.reuse(known, lease, job.mark if self._keeps_prefixes else None)
        if not job.attached:
            job.attached, job.cached = True, job.leases[Role.TARGET].computed

    def _launch(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        # Most replies end early, so a conversation is evicted for no more than a page's worth of tokens.
        free = min(instance.cache.free_pages() for instance in self._instances)
        free -= sum(pages_for(len(job.tokens)) - len(job.leases[Role.TARGET].pages) for job in jobs)
        count = min(max(free // len(jobs), 1) * PAGE_POSITIONS, self.tokens_per_launch)
        if suspects := [job for job in jobs if job.suspect]:
            jobs, count = suspects[:1], 1
        self._flight = Flight(self._backend)
        for job in jobs:
            with _blaming(job):
                self._launcher.board(self._flight, job, min(len(job.tokens) + count, job.end))
        if self._flight.requests:
            self._launcher.launch(self._flight)
        for job in jobs:
            if job.gone or job.cancelled or self._closed:  # since the turn began
                self._flight.ask_to_yield()
            elif job.waiting:
                job.bell.put(None)

    def _land(self) -> None:
        """Ends the launch, takes in what it did, and lets go of the jobs that are over."""
        if flight := self._flight:
            flight.land()
            replies = {job: job.reply for job in self._jobs[:] if job.reply and job.reply.flight is flight}
            for job, reply in replies.items():
                self._settle(job, reply, shared=sum(map(_failed, replies.values())) > 1)
            self._flight = None
        for job in self._jobs[:]:
            over = job.gone or job.error or (job.reply and job.ends_with(job.reply))
            for instance in self._instances:
                lease = job.leases[instance.role]
                if over and self._keeps_prefixes and job.logits_from is None:
                    instance.cache.offer(job.tokens, lease)
                lease.clear() if over else lease.trim(len(job.tokens))
            if job.gone:
                self._jobs.remove(job)

    def _settle(self, job: Job, reply: Reply, shared: bool) -> None:
        """Doing this twice does no harm, so a turn can be interrupted."""
        if (verdict := reply.verdict) is None:
            return
        job.tokens[reply.start :] = reply.token_ids()
        # However the launch ended, these entries are complete: a pass that is voted on has written them all.
        for instance in self._launcher.instances_for(job):
            job.leases[instance.role].computed = reply.computed(instance.role)
            if verdict == _core.STALLED:  # some workers may have gone a pass further than others
                instance.partials_are_empty, job.leases[instance.role].state = False, None
        # A NaN may be another request's, or come of a guess. The job fails only if it does so alone, with no guesses.
        job.suspect = _failed(reply) and verdict != _core.STALLED and (shared or job.speculates)
        if job.suspect:
            job.speculates = False
        elif _failed(reply):
            job.error = reply.flight.error(verdict, [instance.shape for instance in self._instances])

    def _check_wanted(self, job: Job) -> None:
        self._check_open()
        if job.cancelled:
            raise CancelledError

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the model is closed")


@contextmanager
def _blaming(job: Job) -> Iterator[None]:
    """One job's lack of memory must not end the request of whoever has the turn."""
    try:
        yield
    except (torch.OutOfMemoryError, NotEnoughMemoryError) as error:
        job.error = _out_of_memory(error) if isinstance(error, torch.OutOfMemoryError) else error
        job.bell.put(None)


def _out_of_memory(error: Exception) -> NotEnoughMemoryError:
    return NotEnoughMemoryError(f"memory that was free at load is now in use: {one_line(error)}")


def _failed(reply: Reply) -> bool:
    return (verdict := reply.verdict) is not None and verdict < _core.STOPPED
