"""What the scripts in this folder share: real text of any length, Markdown tables, and a watch on memory."""

import inspect
import logging
import pydoc
import random
import tarfile
import threading
import unittest.mock
from contextlib import suppress

import psutil
import torch
from transformers import PreTrainedTokenizerBase

SOURCES = (tarfile, logging, pydoc, unittest.mock, inspect, threading)


def text_ids(tokenizer: PreTrainedTokenizerBase, length: int, seed: int) -> list[int]:
    """A piece of Python's standard library."""
    text = "".join(map(inspect.getsource, SOURCES))
    start = text.index("\n    def ", random.Random(seed).randrange(len(text) // 3)) + 1
    ids: list[int] = tokenizer.encode(text[start : start + 8 * length], verbose=False)[:length]
    return ids


def print_row(*cells: str, heading: bool = False) -> None:
    print(f"| {' | '.join(cells)} |" + f"\n{'|---' * len(cells)}|" * heading, flush=True)


class PeakMemory:
    """The most that was in use during a `with` block: a process's private memory, or the whole of a GPU's."""

    def __init__(self, device: torch.device, pid: int | None = None) -> None:
        self._device, self._process, self._done = device, psutil.Process(pid), threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._start = self._peak = self._used()

    @property
    def growth(self) -> int:
        return self._peak - self._start

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _used(self) -> int:
        if self._device.type == "cpu":
            memory = self._process.memory_info()
            return int(memory.rss - memory.shared)
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free

    def _watch(self) -> None:
        with suppress(psutil.NoSuchProcess):
            while not self._done.wait(0.05):
                self._peak = max(self._peak, self._used())
