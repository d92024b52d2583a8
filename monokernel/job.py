"""One request's state inside the engine."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue

import torch

from monokernel._core import Role
from monokernel.flight import Reply
from monokernel.guide import Guide
from monokernel.kv_cache import Lease, Mark
from monokernel.options import Settings


@dataclass(eq=False)
class Job:
    tokens: list[int]  # the prompt, then the reply up to the last launch that has ended
    settings: Settings = field(default_factory=Settings)
    max_tokens: int = 0
    stop_tokens: Sequence[int] = ()
    prediction: Sequence[int] = ()
    guide: Guide | None = None
    logits_from: int | None = None  # if set, the job wants the logits from this position on, and no tokens
    routes: torch.Tensor | None = None  # if set, receives the experts that are picked: [position][layer][pick]
    mark: Mark | None = None  # where the next turn is likeliest to part from this prompt

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.end = self.prompt_length + self.max_tokens
        self.speculates = self.settings.speculate and self.logits_from is None
        self.leases = {role: Lease() for role in (Role.TARGET, Role.DRAFT)}
        self.tensors: list[dict[str, torch.Tensor]] = []  # on each rank, from one launch to the next
        self.cached = self.launches = 0
        self.attached = False  # whether it has been looked for in the prefix cache
        self.error: Exception | None = None
        self.suspect = False  # of a NaN in a pass that it shared

        self.reply: Reply | None = None  # of its latest launch
        self.unread: deque[Reply] = deque()
        self.reader = threading.current_thread()
        self.waiting = False  # whether the reader is waiting for a launch
        self.cancelled = False  # by a thread other than the reader
        self.gone = False  # whether the reader has left for good
        self.bell: SimpleQueue[None] = SimpleQueue()  # wakes the reader; a finaliser may ring it

    @property
    def prefill_end(self) -> int:
        """The tokens from here on always go through the kernel, so entries that are made again have the same bits."""
        return self.prompt_length - 1 if self.logits_from is None else self.logits_from

    def ends_with(self, reply: Reply) -> bool:
        return reply.stopped or (reply.fulfilled and reply.end == self.end)
