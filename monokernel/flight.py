"""One launch of the kernel, as the host sees it."""

import threading

import numpy as np
import torch

from monokernel import _core
from monokernel.backends.base import Backend, Kernel, Run
from monokernel.errors import KernelError

LAYER_STAGES = (
    "the QKV projection",
    "attention",
    "the output projection",
    "the gate projection",
    "the down projection",
)
# The host's word and the kernel's are on different cache lines.
CANCEL_AT, REPLY_AT = 0, 32


class Flight:
    """Starts the kernel, reads its reply, and keeps alive the memory that it uses."""

    def __init__(self, backend: Backend, max_tokens: int, token_words: int) -> None:
        self._token_words = token_words
        self._polls = not backend.wakes_host
        self._host = backend.host_words(REPLY_AT + max_tokens * token_words + 1).fill_(-1)
        self._words = self._host.numpy().view(np.uint32)
        self._alarm = torch.full((2,), -1, dtype=torch.int32, device=backend.device)
        self._read = 0
        self._unparsed: list[int] = []
        self._run: Run | None = None
        self.owner = threading.current_thread()
        self.verdict: int | None = None

    def request_fields(self) -> dict[str, int]:
        return {"cancel": self._host[CANCEL_AT:].data_ptr(), "reply": self._host[REPLY_AT:].data_ptr()}

    def workspace_fields(self) -> dict[str, int]:
        return {"abort": self._alarm.data_ptr(), "stalled": self._alarm[1:].data_ptr()}

    def start(self, kernel: Kernel, launch: _core.Launch, memory: object) -> None:
        self._memory = memory
        self._run = kernel.launch(launch)

    def read(self) -> list[list[int]]:
        """Waits for more of the reply, and returns the words of each whole token in it. The end sets `verdict`."""
        while not (words := _core.read_reply(self._words[REPLY_AT:], self._read, self._polls)):
            if self.finished() and self._words[REPLY_AT + self._read] == _core.EMPTY:
                raise KernelError("the kernel ended without finishing its reply")
        self._read += len(words)
        words, size = self._unparsed + words, self._token_words
        tokens = []
        for start in range(0, len(words), size):
            if words[start] & _core.REPLY_END:
                self.verdict = words[start] ^ _core.REPLY_END
            elif start + size <= len(words):
                tokens.append(words[start : start + size])
        self._unparsed = words[len(tokens) * size :]
        return tokens

    def cancel(self) -> None:
        """The kernel ends after the pass that it is in."""
        self._words[CANCEL_AT] = 0

    def finished(self) -> bool:
        return self._run is None or self._run.finished()

    def join(self) -> None:
        if self._run is not None:
            self._run.join()
        self._memory = None

    @property
    def left_clean(self) -> bool:
        """After a stall, attention's partial sums may not have been emptied. This is for a launch that has finished."""
        words = self._words[REPLY_AT :: self._token_words]
        return bool((words != _core.REPLY_END | _core.STALLED).all())

    def raise_if_failed(self, layers: int) -> None:
        if self.verdict == _core.STALLED:
            place = _name_place(int(self._alarm[1]), layers)
            raise KernelError(f"a worker stalled: the others gave up waiting at {place}")
        if self.verdict is not None and self.verdict < _core.STOPPED:
            place = _name_place(self.verdict - _core.NOT_FINITE, layers)
            raise KernelError(f"a NaN or an infinity appeared at or just before {place}; check the weights")


def _name_place(place: int, layers: int) -> str:
    if place < 0:
        return "the embedding"
    layer, stage = divmod(place, len(LAYER_STAGES))
    return f"{LAYER_STAGES[stage]} of layer {layer}" if layer < layers else ("the LM head", "the vote")[stage]
