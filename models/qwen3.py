"""Qwen3: Llama with a norm on each query and key head."""

from collections.abc import Collection

from transformers import PreTrainedConfig

from monokernel.description import Description
from monokernel.skeleton import ATTENTION, Skeleton


def describe(config: PreTrainedConfig, stored: Collection[str]) -> Description:
    return skeleton(config).describe()


def skeleton(config: PreTrainedConfig) -> Skeleton:
    return Skeleton(config, biased=ATTENTION * config.attention_bias, qk_norm=True, window=config.sliding_window)
