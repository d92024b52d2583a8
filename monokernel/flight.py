"""One launch of the kernel, and each request's reply from it, as the host sees them."""

from typing import NamedTuple

import numpy as np
import torch

from monokernel import _core
from monokernel._core import EMPTY, OPENS_STEP, REPLY_END, Stage
from monokernel.backends.base import Backend, Kernel, Run
from monokernel.errors import KernelError

STAGE_NAMES = {
    Stage.FUSE: "the input projection",
    Stage.QKV: "the QKV projection",
    Stage.ATTENTION: "attention",
    Stage.OUTPUT: "the output projection",
    Stage.DELTA_IN: "the QKV projection",
    Stage.DELTA_RATES: "the projection of the rates",
    Stage.RECURRENCE: "the recurrence",
    Stage.DELTA_OUT: "the output projection",
    Stage.ROUTER: "the router",
    Stage.GATE_UP: "the gate projection",
    Stage.EXPERT_GATE_UP: "the experts' gate projection",
    Stage.DOWN: "the down projection",
    Stage.EXPERT_DOWN: "the experts' down projection",
    Stage.HEAD: "the LM head",
    Stage.SCREEN: "the screen of the LM head",
    Stage.VOTE: "the vote",
}
PROGRESS_WORDS = 2


class Token(NamedTuple):
    id: int
    opens_step: bool
    logprob_words: list[int]


class Flight:
    """Starts the kernel, and keeps alive the memory that it uses."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._yield = backend.host_words(1).fill_(-1)
        self._yield_word = self._yield.numpy()
        # Workspace::abort, and then Workspace::stalled.
        self._alarms = [torch.full((5,), -1, dtype=torch.int32, device=device) for device in backend.devices]
        self._run: Run | None = None
        self.requests: list[list[_core.Request]] = []  # each with a record for each rank
        self.memory: list[object] = []

    @property
    def yield_word(self) -> int:
        return self._yield.data_ptr()

    def alarm_fields(self, rank: int) -> dict[str, object]:
        aborts = [alarm.data_ptr() for alarm in self._alarms]
        return {"abort": aborts[rank], "stalled": self._alarms[rank][4:].data_ptr(), "peer_aborts": aborts}

    def start(self, kernel: Kernel, launches: list[_core.Launch]) -> None:
        try:
            self._run = kernel.launch(*launches)
        except BaseException:
            # Ctrl-C can come between the launch and the line that keeps it.
            self.ask_to_yield()
            self.backend.synchronize()
            raise

    @property
    def started(self) -> bool:
        return self._run is not None

    def ask_to_yield(self) -> None:
        """The kernel ends after the step that it is in."""
        self._yield_word[0] = 0

    def finished(self) -> bool:
        return self._run is None or self._run.finished()

    def land(self) -> None:
        """Any thread may call this, at any time."""
        self.ask_to_yield()
        if self._run is not None:
            self._run.join()
            self.memory = []

    def error(self, verdict: int, shapes: list[_core.Shape]) -> KernelError:
        if verdict == _core.STALLED:
            place = _name_place(min(int(alarm[4]) & EMPTY for alarm in self._alarms), shapes)
            return KernelError(f"a worker stalled: the others gave up waiting at {place}")
        place = _name_place(verdict - _core.NOT_FINITE, shapes)
        return KernelError(f"a NaN or an infinity appeared at or just before {place}; check the weights")


class Reply:
    """The tokens at positions `start` to `end`, unless the request leaves the launch early."""

    def __init__(self, flight: Flight, start: int, end: int, token_words: int) -> None:
        self.flight, self.start, self.end, self._token_words = flight, start, end, token_words
        self.memory = flight.backend.host_words(PROGRESS_WORDS + (end - start) * token_words + 1).fill_(-1)
        self._progress, self._words = np.split(self.memory.numpy().view(np.uint32), [PROGRESS_WORDS])
        self._read, self._ending = 0, EMPTY
        self._unparsed: list[int] = []
        self.exhausted = False  # whether read() has reached the end

    def request_fields(self) -> dict[str, int]:
        return {"progress": self.memory.data_ptr(), "reply": self._words.ctypes.data, "end": self.end}

    def read(self) -> list[Token]:
        """Waits for more of the reply, and returns each whole token in it. This is for the request's one reader."""
        while not (words := _core.read_reply(self._words, self._read, not self.flight.backend.wakes_host)):
            if self.flight.finished() and self._words[self._read] == EMPTY:
                if self.flight.started:
                    raise KernelError("the kernel ended without finishing its reply")
                words = [REPLY_END]  # the thread that was to start it was interrupted
                break
        self._read += len(words)
        words, size = self._unparsed + words, self._token_words
        tokens = []
        for at in range(0, len(words), size):
            if words[at] & REPLY_END:
                self.exhausted = True
            elif at + size <= len(words):
                tokens.append(Token(words[at] & ~OPENS_STEP, words[at] >= OPENS_STEP, words[at + 1 : at + size]))
        self._unparsed = words[len(tokens) * size :]
        return tokens

    # The rest is for any thread.

    @property
    def verdict(self) -> int | None:
        """None while the request is in the launch."""
        last = self._last_word()
        return None if last == EMPTY else last & ~(REPLY_END | OPENS_STEP)

    @property
    def stopped(self) -> bool:
        return self.verdict == _core.STOPPED

    @property
    def stop_took_a_step(self) -> bool:
        return self._last_word() == REPLY_END | OPENS_STEP | _core.STOPPED

    @property
    def fulfilled(self) -> bool:
        return self.verdict == _core.FINE

    def token_ids(self) -> list[int]:
        ids: list[int] = (self._words[:: self._token_words][: self._count()] & (OPENS_STEP - 1)).tolist()
        return ids

    def computed(self, role: _core.Role) -> int:
        """Known once the launch has ended."""
        return int(self._progress[role.value])

    def _count(self) -> int:
        return int((self._words[:: self._token_words] >= REPLY_END).argmax())

    def _last_word(self) -> int:
        if self._ending == EMPTY:
            word = int(self._words[self._count() * self._token_words])
            if REPLY_END <= word < EMPTY:
                self._ending = word
        return self._ending


def locate(place: int, shapes: list[_core.Shape]) -> tuple[_core.Role, int | None, Stage | None]:
    """The model, the layer and the stage of a place in a verdict or a trace. The embedding has neither of the last."""
    role, after = divmod(place + 1, _core.DRAFT_PLACES)
    shape, place = shapes[role], after - 1
    layer = place // shape.layer_places
    return _core.Role(role), layer if 0 <= layer < shape.layers else None, None if place < 0 else shape.stage_at(place)


def _name_place(place: int, shapes: list[_core.Shape]) -> str:
    role, layer, stage = locate(place, shapes)
    name = "the embedding" if stage is None else STAGE_NAMES[stage]
    return name + f" of layer {layer}" * (layer is not None) + " of the draft model" * role.value
