"""Qwen2 and Qwen2.5: Llama with biased queries, keys and values."""

from transformers import PreTrainedConfig

from monokernel.description import Description

from .llama import QKV, llama_like


def describe(config: PreTrainedConfig) -> Description:
    return llama_like(config, biased=QKV, window=config.sliding_window)
