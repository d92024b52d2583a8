"""Chooses the back end for a device name."""

import re
from pathlib import Path

import torch

from monokernel.backends.base import Backend
from monokernel.backends.cpu import CpuBackend
from monokernel.errors import DeviceError


def choose_backend(device: str | torch.device = "auto") -> Backend:
    name = str(device)
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)):
        raise ValueError(f'device must be "auto", "cpu", "cuda" or "cuda:N", not {name!r}')
    if name == "cpu":
        return CpuBackend()
    if not torch.cuda.is_available():
        if name == "auto" and not _hidden_by_pytorch():
            return CpuBackend()
        raise DeviceError(f'PyTorch {torch.__version__} finds no GPU that it can use; device="cpu" works')
    if torch.version.hip:
        raise DeviceError('AMD GPUs are not supported; device="cpu" works')
    index = int(match[1]) if match[1] else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise DeviceError(f"there is no {name}: PyTorch finds {torch.cuda.device_count()} GPUs")
    # PyTorch's CUDA wheels bring cuda-bindings, and its CPU wheels do not.
    from monokernel.backends.cuda import CudaBackend

    return CudaBackend(index)


def _hidden_by_pytorch() -> bool:
    """Whether there is a GPU that only this build of PyTorch, or too old a driver, keeps from being used."""
    if torch.version.cuda:
        return torch.cuda.device_count() > 0  # this asks the management library, which needs no matching driver
    return any(Path("/dev").glob("nvidia[0-9]*"))
