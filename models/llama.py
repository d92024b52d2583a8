"""Llama."""

from collections.abc import Collection

from transformers import PreTrainedConfig

from monokernel.description import Description
from monokernel.skeleton import ATTENTION, MLP, Skeleton


def describe(config: PreTrainedConfig, stored: Collection[str]) -> Description:
    return Skeleton(config, biased=ATTENTION * config.attention_bias + MLP * config.mlp_bias).describe()
