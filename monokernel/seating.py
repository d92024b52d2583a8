"""Which requests may run: the first few whose KV entries fit together."""

from collections.abc import Iterator
from itertools import islice

from monokernel._core import FINE, MAX_REQUESTS, PAGE_POSITIONS, PAUSED
from monokernel.job import Job
from monokernel.kv_cache import REQUEST_STATES, pages_for, spare_pages

# A stream that nobody reads joins this many launches, and then waits to be read.
MOST_UNREAD = 8


def choose_seated(jobs: list[Job], asker: Job, idle: bool, capacity: int, state_pages: int) -> list[Job]:
    """Streams that are not being read go last: those of the asker's thread, and any that left the device `idle`."""

    def in_order() -> Iterator[Job]:
        held = []
        for job in filter(_wants_seat, jobs):
            if job is not asker and (job.reader is asker.reader or (idle and not job.waiting)):
                held.append(job)
            else:
                yield job
        yield from held

    seated: list[Job] = []
    pages = capacity - spare_pages(state_pages)
    for job in islice(in_order(), MAX_REQUESTS):
        pages -= pages_for(min(len(job.tokens) + PAGE_POSITIONS, job.end)) + REQUEST_STATES * state_pages
        if pages < 0 and seated:
            break
        seated.append(job)
    return seated


def _wants_seat(job: Job) -> bool:
    if job.gone or job.cancelled or job.error or (job.reply and job.ends_with(job.reply)):
        return False
    if job.waiting or job.reply is None:
        return True
    return job.reply.verdict not in (FINE, PAUSED) and len(job.unread) < MOST_UNREAD
