"""The cases of matrix.py. Each changes one thing of the first: a real model, greedy, 32 tokens in and no guesses."""

from dataclasses import dataclass, field
from typing import Any

SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERTS, PICKS = 16, 4


@dataclass(frozen=True)
class Case:
    name: str
    model: str | dict[str, Any] = SMALL  # or the config of random weights
    load: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    prompt_tokens: int = 32
    stored: tuple[str, ...] = ()  # see RandomTensors
    predicts: bool = False  # the plain reply, with one token in ten replaced


def cases(hidden: int, layers: int) -> list[Case]:
    def config(family: str, **fields: Any) -> dict[str, Any]:
        sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": layers}
        heads = {"num_attention_heads": hidden // 128, "num_key_value_heads": hidden // 512, "head_dim": 128}
        return {"model_type": family, "vocab_size": 49152, "tie_word_embeddings": False} | sizes | heads | fields

    def quantised(method: str, **fields: Any) -> dict[str, Any]:
        return {"quantization_config": {"quant_method": method, **fields}}

    width, picks = 3 * hidden // PICKS, {"num_experts_per_tok": PICKS}
    local = picks | {"num_local_experts": EXPERTS, "intermediate_size": width}
    named = picks | {"num_experts": EXPERTS, "moe_intermediate_size": width}
    hybrid = {"linear_num_key_heads": hidden // 256, "linear_num_value_heads": hidden // 128}
    families = {
        **{name: {} for name in ("llama", "qwen2", "qwen3", "granite")},
        "mistral": {"sliding_window": 4096},
        "gemma3_text": {"head_dim": 256, "num_attention_heads": hidden // 256},
        "mixtral": local,
        "qwen3_moe": named,
        "gpt_oss": local | {"max_position_embeddings": 131072},
        "qwen3_5_text": hybrid,
        "qwen3_5_moe_text": hybrid | named | {"shared_expert_intermediate_size": width},
        "laneformer_tp": {"num_lanes": 2},
    }
    formats = {
        "float16": config("llama", dtype="float16"),
        "FP8 blocks": config("llama", **quantised("fp8")),
        "AWQ": config("llama", **quantised("awq", bits=4)),
        "GPTQ, desc_act": config("llama", **quantised("gptq", bits=4)),
        "MXFP4 experts": config("gpt_oss", **families["gpt_oss"], **quantised("mxfp4")),
    }
    samplers = {
        "temperature 1": {"temperature": 1},
        "top-k 20, top-p 0.95": {"temperature": 1, "top_k": 20, "top_p": 0.95},
        "top-p 0.9": {"temperature": 1, "top_p": 0.9},
        "min-p 0.05": {"temperature": 1, "min_p": 0.05},
        "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
    }
    guesses = {"speculate": True, "temperature": 0.7}
    return [
        Case("family: SmolLM2-135M"),
        Case("family: SmolLM2-360M", LARGER),
        Case("family: granite-3.1-1b-a400m", GRANITE),
        *(Case(f"family: random {name}", config(name, **fields)) for name, fields in families.items()),
        *(Case(f"format: weights={name}", load={"weights": name}) for name in ("bf16", "fp8", "int4")),
        *(Case(f"format: random {name}", fields) for name, fields in formats.items()),
        *(Case(f"context: {length:,}", prompt_tokens=length) for length in (120, 1000, 8000)),
        Case("context: 4,000, FP8 cache", load={"kv_cache": "fp8"}, prompt_tokens=4000),
        Case("context: 4,000, random qwen3_5", config("qwen3_5_text", **hybrid), prompt_tokens=4000),
        Case("context: 1,000, granite", GRANITE, prompt_tokens=1000),
        *(Case(f"sampler: {name}", options=options) for name, options in samplers.items()),
        Case("drafter: lookup", LARGER, options=guesses, prompt_tokens=120),
        Case("drafter: prediction", LARGER, options=guesses, prompt_tokens=120, predicts=True),
        Case("drafter: draft model", LARGER, {"draft": SMALL}, guesses, 120),
        Case(
            "drafter: random multi-token head",
            config("qwen3_5_text", **hybrid),
            {},
            guesses,
            stored=("mtp.norm.weight",),
        ),
    ]
