"""The NVIDIA kernel through the product's own compile path. This needs NVRTC, and no GPU."""

import re

import pytest
import torch
from emulator import H100

from monokernel import DeviceError
from monokernel._core import Format
from monokernel.backends import nvrtc
from monokernel.backends.nvidia_source import kernel_source
from monokernel.bench.shapes import SHAPES, shape_config
from monokernel.checkpoint import describe
from monokernel.plan import make_plan

PACKED, BF16, FLOAT16 = (1 << format.value for format in (Format.PACKED, Format.BF16, Format.FLOAT16))
REAL_MODELS = {
    "smollm2-135m": ("llama", 576, 1536, 9, 3, 64, 30, 49152, True),
    "qwen2.5-7b": ("qwen2", 3584, 18944, 28, 4, 128, 28, 152064, False),
    "qwen3-14b": ("qwen3", 5120, 17408, 40, 8, 128, 40, 151936, False),
    "llama-70b": ("llama", 8192, 28672, 64, 8, 128, 80, 128256, False),
}
TRIVIAL = 'extern "C" __global__ void monokernel(int* out) { *out = %d; }'


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        *((name, PACKED) for name in SHAPES | REAL_MODELS),
        *(("llama-8b", other) for other in (BF16, FLOAT16, PACKED | BF16)),
    ],
)
def test_no_spills(name, formats, monkeypatch):
    monkeypatch.setitem(SHAPES, name, (SHAPES | REAL_MODELS)[name])
    shape = describe(shape_config(name)).shape()
    shape.formats = formats
    source = kernel_source(shape, torch.from_numpy(make_plan(shape, H100.multiprocessors, True)), H100)
    _, log = nvrtc.compile_source(source, H100.architecture, ["--ptxas-options=-v"])
    assert "warning" not in log
    # One function, so nothing was left as a call.
    assert re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log) == [("0", "0")]


def test_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compiled, compile_source = [], nvrtc.compile_source
    monkeypatch.setattr(nvrtc, "compile_source", lambda *given: compiled.append(given) or compile_source(*given))
    cubin = nvrtc.cached_cubin(TRIVIAL % 1, "sm_90")
    assert cubin.startswith(b"\x7fELF")
    assert (nvrtc.cached_cubin(TRIVIAL % 1, "sm_90"), len(compiled)) == (cubin, 1)

    (entry,) = (tmp_path / "monokernel").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert (nvrtc.cached_cubin(TRIVIAL % 1, "sm_90"), len(compiled)) == (cubin, 2)

    nvrtc.cached_cubin(TRIVIAL % 2, "sm_90")
    nvrtc.cached_cubin(TRIVIAL % 1, "sm_80")
    headers = nvrtc.headers()
    monkeypatch.setattr(nvrtc, "headers", lambda: headers | {"kernel/step.h": b"// changed"})
    nvrtc.cached_cubin(TRIVIAL % 1, "sm_90")
    assert len(compiled) == 5


def test_a_compile_error_has_the_log():
    with pytest.raises(DeviceError, match="undefined"):
        nvrtc.compile_source("int x = nothing;", "sm_90")
