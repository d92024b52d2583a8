"""The sizes and tensor names that most families share with Llama. A file in models/ says where it differs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from monokernel.description import Attention, Description, Experts, FeedForward, Layer, Linear, Stack, Vector
from monokernel.errors import UnsupportedModelError
from monokernel.rope import Rope

QKV = ("q_proj", "k_proj", "v_proj")
ATTENTION = (*QKV, "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")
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


@dataclass(frozen=True)
class Skeleton:
    config: PreTrainedConfig
    prefix: str = "model"
    biased: Collection[str] = ()  # the projections that have a bias
    qk_norm: bool = False
    window: int | None = None  # in every layer, unless layer_types says which
    layer_types: Collection[str] = ("full_attention", "sliding_attention")

    @property
    def head_dim(self) -> int:
        config = self.config
        return int(getattr(config, "head_dim", None) or config.hidden_size // max(config.num_attention_heads, 1))

    def require(self, **implemented: tuple[object, ...]) -> None:
        """Refuses any other value of these fields, or of FIXED_FIELDS."""
        fields = self.config.to_dict()
        for field, values in (FIXED_FIELDS | implemented).items():
            if fields.get(field) not in values:
                raise UnsupportedModelError(f"{field}={fields.get(field)!r} in config.json is not implemented")

    def linear(self, module: str, outputs: int, inputs: int | None = None) -> Linear:
        biased = module.rpartition(".")[2] in self.biased
        return Linear(module, outputs, self.config.hidden_size if inputs is None else inputs, biased)

    def norms(self, at: str, *names: str) -> tuple[Vector, ...]:
        return tuple(Vector(f"{at}.{name}.weight", (self.config.hidden_size,)) for name in names)

    def attention(self, at: str, kind: str, gated: bool = False) -> Attention:
        config, at = self.config, f"{at}.self_attn"
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        return Attention(
            self.linear(f"{at}.q_proj", queries * (1 + gated)),
            self.linear(f"{at}.k_proj", keys),
            self.linear(f"{at}.v_proj", keys),
            self.linear(f"{at}.o_proj", config.hidden_size, queries),
            tuple(Vector(f"{at}.{name}.weight", (self.head_dim,)) for name in ("q_norm", "k_norm") * self.qk_norm),
            windowed=self.window is not None and kind == "sliding_attention",
        )

    def feed_forward(self, at: str, width: int, names: tuple[str, str, str] = MLP) -> FeedForward:
        gate, up, down = (f"{at}.{name}" for name in names)
        return FeedForward(
            self.linear(gate, width), self.linear(up, width), self.linear(down, self.config.hidden_size, width)
        )

    def stacked_experts(self, router: str, gate_up: str, down: str, width: int, transposed: bool = False) -> Experts:
        count, hidden, biased = self.expert_count, self.config.hidden_size, "experts" in self.biased
        return Experts(
            self.linear(router, count),
            (Stack(gate_up, count * 2 * width, hidden, biased, count, transposed),),
            (Stack(down, count * hidden, width, biased, count, transposed),),
        )

    def experts(self, at: str, width: int, stored: Collection[str], names: tuple[str, str, str] = MLP) -> Experts:
        """A module for each expert, unless the checkpoint has them stacked."""
        if (gate_up := f"{at}.experts.gate_up_proj") in stored:
            return self.stacked_experts(f"{at}.gate", gate_up, f"{at}.experts.down_proj", width)
        each = [self.feed_forward(f"{at}.experts.{index}", width, names) for index in range(self.expert_count)]
        return Experts(
            self.linear(f"{at}.gate", self.expert_count),
            tuple(part for one in each for part in (one.gate, one.up)),
            tuple(one.down for one in each),
        )

    @property
    def expert_count(self) -> int:
        return int(getattr(self.config, "num_experts", None) or getattr(self.config, "num_local_experts", None) or 0)

    def layer(self, at: str, kind: str, experts: Experts | None = None) -> Layer:
        dense = None if experts else self.feed_forward(f"{at}.mlp", self.config.intermediate_size)
        return Layer(
            self.norms(at, "input_layernorm", "post_attention_layernorm"), self.attention(at, kind), dense, experts
        )

    def describe(self, layer: Callable[[str, str], Layer] | None = None, **changes: Any) -> Description:
        """`layer` takes a layer's prefix and its type. `changes` are fields of the Description."""
        config = self.config
        self.require(**changes.pop("implemented", {}))
        kinds = config.to_dict().get("layer_types") or ["sliding_attention"] * config.num_hidden_layers
        if unknown := set(kinds) - set(self.layer_types):
            raise UnsupportedModelError(f"layer type {unknown.pop()!r} is not implemented")
        layers = tuple(
            (layer or self.layer)(f"{self.prefix}.layers.{i}", kinds[i]) for i in range(config.num_hidden_layers)
        )
        ropes = changes.pop("ropes", None) or (Rope.from_config(config, self.head_dim),)
        fields = {
            "hidden": config.hidden_size,
            "heads": config.num_attention_heads,
            "kv_heads": config.num_key_value_heads,
            "head_dim": self.head_dim,
            "vocabulary": config.vocab_size,
            "max_context": max(config.max_position_embeddings, ropes[0].context),
            "window": self.window,
            "norm_epsilon": config.rms_norm_eps,
            "query_scale": max(self.head_dim, 1) ** -0.5,
            "ropes": ropes,
            "embedding": f"{self.prefix}.embed_tokens.weight",
            "layers": layers,
            "final_norm": self.norms(self.prefix, "norm")[0],
            "head": self.linear("lm_head", config.vocab_size),
            "tied": config.tie_word_embeddings,
        }
        if any(one.experts for one in layers):
            fields |= {"experts": self.expert_count, "picks": config.num_experts_per_tok}
        return Description(**fields | changes)


def text_prefix(stored: Collection[str]) -> str:
    """Where the language model is. A checkpoint that also takes images has it further in."""
    nested = ("model.language_model", "language_model.model")
    return next((prefix for prefix in nested if f"{prefix}.norm.weight" in stored), "model")
