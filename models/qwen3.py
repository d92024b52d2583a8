"""Qwen3: Llama with a norm on each query and key head."""

from transformers import PreTrainedConfig

from monokernel.description import Description

from .llama import ATTENTION, llama_like


def describe(config: PreTrainedConfig) -> Description:
    return llama_like(config, biased=ATTENTION * config.attention_bias, qk_norm=True, window=config.sliding_window)
