"""AMD's HIP runtime and hiprtc, through hip-python."""

import os
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from hip import hip, hiprtc

from monokernel.backends.compiler import Compiler, check
from monokernel.backends.gpu import Geometry, Vendor
from monokernel.backends.gpu_source import Card
from monokernel.errors import DeviceError

# Bytes of LDS, and compute units on a chiplet.
TARGETS = {"gfx942": (64 * 1024, 38), "gfx950": (160 * 1024, 32)}
# -ffp-contract=off: the kernel fuses a multiply and an add only where it says so.
FLAGS = ("-std=c++20", "-O3", "-ffp-contract=off", "-Wno-parentheses")
HIPRTC = Compiler(
    "hiprtc",
    hiprtc,
    "amd",
    FLAGS,
    "--offload-arch",
    "Code",
    lambda program: hiprtc.hiprtcDestroyProgram(program.createRef()),
)


@cache
def open_libraries() -> None:
    """PyTorch's wheels bring a runtime of their own, and its streams mean nothing to another copy."""
    bundle, before = Path(torch.__file__).parent, os.environ.copy()
    if (bundle / "lib/libamdhip64.so").exists():
        os.environ["ROCM_PATH"] = str(bundle)  # hip-python reads it at each library's first call
    try:
        hip.hipRuntimeGetVersion()
        HIPRTC.describe()
    except RuntimeError as error:
        raise DeviceError(f'hip-python cannot open ROCm: {error}; set ROCM_PATH, or use device="cpu"') from error
    finally:
        os.environ.pop("ROCM_PATH", None)
        os.environ.update(before)


class Amd(Vendor):
    compiler = HIPRTC

    def __init__(self, index: int) -> None:
        self._index, properties = index, torch.cuda.get_device_properties(index)
        architecture, units = properties.gcnArchName.partition(":")[0], properties.multi_processor_count
        if architecture not in TARGETS:
            raise DeviceError(
                f'{properties.name} is {architecture}, and the kernel needs {" or ".join(TARGETS)}; device="cpu" works'
            )
        lds_bytes, chiplet_units = TARGETS[architecture]
        self.card = Card(properties.name, architecture, units, lds_bytes, chiplets=max(units // chiplet_units, 1))

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._index)

    def load(self, code: bytes) -> Any:
        return check(hip.hipModuleLoadData(code))

    def unload(self, module: Any) -> None:
        hip.hipModuleUnload(module)

    def function(self, module: Any, name: bytes, shared_bytes: int) -> Any:
        return check(hip.hipModuleGetFunction(module, name))

    def launch(self, function: Any, geometry: Geometry, stream: int, arguments: int) -> None:
        common = (function, *geometry.dimensions(), 0, stream, arguments)  # the code itself reserves its LDS
        check(
            hip.hipModuleLaunchCooperativeKernel(*common)
            if geometry.cooperative
            else hip.hipModuleLaunchKernel(*common, None)
        )
