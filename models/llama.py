"""Llama, and the skeleton that other families share."""

from collections.abc import Collection

from transformers import PreTrainedConfig

from monokernel.description import Attention, Description, FeedForward, Layer, Linear
from monokernel.errors import UnsupportedModelError
from monokernel.rope import Rope

QKV = ("q_proj", "k_proj", "v_proj")
ATTENTION = (*QKV, "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
LAYER_TYPES = {"full_attention": False, "sliding_attention": True}
# Fields that change what a model computes, with the values that are implemented.
FIXED_FIELDS: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (None, False),
    "is_causal": (None, True),
    "use_bidirectional_attention": (None, False),
    "dual_chunk_attention_config": (None,),
    "attention_chunk_size": (None,),
    "per_layer_config": (None,),
}


def describe(config: PreTrainedConfig) -> Description:
    return llama_like(config, biased=ATTENTION * config.attention_bias + MLP * config.mlp_bias)


def llama_like(
    config: PreTrainedConfig, *, biased: Collection[str] = (), qk_norm: bool = False, window: int | None = None
) -> Description:
    """`biased` names the projections that have a bias. `window` holds in every layer, unless layer_types says which."""
    fields = config.to_dict()
    for field, implemented in FIXED_FIELDS.items():
        if fields.get(field) not in implemented:
            raise UnsupportedModelError(f"{field}={fields[field]!r} in config.json is not implemented")
    layer_types = fields.get("layer_types") or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(layer_types) - LAYER_TYPES.keys():
        raise UnsupportedModelError(f"layer type {unknown.pop()!r} is not implemented")

    def layer(index: int) -> Layer:
        prefix = f"model.layers.{index}"
        query, key, value, output = (Linear(f"{prefix}.self_attn.{name}", name in biased) for name in ATTENTION)
        norms = (f"{prefix}.self_attn.q_norm.weight", f"{prefix}.self_attn.k_norm.weight") if qk_norm else None
        windowed = window is not None and LAYER_TYPES[layer_types[index]]
        gate, up, down = (Linear(f"{prefix}.mlp.{name}", name in biased) for name in MLP)
        return Layer(
            Attention(f"{prefix}.input_layernorm.weight", query, key, value, output, norms, windowed),
            FeedForward(f"{prefix}.post_attention_layernorm.weight", gate, up, down),
        )

    head_dim = fields.get("head_dim") or config.hidden_size // max(config.num_attention_heads, 1)
    rope = Rope.from_config(config, head_dim)
    return Description(
        hidden=config.hidden_size,
        ffn=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocabulary=config.vocab_size,
        max_context=max(config.max_position_embeddings, rope.context),
        window=window,
        norm_epsilon=config.rms_norm_eps,
        rope=rope,
        embedding="model.embed_tokens.weight",
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        final_norm="model.norm.weight",
        head=Linear("lm_head"),
        tied=config.tie_word_embeddings,
    )
