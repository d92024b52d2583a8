"""The shapes of real models, for benchmarks on machines with no network."""

from typing import Any

from transformers import PreTrainedConfig

from monokernel.checkpoint import config_class_of

FIELDS = (
    "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "num_hidden_layers", "vocab_size", "tie_word_embeddings",
)  # fmt: skip


def sized(family: str, *sizes: int, **fields: Any) -> dict[str, Any]:
    return {"model_type": family, **dict(zip(FIELDS, sizes, strict=True)), **fields}


GPT_OSS = {"max_position_embeddings": 131072, "quantization_config": {"quant_method": "mxfp4"}}
SHAPES = {
    "qwen3-0.6b": sized("qwen3", 1024, 3072, 16, 8, 128, 28, 151936, True),
    "llama-1b": sized("llama", 2048, 8192, 32, 8, 64, 16, 128256, True),
    "qwen3-1.7b": sized("qwen3", 2048, 6144, 16, 8, 128, 28, 151936, True),
    "dense-2b": sized("llama", 3072, 12288, 24, 12, 128, 15, 32000, False),
    "llama-8b": sized("llama", 4096, 14336, 32, 8, 128, 32, 128256, False),
    "gpt-oss-20b": sized("gpt_oss", 2880, 2880, 64, 8, 64, 24, 201088, False, num_local_experts=32, **GPT_OSS),
    "gpt-oss-120b": sized("gpt_oss", 2880, 2880, 64, 8, 64, 36, 201088, False, num_local_experts=128, **GPT_OSS),
    "qwen3-30b-a3b": sized("qwen3_moe", 2048, 6144, 32, 4, 128, 48, 151936, False, norm_topk_prob=True),
    "qwen3.5-27b": sized("qwen3_5_text", 5120, 17408, 24, 4, 256, 64, 248320, False, linear_num_value_heads=48),
}
# These would not fit beside a peer, nor on many disks.
UNWRITTEN = ("gpt-oss-20b", "gpt-oss-120b", "qwen3-30b-a3b", "qwen3.5-27b")


def shape_config(name: str) -> PreTrainedConfig:
    return config_of(SHAPES[name])


def config_of(fields: dict[str, Any]) -> PreTrainedConfig:
    """What is not given is the family's default."""
    common = {"max_position_embeddings": 40960, "bos_token_id": None, "eos_token_id": None, "dtype": "bfloat16"}
    config_class = config_class_of(fields["model_type"])
    assert config_class is not None
    return config_class.from_dict(common | fields)
