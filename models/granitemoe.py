"""Granite's mixtures of experts."""

from collections.abc import Collection

from transformers import PreTrainedConfig

from monokernel.description import Description, Layer
from monokernel.skeleton import ATTENTION, Skeleton

from .granite import multipliers

RELEASED = ("router.layer", "input_linear.weight", "output_linear.weight")
RENAMED = ("router", "experts.gate_up_proj", "experts.down_proj")


def describe(config: PreTrainedConfig, stored: Collection[str]) -> Description:
    base = Skeleton(config, biased=ATTENTION * config.attention_bias)

    def layer(at: str, kind: str) -> Layer:
        block = f"{at}.block_sparse_moe"
        router, gate_up, down = (
            f"{block}.{name}" for name in (RENAMED if f"{block}.router.weight" in stored else RELEASED)
        )
        return base.layer(at, kind, base.stacked_experts(router, gate_up, down, config.intermediate_size))

    return base.describe(layer, **multipliers(config))
