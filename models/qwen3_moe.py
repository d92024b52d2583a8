"""Qwen3's mixtures of experts."""

from collections.abc import Collection

from transformers import PreTrainedConfig

from monokernel.description import Description

from .qwen3 import skeleton


def describe(config: PreTrainedConfig, stored: Collection[str]) -> Description:
    base = skeleton(config)
    return base.describe(
        lambda at, kind: base.layer(at, kind, base.experts(f"{at}.mlp", config.moe_intermediate_size, stored)),
        implemented={"decoder_sparse_step": (1,), "mlp_only_layers": (None, [])},
        renormalises=config.norm_topk_prob,
    )
