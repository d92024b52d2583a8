"""`monokernel info`: the toolchain, the devices, and what load() would choose."""

import platform
from importlib.metadata import version

import torch

from monokernel import _core
from monokernel.backends import choose_backend, vendor_class
from monokernel.backends.compiler import cache_folder
from monokernel.checkpoint import families
from monokernel.errors import DeviceError
from monokernel.memory import gigabytes


def report() -> str:
    lines = {name: version(name) for name in ("monokernel", "torch", "transformers")}
    lines["python"] = f"{platform.python_version()} on {platform.machine()}"
    lines["families"] = ", ".join(families())
    lines["CPU kernels"] = ", ".join(_core.cpu_targets())
    lines["GPU compiler"] = _compiler()
    for device in ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]:
        lines[device] = _describe(device)
    try:
        chosen = choose_backend("auto").device
        lines["auto"] = f"{chosen}, because " + (
            "no GPU was found" if chosen.type == "cpu" else "it is a supported GPU"
        )
    except DeviceError as error:
        lines["auto"] = f"fails: {error}"
    return "\n".join(f"{name:<14}{value}" for name, value in lines.items())


def _describe(device: str) -> str:
    try:
        backend = choose_backend(device)
    except DeviceError as error:
        return str(error)
    return f"{backend.describe()}, {gigabytes(backend.free_memory())} free"


def _compiler() -> str:
    try:
        return f"{vendor_class().compiler.describe()}, caching in {cache_folder()}"
    except (ImportError, RuntimeError):  # the bindings, or the library behind them
        return "none; PyTorch's CUDA wheels bring NVRTC, and AMD needs monokernel[rocm]"
