"""gpt-oss: biased experts with a clamped activation, attention sinks, and a window in every other layer."""

from collections.abc import Collection
from dataclasses import replace

from transformers import PreTrainedConfig

from monokernel.description import Description, Layer, Vector
from monokernel.errors import UnsupportedModelError
from monokernel.skeleton import ATTENTION, Skeleton


def describe(config: PreTrainedConfig, stored: Collection[str]) -> Description:
    base = Skeleton(
        config, biased=(*ATTENTION * config.attention_bias, "router", "experts"), window=config.sliding_window
    )

    def layer(at: str, kind: str) -> Layer:
        names = (f"{at}.mlp.router", f"{at}.mlp.experts.gate_up_proj", f"{at}.mlp.experts.down_proj")
        experts = base.stacked_experts(*names, config.intermediate_size, transposed=True)
        sinks = Vector(f"{at}.self_attn.sinks", (config.num_attention_heads,))
        plain = base.layer(at, kind, replace(experts, interleaved=True))
        return replace(plain, mixer=replace(base.attention(at, kind), sinks=sinks))

    slope, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    if not limit > 0:
        raise UnsupportedModelError(f"config.json gives swiglu_limit as {limit}; it must be positive")
    return base.describe(layer, gate_slope=slope, gate_limit=limit)
