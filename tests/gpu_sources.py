"""The source that the product would compile for a real model on a real card."""

import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from monokernel._core import Format
from monokernel.backends.gpu_source import kernel_source
from monokernel.bench.shapes import SHAPES, shape_config, sized
from monokernel.checkpoint import Checkpoint, describe
from monokernel.plan import make_plan
from monokernel.sharding import shard

PACKED, BF16, FLOAT16, FP8, FP8_BLOCK, INT4, INT4_FINE, FP4, INT8 = (
    1 << value for value in range(len(Format.__members__))
)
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


def need(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {what}")


def need_rocm():
    need(Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib/libhiprtc.so").exists(), "ROCm at ROCM_PATH")


def with_sweep(builds, sweep):
    return [*builds, *(pytest.param(*build, marks=pytest.mark.slow) for build in sweep if build not in builds)]


def source_of(names, card, ranks=1, profiles=False, **fields):
    """A second name is that of a draft model, or `head` for the model's own multi-token head."""
    with patch.dict(SHAPES, REAL_MODELS):
        first, *others = names.split("+")
        model = describe(shape_config(first), ["mtp.norm.weight"])
        drafts = [model.multi_token_head if name == "head" else describe(shape_config(name)) for name in others]
    whole = [Checkpoint(None, None, one, None, {}, None, {}, frozenset()) for one in (model, *drafts)]
    shapes = [shard(one, ranks)[0].description.shape() for one in whole]
    card = replace(card, local_ranks=fields.pop("local_ranks", 1))
    for shape in shapes:
        usual = {"formats": PACKED | FP4 * names.startswith("gpt-oss"), "splits": card.attention_splits(shape.kv_heads)}
        for field, value in (usual | fields).items():
            setattr(shape, field, value)
    target = shapes[0]
    target.screened = bool(target.formats & (PACKED | FLOAT16)) and not target.lane_head
    for draft in shapes[1:]:
        draft.formats, target.keeps_hidden = FP8 | (PACKED | INT8) * draft.fuses, draft.fuses
    plans = [torch.from_numpy(make_plan(shape, card.workers, True)) for shape in shapes]
    return kernel_source(shapes, plans, card, profiles)
