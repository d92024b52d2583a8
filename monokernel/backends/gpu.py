"""The GPU back end: compiles the kernel for the model, and launches it cooperatively on PyTorch's stream."""

import ctypes
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch

from monokernel import _core
from monokernel.backends.base import Backend, Kernel
from monokernel.backends.compiler import Binary, Compiler
from monokernel.backends.gpu_source import BLOCK_THREADS, CREW_BLOCKS, CREW_THREADS, Card, kernel_source
from monokernel.errors import DeviceError, one_line


class Geometry(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0
    cooperative: bool = False

    def dimensions(self) -> tuple[int, ...]:
        return self.blocks, 1, 1, self.threads, 1, 1


class Vendor(ABC):
    """A vendor's calls for one device. All but current() are made inside current()."""

    compiler: Compiler
    card: Card

    @abstractmethod
    def current(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def load(self, code: bytes) -> Any: ...

    @abstractmethod
    def unload(self, module: Any) -> None: ...

    @abstractmethod
    def function(self, module: Any, name: bytes, shared_bytes: int) -> Any: ...

    @abstractmethod
    def launch(self, function: Any, geometry: Geometry, stream: int, arguments: int) -> None:
        """`arguments` is the address of an array of pointers."""


class StagingArena:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def stage(self, nbytes: int) -> torch.Tensor:
        if nbytes > len(self._buffer):
            self._buffer = torch.empty(nbytes, dtype=torch.uint8)
        return self._buffer[:nbytes]

    def keep(self, staged: torch.Tensor) -> torch.Tensor:
        return staged.to(self._device, copy=True)


class GpuRun:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._done = stream.record_event()

    def finished(self) -> bool:
        with _device_errors():
            return bool(self._done.query())

    def join(self) -> None:
        with _device_errors():
            self._done.synchronize()


class GpuKernel(Kernel):
    def __init__(self, vendor: Vendor, binary: Binary, card: Card, index: int) -> None:
        self.is_new = not binary.cached
        self._vendor, self._binary, self._card, self._index = vendor, binary, card, index
        with vendor.current():
            module = vendor.load(binary.code)
            weakref.finalize(self, _unload, vendor, module).atexit = False
            self._step = vendor.function(module, b"monokernel", card.shared_bytes)
            self._chore = vendor.function(module, b"monokernel_chore", 0)

    def launch(self, launch: _core.Launch) -> GpuRun:
        card = self._card
        self._start(
            self._step,
            Geometry(card.multiprocessors, BLOCK_THREADS[card.vendor], card.shared_bytes, True),
            bytes(launch),
        )
        return GpuRun(torch.cuda.current_stream(self._index))

    def chore(self, chore: _core.Chore) -> None:
        self._start(self._chore, Geometry(CREW_BLOCKS * self._card.multiprocessors, CREW_THREADS), bytes(chore))

    def approve(self) -> None:
        """Only a kernel that has passed its check is cached."""
        super().approve()
        self._binary.save()

    def _start(self, function: Any, geometry: Geometry, record: bytes) -> None:
        argument = ctypes.create_string_buffer(record)
        arguments = ctypes.c_void_p(ctypes.addressof(argument))  # an array of one pointer
        with self._vendor.current():
            stream = torch.cuda.current_stream(self._index).cuda_stream
            self._vendor.launch(function, geometry, stream, ctypes.addressof(arguments))


class GpuBackend(Backend):
    streams_ahead = True
    wakes_host = False
    timeout = 5.0
    row_cost = 0.02
    prefill_dtype = torch.bfloat16
    longest_by_rows = 64
    longest_chunk = 32768

    def __init__(self, vendor: Vendor, index: int, **limits: Any) -> None:
        """`limits` lower fields of the Card, to run as a lesser card would."""
        self.device = torch.device("cuda", index)
        self._vendor, self.card = vendor, vendor.card.limited(**limits)
        self.layout = getattr(_core.Layout, self.card.vendor.upper())
        self.workers = self.card.multiprocessors

    def describe(self) -> str:
        return f"{self.card.name}, {self.card.architecture}, {self.workers} multiprocessors"

    def attention_splits(self, kv_heads: int) -> int:
        return self.card.attention_splits(kv_heads)

    def synchronize(self) -> None:
        with _device_errors():
            torch.cuda.synchronize(self.device)

    def total_memory(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def arena(self, most_bytes: int) -> StagingArena:
        return StagingArena(self.device)

    def host_words(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.int32, pin_memory=True)

    def prepare(self, shapes: list[_core.Shape], plans: list[torch.Tensor]) -> GpuKernel:
        binary = Binary(self._vendor.compiler, kernel_source(shapes, plans, self.card), self.card.architecture)
        return GpuKernel(self._vendor, binary, self.card, self.device.index)


@contextmanager
def _device_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceError(f"the GPU failed while the kernel ran: {one_line(error)}") from error


def _unload(vendor: Vendor, module: Any) -> None:
    with vendor.current():
        vendor.unload(module)
