"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values."""

from collections.abc import Collection

from transformers import PreTrainedConfig

from monokernel.description import Description
from monokernel.skeleton import QKV, Skeleton


def describe(config: PreTrainedConfig, stored: Collection[str]) -> Description:
    return Skeleton(config, biased=QKV, window=config.sliding_window).describe()
