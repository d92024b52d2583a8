"""Qwen3.5, text only: Gated DeltaNet layers among gated attention, and a multi-token head."""

from collections.abc import Collection
from dataclasses import replace

from transformers import PreTrainedConfig

from monokernel.description import DeltaNet, Description, Fusion, Layer, Vector
from monokernel.rope import Rope
from monokernel.skeleton import ATTENTION, Skeleton, text_prefix

VISION = ("model.visual.", "visual.")
# A head of several layers drafts with its first.
LATER_HEAD_LAYERS = tuple(f"mtp.layers.{index}." for index in range(1, 10))


def describe(config: PreTrainedConfig, stored: Collection[str]) -> Description:
    text = config.get_text_config()
    kinds = ("full_attention", "linear_attention")
    base = Skeleton(text, text_prefix(stored), ATTENTION * text.attention_bias, qk_norm=True, layer_types=kinds)

    def layer(at: str, kind: str) -> Layer:
        norms = base.norms(at, "input_layernorm", "post_attention_layernorm")
        mixer = (
            _delta_net(base, f"{at}.linear_attn")
            if kind == "linear_attention"
            else base.attention(at, kind, gated=True)
        )
        if not config.model_type.startswith("qwen3_5_moe"):
            return Layer(norms, mixer, base.feed_forward(f"{at}.mlp", text.intermediate_size))
        experts = base.experts(f"{at}.mlp", text.moe_intermediate_size, stored)
        shared = base.feed_forward(f"{at}.mlp.shared_expert", text.shared_expert_intermediate_size)
        return Layer(norms, mixer, shared, replace(experts, shared_gate=base.linear(f"{at}.mlp.shared_expert_gate", 1)))

    model = base.describe(
        layer,
        implemented={
            "attn_output_gate": (None, True),
            "mlp_only_layers": (None, []),
            "output_gate_type": (None, "swish", "silu"),
        },
        ropes=(Rope.from_config(text, base.head_dim, partial=True),),
        tied=config.tie_word_embeddings or text.tie_word_embeddings,
        gain_offset=1,
        gated_attention=True,
        delta_key_heads=text.linear_num_key_heads,
        delta_heads=text.linear_num_value_heads,
        delta_key_dim=text.linear_key_head_dim,
        delta_value_dim=text.linear_value_head_dim,
        skipped=VISION + LATER_HEAD_LAYERS,
    )
    if "mtp.norm.weight" not in stored:
        return model
    norms = base.norms("mtp", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    head = replace(
        model,
        fusion=Fusion(base.linear("mtp.fc", text.hidden_size, 2 * text.hidden_size), norms),
        layers=(layer("mtp.layers.0", "full_attention"),),
        final_norm=base.norms("mtp", "norm")[0],
    )
    return replace(model, multi_token_head=head)


def _delta_net(base: Skeleton, at: str) -> DeltaNet:
    text = base.config
    heads, values = text.linear_num_value_heads, text.linear_num_value_heads * text.linear_value_head_dim
    channels = 2 * text.linear_num_key_heads * text.linear_key_head_dim + values
    return DeltaNet(
        qkv=base.linear(f"{at}.in_proj_qkv", channels),
        gate=base.linear(f"{at}.in_proj_z", values),
        strength=base.linear(f"{at}.in_proj_b", heads),
        step=base.linear(f"{at}.in_proj_a", heads),
        output=base.linear(f"{at}.out_proj", text.hidden_size, values),
        convolution=Vector(f"{at}.conv1d.weight", (channels, 1, text.linear_conv_kernel_dim)),
        log_rate=Vector(f"{at}.A_log", (heads,)),
        step_bias=Vector(f"{at}.dt_bias", (heads,)),
        norm=Vector(f"{at}.norm.weight", (text.linear_value_head_dim,)),
    )
