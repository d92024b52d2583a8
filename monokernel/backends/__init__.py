"""Chooses the back end for a device name."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from monokernel.backends.base import Backend
from monokernel.backends.cpu import CpuBackend
from monokernel.backends.gpu import GpuBackend
from monokernel.errors import DeviceError

if TYPE_CHECKING:
    from monokernel.backends.amd import Amd
    from monokernel.backends.nvidia import Nvidia


def choose_backend(device: str | torch.device = "auto", **limits: Any) -> Backend:
    """`limits` make a GPU run as a lesser card would."""
    name = str(device)
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)):
        raise ValueError(f'device must be "auto", "cpu", "cuda" or "cuda:N", not {name!r}')
    if name == "cpu":
        return CpuBackend()
    if not torch.cuda.is_available():
        if name == "auto" and not _hidden_by_pytorch():
            return CpuBackend()
        raise DeviceError(f'PyTorch {torch.__version__} finds no GPU that it can use; device="cpu" works')
    index = int(match[1]) if match[1] else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise DeviceError(f"there is no {name}: PyTorch finds {torch.cuda.device_count()} GPUs")
    return GpuBackend(vendor_class()(index), index, **limits)


def vendor_class() -> type["Amd"] | type["Nvidia"]:
    """That of PyTorch's build. The bindings are imported only now, since a CPU needs neither."""
    if not torch.version.hip:
        from monokernel.backends.nvidia import Nvidia

        return Nvidia
    try:
        from monokernel.backends.amd import Amd, open_libraries
    except ImportError as error:
        raise DeviceError('an AMD GPU needs `pip install "monokernel[rocm]"`; device="cpu" works') from error
    open_libraries()
    return Amd


def _hidden_by_pytorch() -> bool:
    """Whether there is a GPU that only this build of PyTorch, or too old a driver, keeps from being used."""
    if torch.version.cuda:
        return torch.cuda.device_count() > 0  # this asks the management library, which needs no matching driver
    return any(Path("/dev").glob("nvidia[0-9]*"))
