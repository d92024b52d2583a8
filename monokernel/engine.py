"""Runs requests on one model, in token ids. One launch at a time has the device."""

import threading
import time
import weakref
from collections.abc import Collection, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from monokernel import _core
from monokernel.backends.base import Backend
from monokernel.flight import Flight
from monokernel.kv_cache import KvCache
from monokernel.options import Settings, log_or_minus_infinity
from monokernel.rope import Rope
from monokernel.weights import Weights

# A launch needs its KV pages beforehand, so a long reply takes one launch for each this many tokens.
TOKENS_PER_LAUNCH = 2048
# Below this, dividing by the temperature leaves float32 too few bits for the noise.
LOWEST_TEMPERATURE = 1e-5


@dataclass
class Job:
    """One request's progress."""

    tokens: list[int]  # the prompt, then the reply so far
    computed: int = 0  # how many of them have KV entries
    pages: list[torch.Tensor] = field(default_factory=list)
    launches: int = 0
    stopped: bool = False


class Engine:
    def __init__(self, weights: Weights, backend: Backend, rope: Rope, choosable: int) -> None:
        self.weights, self.backend, self.shape = weights, backend, weights.shape
        self.max_rows = _core.MAX_ROWS
        self.tokens_per_launch = TOKENS_PER_LAUNCH
        self._choosable = choosable
        self._cache = KvCache(self.shape, rope, backend.device)
        self._launcher = backend.prepare(self.shape, weights.plan)
        self._head_outputs = self.shape.outputs(_core.Stage.HEAD)
        words = self.shape.mailbox_words + _core.BALLOT_WORDS * backend.workers
        self._boxes = torch.empty(words, dtype=torch.int32, device=backend.device)
        self._scores = torch.empty(self._head_outputs, device=backend.device)
        self._lock = threading.RLock()
        self._closed = False
        self._flights: list[Flight] = []  # the latest, if any
        self._land = weakref.finalize(self, _land, self._flights)

    def generate(
        self, job: Job, settings: Settings, max_tokens: int, stops: Collection[int]
    ) -> Generator[list[int], None, None]:
        """Yields tokens as they arrive. Closing the generator cancels the kernel."""
        end = len(job.tokens) + max_tokens
        while len(job.tokens) < end and not job.stopped:
            with self._flight(job, min(end - len(job.tokens), self.tokens_per_launch), settings, stops) as flight:
                while flight.verdict is None:
                    if tokens := flight.read():
                        job.tokens += tokens
                        job.computed = len(job.tokens) - 1
                        yield tokens
                job.stopped = flight.verdict == _core.STOPPED

    def logits(self, tokens: list[int]) -> torch.Tensor:
        logits = torch.empty(len(tokens), self._head_outputs, device=self.backend.device)
        with self._flight(Job(tokens), 0, Settings(), (), logits) as flight:
            flight.read()
        return logits[:, : self.shape.vocabulary]

    @property
    def flight(self) -> Flight:
        """The latest launch."""
        return self._flights[-1]

    def close(self) -> None:
        self._closed = True
        for flight in self._flights:
            flight.cancel()
        with self._lock:
            self._land()

    @contextmanager
    def _flight(
        self, job: Job, max_tokens: int, settings: Settings, stops: Collection[int], logits: torch.Tensor | None = None
    ) -> Iterator[Flight]:
        with self._lock:
            self._await_device()
            flight = self._launch(job, max_tokens, settings, stops, logits)
            self._flights[:] = [flight]
        try:
            yield flight
        finally:
            flight.cancel()
            flight.join()
        flight.raise_if_failed(self.shape.layers)
        self._check_open()

    def _await_device(self) -> None:
        for flight in self._flights:
            # This thread is not reading that stream now, and may never be. If it does, the request launches again.
            if flight.owner == threading.get_ident():
                flight.cancel()
            while not flight.finished():
                time.sleep(0.0002)
        self._check_open()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the model is closed")

    def _launch(
        self, job: Job, max_tokens: int, settings: Settings, stops: Collection[int], logits: torch.Tensor | None
    ) -> Flight:
        device, flight = self.backend.device, Flight(self.backend, max_tokens)
        positions = len(job.tokens) + max(max_tokens - 1, 0)
        self._cache.extend(job.pages, positions)
        turns = self._cache.turns(positions)
        pages = torch.tensor([page.data_ptr() for page in job.pages], device=device)
        ids = torch.tensor([*stops, *job.tokens[job.computed :]], dtype=torch.int32, device=device)
        seen = torch.zeros(self._head_outputs * (settings.repetition_penalty != 1), dtype=torch.uint8, device=device)
        if len(seen):
            seen[torch.tensor(job.tokens, device=device)] = 1
        self._boxes.fill_(-1)
        launch = _core.Launch(
            shape=self.shape,
            weights=self.weights.record(),
            workspace=_core.Workspace(
                mailboxes=self._boxes.data_ptr(),
                ballots=self._boxes[self.shape.mailbox_words :].data_ptr(),
                scores=self._scores.data_ptr(),
                **flight.workspace_fields(),
            ),
            sequence=_core.Sequence(pages=pages.data_ptr(), turns=turns.data_ptr(), seen=seen.data_ptr()),
            sampling=_core.Sampling(
                seed=settings.seed,
                temperature=settings.temperature if settings.temperature >= LOWEST_TEMPERATURE else 0,
                top_k=settings.top_k if settings.top_k < self._choosable else 0,
                top_p=settings.top_p,
                log_min_p=log_or_minus_infinity(settings.min_p),
                repetition_penalty=settings.repetition_penalty,
                choosable=self._choosable,
            ),
            request=_core.Request(
                prompt=ids[len(stops) :].data_ptr(),
                prompt_length=len(job.tokens) - job.computed,
                start=job.computed,
                max_tokens=max_tokens,
                max_rows=self.max_rows,
                stop_tokens=ids.data_ptr(),
                stop_count=len(stops),
                logits=0 if logits is None else logits.data_ptr(),
                **flight.request_fields(),
            ),
            workers=self.backend.workers,
            timeout_us=int(self.backend.timeout * 1e6),
        )
        memory = (self.weights, self._boxes, self._scores, [*job.pages], turns, pages, ids, seen, logits)
        flight.start(self._launcher, launch, memory)
        job.launches += 1
        return flight


def _land(flights: list[Flight]) -> None:
    """No kernel may outlive its memory, or the interpreter."""
    for flight in flights:
        flight.cancel()
        flight.join()
