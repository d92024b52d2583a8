"""Kog's Laneformer, which is trained with Delayed Tensor Parallelism. transformers has no class for it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from monokernel._core import TILE_OUTPUTS, LaneHead
from monokernel.description import Attention, Description, FeedForward, Laned, Layer, Linear, Vector
from monokernel.errors import UnsupportedModelError
from monokernel.rope import Rope
from monokernel.sharding import RANK_COUNTS
from monokernel.skeleton import Skeleton

DEFAULTS = {
    "hidden_act": "silu", "max_position_embeddings": 131072, "norm_eps": 1e-5,
    "num_lanes": 1, "broadcast_delay": 1, "use_comm": True, "use_early_comm": True, "lm_head_type": "replicate",
    "pre_norm_lane_agg": False, "replicated_rmsn_scale": True, "tie_word_embeddings": False,
    "sliding_window": None, "sliding_window_n_layers": 0, "unclamped_layers": (), "swa_layers": None,
}  # fmt: skip
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
HEADS = {"replicate": LaneHead.AVERAGED, "vocab_parallel": LaneHead.OWN, "lane": LaneHead.JOINED}


class Config(PreTrainedConfig):
    model_type = "laneformer_tp"

    def __init__(self, rope_theta: float = 10000.0, **fields: Any) -> None:
        super().__init__()
        vars(self).update(DEFAULTS | dict.fromkeys(SIZES, 0) | fields)
        self.num_key_value_heads = fields.get("num_key_value_heads") or self.num_attention_heads
        self.rms_norm_eps = self.norm_eps
        self.rope_parameters = fields.get("rope_parameters") or {"rope_type": "default", "rope_theta": rope_theta}


def describe(config: PreTrainedConfig, stored: Collection[str]) -> Description:
    base, lanes, hidden = Skeleton(config, window=config.sliding_window), config.num_lanes, config.hidden_size
    base.require(
        num_lanes=RANK_COUNTS,
        lm_head_type=("replicate",) if config.pre_norm_lane_agg or config.tie_word_embeddings else tuple(HEADS),
        broadcast_delay=tuple(range(1, config.num_hidden_layers + 2)),
        rope_scaling=(None,),
    )
    slices = config.lm_head_type == "vocab_parallel"
    steps = {
        "num_key_value_heads": lanes,
        "intermediate_size": lanes,
        "vocab_size": lanes * TILE_OUTPUTS if slices else 1,
    }
    for name, step in steps.items():
        if getattr(config, name) % step:
            raise UnsupportedModelError(f"with {lanes} lanes, {name} must be a multiple of {step}")

    def norm(at: str, shared: bool = config.replicated_rmsn_scale) -> Vector:
        return Vector(f"{at}.weight", (hidden,)) if shared else Vector(f"{at}.scale", (lanes, hidden))

    def block(at: str, last: str, **widths: int) -> tuple[Linear, ...]:
        first = (Laned(f"{at}.{name}", width, hidden, lanes=lanes) for name, width in widths.items())
        return *first, Laned(f"{at}.{last}", hidden, max(widths.values()), lanes=lanes, by_inputs=True)

    def layer(at: str, _: str) -> Layer:
        queries, keys = (count * base.head_dim for count in (config.num_attention_heads, config.num_key_value_heads))
        query, key, value, output = block(f"{at}.attention", "wo", wq=queries, wk=keys, wv=keys)
        return Layer(
            (norm(f"{at}.attention_norm"), norm(f"{at}.ffn_norm")),
            Attention(query, key, value, output, windowed=_is_windowed(config, int(at.rpartition(".")[2]))),
            FeedForward(*block(f"{at}.feed_forward", "w2", w1=config.intermediate_size, w3=config.intermediate_size)),
        )

    head = {
        "replicate": Linear("lm_head", config.vocab_size, hidden),
        "vocab_parallel": Laned("lm_head", config.vocab_size, hidden, lanes=lanes),
        "lane": Linear("lm_head.linear", config.vocab_size, lanes * hidden),
    }[config.lm_head_type]
    merge = LaneHead.SUMMED if config.pre_norm_lane_agg else HEADS[config.lm_head_type]
    return base.describe(
        layer,
        implemented={"layer_types": (None,)},
        ropes=(replace(Rope.from_config(config, base.head_dim), adjacent=True),),
        embedding="model.tok_embeddings.weight",
        final_norm=norm("model.norm", config.replicated_rmsn_scale or config.pre_norm_lane_agg),
        head=head,
        lanes=lanes,
        delay=config.broadcast_delay,
        apart_early=not config.use_early_comm,
        apart_late=not config.use_comm,
        apart_scale=lanes**0.5,
        lane_head=merge if lanes > 1 else LaneHead.OWN,
    )


def _is_windowed(config: PreTrainedConfig, layer: int) -> bool:
    count = config.sliding_window_n_layers
    counted = layer < count or layer >= config.num_hidden_layers + count
    wanted = counted if config.swa_layers is None else layer in config.swa_layers
    return bool(config.sliding_window and wanted and layer not in config.unclamped_layers)
