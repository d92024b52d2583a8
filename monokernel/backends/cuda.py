"""The NVIDIA back end: compiles the kernel for the model, and launches it cooperatively on PyTorch's stream."""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

from monokernel import _core
from monokernel.backends.base import Backend, Launcher
from monokernel.backends.nvidia_source import BLOCK_THREADS, Card, kernel_source
from monokernel.backends.nvrtc import cached_cubin, check
from monokernel.errors import DeviceError, one_line

CAPABILITIES = [(9, 0)]
# The share of the datasheet's bandwidth that a plain read reaches.
ATTAINABLE = 0.95


def read_card(index: int) -> Card:
    check(driver.cuInit(0))
    device = check(driver.cuDeviceGet(index))

    def attribute(name: str) -> int:
        return int(check(driver.cuDeviceGetAttribute(driver.CUdevice_attribute[f"CU_DEVICE_ATTRIBUTE_{name}"], device)))

    name = torch.cuda.get_device_name(index)
    major, minor = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    if (major, minor) not in CAPABILITIES:
        supported = ", ".join(f"sm_{a}{b}" for a, b in CAPABILITIES)
        raise DeviceError(f'{name} is sm_{major}{minor}, and the kernel runs on {supported}; device="cpu" works')
    multiprocessors = attribute("MULTIPROCESSOR_COUNT")
    bandwidth = 2 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 * ATTAINABLE
    return Card(
        name=name,
        architecture=f"sm_{major}{minor}",
        multiprocessors=multiprocessors,
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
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


class CudaKernel:
    def __init__(self, cubin: bytes, card: Card, index: int) -> None:
        self._card, self._index = card, index
        # PyTorch works in the device's primary context too, and keeps it for the life of the process.
        self._context = check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(index))))
        with _current(self._context):
            module = check(driver.cuModuleLoadData(cubin))
            weakref.finalize(self, _unload, self._context, module).atexit = False
            self._function = check(driver.cuModuleGetFunction(module, b"monokernel"))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(driver.cuFuncSetAttribute(self._function, limit, card.shared_bytes))

    def __call__(self, launch: _core.Launch) -> CudaRun:
        argument = ctypes.create_string_buffer(bytes(launch))
        arguments = ctypes.c_void_p(ctypes.addressof(argument))  # an array of one pointer
        stream = torch.cuda.current_stream(self._index)
        grid, block = (self._card.multiprocessors, 1, 1), (BLOCK_THREADS, 1, 1)
        with _current(self._context):
            check(
                driver.cuLaunchCooperativeKernel(
                    self._function,
                    *grid,
                    *block,
                    self._card.shared_bytes,
                    driver.CUstream(stream.cuda_stream),
                    ctypes.addressof(arguments),
                )
            )
        return CudaRun(stream)


class CudaBackend(Backend):
    layout = _core.Layout.NVIDIA
    streams_ahead = True
    wakes_host = False
    timeout = 5.0

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        self.card = read_card(index)
        self.workers = self.card.multiprocessors

    def describe(self) -> str:
        return f"{self.card.name}, {self.card.architecture}, {self.workers} multiprocessors"

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def arena(self, most_bytes: int) -> StagingArena:
        return StagingArena(self.device)

    def host_words(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.int32, pin_memory=True)

    def prepare(self, shape: _core.Shape, plan: torch.Tensor) -> Launcher:
        cubin = cached_cubin(kernel_source(shape, plan, self.card), self.card.architecture)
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
