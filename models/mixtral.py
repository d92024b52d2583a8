"""Mixtral: Mistral with experts."""

from collections.abc import Collection

from transformers import PreTrainedConfig

from monokernel.description import Description, Layer
from monokernel.skeleton import Skeleton


def describe(config: PreTrainedConfig, stored: Collection[str]) -> Description:
    base = Skeleton(config, window=config.sliding_window)

    def layer(at: str, kind: str) -> Layer:
        block = f"{at}.mlp" if f"{at}.mlp.gate.weight" in stored else f"{at}.block_sparse_moe"
        return base.layer(at, kind, base.experts(block, config.intermediate_size, stored, ("w1", "w3", "w2")))

    return base.describe(layer)
