"""Mistral: Llama with an optional sliding window."""

from collections.abc import Collection

from transformers import PreTrainedConfig

from monokernel.description import Description
from monokernel.skeleton import Skeleton


def describe(config: PreTrainedConfig, stored: Collection[str]) -> Description:
    return Skeleton(config, window=config.sliding_window).describe()
