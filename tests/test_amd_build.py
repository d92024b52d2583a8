"""The AMD kernel's code, from clang and from the product's own compile path. Neither needs a GPU."""

import re
import shutil
import subprocess

import pytest
from emulator import CARDS, ROOT
from gpu_sources import (
    BF16,
    FLOAT16,
    FP8,
    FP8_BLOCK,
    INT4,
    INT4_FINE,
    PACKED,
    REAL_MODELS,
    need,
    need_rocm,
    source_of,
    with_sweep,
)

from monokernel import DeviceError
from monokernel.bench.shapes import SHAPES

amd = pytest.importorskip("monokernel.backends.amd")

CLANG = "clang++-22 -x hip --offload-device-only --no-gpu-bundle-output -nogpulib -nogpuinc -mcode-object-version=5"
TARGETS = list(amd.TARGETS)
# Between them they have both targets, and every format and kind of layer.
BUILDS = [
    ("qwen3-0.6b", "gfx942", {"formats": INT4 | FLOAT16}),
    ("qwen3-0.6b", "gfx950", {"formats": FP8 | INT4_FINE, "shuffled": True, "fp8_cache": True, "profiles": True}),
    ("llama-1b", "gfx950", {"formats": BF16 | FP8_BLOCK}),
    ("gpt-oss-20b", "gfx942", {}),
    ("qwen3.5-27b", "gfx950", {}),
]
SWEEP = [
    *((name, target, {}) for name in SHAPES | REAL_MODELS for target in TARGETS),
    *((names, "gfx942", {}) for names in ("llama-8b+llama-1b", "qwen3.5-27b+head")),
    ("llama-8b", "gfx942", {"formats": PACKED | INT4}),
    ("llama-8b", "gfx942", {"ranks": 8}),
    ("llama-8b", "gfx950", {"formats": INT4_FINE, "shuffled": True}),
    ("dense-2b", "gfx942", {"formats": BF16 | FP8_BLOCK}),
]


@pytest.mark.parametrize(("names", "target", "fields"), with_sweep(BUILDS, SWEEP), ids=str)
def test_the_code(names, target, fields):
    need(shutil.which("clang++-22"), "clang++-22")
    command = [
        *CLANG.split(),
        *amd.FLAGS,
        f"--offload-arch={target}",
        f"-I{ROOT / 'csrc'}",
        "-g1",
        "-S",
        "-o",
        "-",
        "-",
    ]
    built = subprocess.run(command, input=source_of(names, CARDS[target], **fields), text=True, capture_output=True)
    assert (built.returncode, built.stderr) == (0, "")

    def sizes(name):
        return [int(size) for size in re.findall(rf"\.{name}: +(\d+)", built.stdout)]

    assert sizes("private_segment_fixed_size") == [0, 0]  # the step and the chores
    assert 0 < max(sizes("group_segment_fixed_size")) <= CARDS[target].shared_bytes
    assert sizes("wavefront_size") == [64, 64]
    step = built.stdout.partition("\nmonokernel:")[2].partition(".Lfunc_end")[0]
    for instruction in (
        r"v_mfma_f32_16x16x16_b?f16",
        r"global_load_dwordx4 .* nt$",
        r"_dpp ",
        r"global_load_dwordx2 .* sc1$",
    ):
        assert re.search(instruction, step, re.MULTILINE), instruction
    # No exchange writes L2 back or invalidates it.
    origins = [part.partition("\n")[0] for part in step.split("\t.loc") if re.search("buffer_(wbl2|inv)", part)]
    assert origins
    assert [origin for origin in origins if "vote.h" not in origin] == []


def test_hiprtc():
    need_rocm()
    code, log = amd.HIPRTC.compile(source_of("llama-1b", CARDS["gfx942"]), "gfx942")
    assert (code[:4], log) == (b"\x7fELF", "")
    assert b"monokernel_chore" in code
    assert code.count(b".private_segment_fixed_size\x00") == 2  # a key, and a value of zero, in MessagePack
    with pytest.raises(DeviceError, match="undeclared"):
        amd.HIPRTC.compile("int x = nothing;", "gfx942")
