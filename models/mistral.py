"""Mistral: Llama with an optional sliding window."""

from transformers import PreTrainedConfig

from monokernel.description import Description

from .llama import llama_like


def describe(config: PreTrainedConfig) -> Description:
    return llama_like(config, window=config.sliding_window)
