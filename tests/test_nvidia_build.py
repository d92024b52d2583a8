"""The NVIDIA kernel through the product's own compile path. This needs NVRTC, and no GPU."""

import re
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from emulator import CARDS

from monokernel import DeviceError
from monokernel._core import Format
from monokernel.backends import nvrtc
from monokernel.backends.nvidia_source import AMPERE, kernel_source
from monokernel.backends.nvrtc import Cubin
from monokernel.bench.shapes import SHAPES, shape_config, sized
from monokernel.checkpoint import describe, open_checkpoint
from monokernel.plan import make_plan

PACKED, BF16, FLOAT16, FP8, FP8_BLOCK, INT4, INT4_FINE, FP4 = (1 << value for value in range(len(Format.__members__)))
REAL_MODELS = {
    "smollm2-135m": sized("llama", 576, 1536, 9, 3, 64, 30, 49152, True),
    "qwen2.5-7b": sized("qwen2", 3584, 18944, 28, 4, 128, 28, 152064, False),
    "qwen3-14b": sized("qwen3", 5120, 17408, 40, 8, 128, 40, 151936, False),
    "llama-70b": sized("llama", 8192, 28672, 64, 8, 128, 80, 128256, False),
    "mixtral-8x7b": sized("mixtral", 4096, 14336, 32, 8, 128, 32, 32000, False),
    "granite-1b-a400m": sized(
        "granitemoe", 1024, 512, 16, 8, 64, 24, 49155, True, num_local_experts=32, num_experts_per_tok=8
    ),
    "gemma3-4b": sized("gemma3_text", 2560, 10240, 8, 4, 256, 34, 262208, True),
    "qwen3.5-35b-a3b": sized("qwen3_5_moe_text", 2048, 512, 16, 2, 256, 40, 248320, False),
}
TRIVIAL = 'extern "C" __global__ void monokernel(int* out) { *out = %d; }'


BUILDS = [
    *((name, "sm_90", {}) for name in SHAPES | REAL_MODELS if name != "gpt-oss-120b"),  # only its counts differ
    *((name, target, {}) for name in ("llama-1b", "llama-8b") for target in CARDS if target != "sm_90"),
    *(("llama-8b", "sm_90", {"formats": formats}) for formats in (BF16, FLOAT16, PACKED | BF16)),
    *((name, "sm_90", {"fp8_cache": True}) for name in ("llama-1b", "qwen3-1.7b")),
    ("llama-8b", "sm_86", {"formats": BF16}),
    *(("llama-8b", "sm_90", {"formats": PACKED | formats}) for formats in (FP8, FP8_BLOCK, INT4, INT4_FINE, FP4)),
    ("qwen3-0.6b", "sm_90", {"formats": INT4}),
    ("qwen3-14b", "sm_89", {"formats": INT4 | FLOAT16, "shuffled": True}),
    ("qwen3.5-27b+head", "sm_86", {"formats": PACKED | INT4}),
    ("gpt-oss-20b", "sm_120", {}),
    # With a draft model.
    ("llama-8b+llama-1b", "sm_90", {}),
    ("qwen3-14b+qwen3-0.6b", "sm_86", {}),
]


def source_of(names, card, **fields):
    """A second name is that of a draft model, or `head` for the model's own multi-token head."""
    with patch.dict(SHAPES, REAL_MODELS):
        first, *others = names.split("+")
        model = describe(shape_config(first), ["mtp.norm.weight"])
        drafts = [model.multi_token_head if name == "head" else describe(shape_config(name)) for name in others]
    shapes = [one.shape() for one in (model, *drafts)]
    for shape in shapes:
        usual = {"formats": PACKED | FP4 * names.startswith("gpt-oss"), "splits": card.attention_splits(shape.kv_heads)}
        for field, value in (usual | fields).items():
            setattr(shape, field, value)
    for draft in shapes[1:]:
        draft.formats, shapes[0].keeps_hidden = FP8 | PACKED * draft.fuses, draft.fuses
    plans = [torch.from_numpy(make_plan(shape, card.multiprocessors, True)) for shape in shapes]
    return kernel_source(shapes, plans, card)


@pytest.mark.parametrize(("names", "target", "fields"), BUILDS, ids=str)
def test_no_spills(names, target, fields):
    source = source_of(names, CARDS[target], **fields)
    _, log = nvrtc.compile_source(source, target, ["--ptxas-options=-v"])
    assert "warning" not in log
    # The step and the chores, and nothing that was left as a call.
    assert re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log) == [("0", "0")] * 2


@pytest.mark.parametrize("case", ["mistral", "qwen2", "wide-ffn"])
def test_awkward_shapes_compile_as_a_lesser_card(case_folder, case):
    shape, card = open_checkpoint(case_folder(case)).description.shape(), replace(CARDS["sm_90"], **AMPERE)
    shape.formats, shape.splits = PACKED | FLOAT16, card.attention_splits(shape.kv_heads)
    source = kernel_source([shape], [torch.from_numpy(make_plan(shape, card.multiprocessors, True))], card)
    assert nvrtc.compile_source(source, card.architecture)[1] == ""


def test_an_empty_log_is_not_written_over_a_shared_object():
    nvrtc.compile_source(TRIVIAL % 1, "sm_90")
    assert bytes([32])[0] == 32


def test_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = Cubin(TRIVIAL % 1, "sm_90")
    assert first.code.startswith(b"\x7fELF")
    assert not Cubin(TRIVIAL % 1, "sm_90").cached
    first.save()
    again = Cubin(TRIVIAL % 1, "sm_90")
    assert (again.cached, again.code) == (True, first.code)

    assert not Cubin(TRIVIAL % 2, "sm_90").cached
    assert not Cubin(TRIVIAL % 1, "sm_80").cached
    with monkeypatch.context() as patch:
        headers = nvrtc.headers()
        patch.setattr(nvrtc, "headers", lambda: headers | {"kernel/step.h": b"// changed"})
        assert not Cubin(TRIVIAL % 1, "sm_90").cached

    (entry,) = (tmp_path / "monokernel").iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    damaged = Cubin(TRIVIAL % 1, "sm_90")
    assert (damaged.cached, damaged.code) == (False, first.code)


def test_a_compile_error_has_the_log():
    with pytest.raises(DeviceError, match="undefined"):
        nvrtc.compile_source("int x = nothing;", "sm_90")
