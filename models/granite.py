"""Granite: Llama with four multipliers."""

from collections.abc import Collection
from typing import Any

from transformers import PreTrainedConfig

from monokernel.description import Description
from monokernel.errors import UnsupportedModelError
from monokernel.skeleton import ATTENTION, MLP, Skeleton


def describe(config: PreTrainedConfig, stored: Collection[str]) -> Description:
    return Skeleton(config, biased=ATTENTION * config.attention_bias + MLP * config.mlp_bias).describe(
        **multipliers(config)
    )


def multipliers(config: PreTrainedConfig) -> dict[str, Any]:
    for name in ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"):
        if not (getattr(config, name) or 0) > 0:
            raise UnsupportedModelError(f"config.json gives {name} as {getattr(config, name)}; it must be positive")
    return {
        "query_scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": 1 / config.logits_scaling,
    }
