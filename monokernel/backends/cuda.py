"""The NVIDIA back end: compiles the kernel for the model, and launches it cooperatively on PyTorch's stream."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from cuda.bindings import driver

from monokernel import _core
from monokernel.backends.base import Backend, Kernel
from monokernel.backends.nvidia_source import BLOCK_THREADS, CREW_BLOCKS, CREW_THREADS, Card, kernel_source
from monokernel.backends.nvrtc import Cubin, architectures, check, version
from monokernel.errors import DeviceError, one_line

# The share of the datasheet's bandwidth that a plain read reaches.
ATTAINABLE = 0.95


def read_card(index: int) -> Card:
    check(driver.cuInit(0))
    device = check(driver.cuDeviceGet(index))

    def attribute(name: str) -> int:
        return int(
            check(
                driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
            )
        )

    name = torch.cuda.get_device_name(index)
    major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    architecture = f"sm_{major}{minor}"
    if major < 8:
        raise DeviceError(f'{name} is {architecture}, and the kernel needs sm_80 (Ampere) or later; device="cpu" works')
    if architecture not in architectures():
        raise DeviceError(f'{name} is {architecture}, which NVRTC {version()} cannot compile for; device="cpu" works')
    multiprocessors = attribute("MULTIPROCESSOR_COUNT")
    bandwidth = 2 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 * ATTAINABLE
    return Card(
        name=name,
        architecture=architecture,
        multiprocessors=multiprocessors,
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        bulk_copies=major >= 9,
        bytes_per_cycle=max(1, round(bandwidth / attribute("CLOCK_RATE") / multiprocessors) + 1),
    )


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


class CudaRun:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._done = stream.record_event()

    def finished(self) -> bool:
        with _device_errors():
            return bool(self._done.query())

    def join(self) -> None:
        with _device_errors():
            self._done.synchronize()


class CudaKernel(Kernel):
    def __init__(self, cubin: Cubin, card: Card, index: int) -> None:
        self.is_new = not cubin.cached
        self._cubin, self._card, self._index = cubin, card, index
        # PyTorch works in the device's primary context too, and keeps it for the life of the process.
        self._context = check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(index))))
        with _current(self._context):
            module = check(driver.cuModuleLoadData(cubin.code))
            weakref.finalize(self, _unload, self._context, module).atexit = False
            self._step = check(driver.cuModuleGetFunction(module, b"monokernel"))
            self._chore = check(driver.cuModuleGetFunction(module, b"monokernel_chore"))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(driver.cuFuncSetAttribute(self._step, limit, card.shared_bytes))

    def launch(self, launch: _core.Launch) -> CudaRun:
        grid = (self._card.multiprocessors, 1, 1, BLOCK_THREADS, 1, 1, self._card.shared_bytes)
        with self._passing(bytes(launch)) as (stream, arguments):
            check(driver.cuLaunchCooperativeKernel(self._step, *grid, stream, arguments))
        return CudaRun(torch.cuda.current_stream(self._index))

    def chore(self, chore: _core.Chore) -> None:
        grid = (CREW_BLOCKS * self._card.multiprocessors, 1, 1, CREW_THREADS, 1, 1, 0)
        with self._passing(bytes(chore)) as (stream, arguments):
            check(driver.cuLaunchKernel(self._chore, *grid, stream, arguments, 0))

    def approve(self) -> None:
        """Only a kernel that has passed its check is cached."""
        super().approve()
        self._cubin.save()

    @contextmanager
    def _passing(self, record: bytes) -> Iterator[tuple[Any, int]]:
        argument = ctypes.create_string_buffer(record)
        arguments = ctypes.c_void_p(ctypes.addressof(argument))  # an array of one pointer
        with _current(self._context):
            yield driver.CUstream(torch.cuda.current_stream(self._index).cuda_stream), ctypes.addressof(arguments)


class CudaBackend(Backend):
    layout = _core.Layout.NVIDIA
    streams_ahead = True
    wakes_host = False
    timeout = 5.0
    row_cost = 0.02
    prefill_dtype = torch.bfloat16
    longest_by_rows = 64
    longest_chunk = 32768

    def __init__(self, index: int, **limits: Any) -> None:
        """`limits` replaces fields of the Card, to run as a lesser card would."""
        self.device = torch.device("cuda", index)
        self.card = replace(read_card(index), **limits)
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

    def prepare(self, shapes: list[_core.Shape], plans: list[torch.Tensor]) -> CudaKernel:
        cubin = Cubin(kernel_source(shapes, plans, self.card), self.card.architecture)
        return CudaKernel(cubin, self.card, self.device.index)


@contextmanager
def _current(context: Any) -> Iterator[None]:
    check(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@contextmanager
def _device_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceError(f"the GPU failed while the kernel ran: {one_line(error)}") from error


def _unload(context: Any, module: Any) -> None:
    with _current(context):
        driver.cuModuleUnload(module)
