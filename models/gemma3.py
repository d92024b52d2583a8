"""Gemma 3, text only: norms after each block too, GELU, and windowed layers with a RoPE of their own."""

from collections.abc import Collection
from dataclasses import replace

from transformers import PreTrainedConfig

from monokernel.description import Description, Layer
from monokernel.rope import Rope
from monokernel.skeleton import ATTENTION, Skeleton, text_prefix

VISION = ("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector.")
IMPLEMENTED = {
    "hidden_act": (None, "gelu_pytorch_tanh"),
    "hidden_activation": ("gelu_pytorch_tanh",),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
}


def describe(config: PreTrainedConfig, stored: Collection[str]) -> Description:
    text, prefix = config.get_text_config(), text_prefix(stored)
    base = Skeleton(text, prefix, ATTENTION * text.attention_bias, qk_norm=True, window=text.sliding_window)

    def layer(at: str, kind: str) -> Layer:
        return replace(
            base.layer(at, kind),
            norms=base.norms(at, "input_layernorm", "pre_feedforward_layernorm"),
            post_norms=base.norms(at, "post_attention_layernorm", "post_feedforward_layernorm"),
        )

    return base.describe(
        layer,
        implemented=IMPLEMENTED,
        ropes=tuple(Rope.from_config(text, base.head_dim, kind) for kind in ("full_attention", "sliding_attention")),
        head=base.linear("language_model.lm_head" if prefix == "language_model.model" else "lm_head", text.vocab_size),
        tied=config.tie_word_embeddings is not False,
        query_scale=text.query_pre_attn_scalar**-0.5,
        embedding_scale=text.hidden_size**0.5,
        gain_offset=1,
        gelu=True,
        skipped=VISION,
    )
