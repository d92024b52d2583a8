"""Compiles CUDA source with NVRTC, which needs no GPU, driver or toolkit, and caches the result."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from monokernel.errors import DeviceError

logger = logging.getLogger("monokernel")

# --fmad=false: the kernel fuses a multiply and an add only where it says so.
FLAGS = ("-std=c++20", "-default-device", "--fmad=false")


def check(result: tuple[Any, ...]) -> Any:
    """Unwraps the (status, value) that every cuda-bindings call returns."""
    status, *values = result
    if status:
        raise DeviceError(f"CUDA failed with {status.name}")
    return values[0] if len(values) == 1 else values


def version() -> str:
    return ".".join(map(str, check(nvrtc.nvrtcVersion())))


def architectures() -> list[str]:
    return [f"sm_{number}" for number in check(nvrtc.nvrtcGetSupportedArchs())]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monokernel"


def headers() -> dict[str, bytes]:
    root = Path(str(resources.files("monokernel.csrc")))
    paths = sorted([*root.glob("kernel/*.h"), *root.glob("platform/nvidia/*.h")])
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def compile_source(source: str, architecture: str, extra_flags: Sequence[str] = ()) -> tuple[bytes, str]:
    """Returns the cubin and the compiler's log."""
    files = headers()
    names = [name.encode() for name in files]
    program = check(nvrtc.nvrtcCreateProgram(source.encode(), b"monokernel.cu", len(files), [*files.values()], names))
    try:
        flags = [flag.encode() for flag in (*FLAGS, f"-arch={architecture}", *extra_flags)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        raw_log = bytearray(check(nvrtc.nvrtcGetProgramLogSize(program)))
        check(nvrtc.nvrtcGetProgramLog(program, raw_log))
        log = raw_log.rstrip(b"\0").decode()
        if status:
            raise DeviceError(f"NVRTC {version()} could not compile the kernel for {architecture}:\n{log}")
        cubin = bytearray(check(nvrtc.nvrtcGetCUBINSize(program)))
        check(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Cubin:
    """Compiled code, from the cache if it is there. A cache entry starts with its hash, so a damaged one is not run."""

    def __init__(self, source: str, architecture: str) -> None:
        key = hashlib.sha256(repr((version(), FLAGS, architecture, source, headers())).encode()).hexdigest()
        self._path = cache_folder() / f"{key}.kernel"
        try:
            entry = self._path.read_bytes()
        except OSError:
            entry = b""
        self.cached = entry[:32] == hashlib.sha256(entry[32:]).digest()
        self.code = entry[32:] if self.cached else compile_source(source, architecture)[0]

    def save(self) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as draft:
                draft.write(hashlib.sha256(self.code).digest() + self.code)
            Path(draft.name).replace(self._path)
        except OSError as error:
            logger.warning("The kernel will be compiled again next time, because it could not be cached: %s", error)
