"""Checkpoints with random weights in the shapes of real models, for machines with no network."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedTokenizerFast

from monokernel.checkpoint import describe
from monokernel.files import WEIGHTS_INDEX

FIELDS = (
    "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "num_hidden_layers", "vocab_size", "tie_word_embeddings",
)  # fmt: skip
SHAPES = {
    "qwen3-0.6b": ("qwen3", 1024, 3072, 16, 8, 128, 28, 151936, True),
    "llama-1b": ("llama", 2048, 8192, 32, 8, 64, 16, 128256, True),
    "qwen3-1.7b": ("qwen3", 2048, 6144, 16, 8, 128, 28, 151936, True),
    "dense-2b": ("llama", 3072, 12288, 24, 12, 128, 15, 32000, False),
    "llama-8b": ("llama", 4096, 14336, 32, 8, 128, 32, 128256, False),
}
TENSORS_PER_SHARD = 32


def shape_config(name: str) -> PreTrainedConfig:
    family, *sizes = SHAPES[name]
    common = {"max_position_embeddings": 40960, "bos_token_id": None, "eos_token_id": None, "dtype": "bfloat16"}
    return CONFIG_MAPPING[str(family)].from_dict(dict(zip(FIELDS, sizes, strict=True)) | common)


def write_checkpoint(config: PreTrainedConfig, folder: Path, device: torch.device) -> None:
    config.save_pretrained(folder)
    words = Tokenizer(WordLevel({f"w{token}": token for token in range(config.vocab_size)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    tensors, homes = _random_tensors(config, device), dict[str, str]()
    while shard := dict(islice(tensors, TENSORS_PER_SHARD)):
        name = f"model-{len(homes):05}.safetensors"
        save_file(shard, folder / name, metadata={"format": "pt"})
        homes |= dict.fromkeys(shard, name)
    (folder / WEIGHTS_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def _random_tensors(config: PreTrainedConfig, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    description, generator = describe(config), torch.Generator(device).manual_seed(0)
    for name, shape in description.tensor_shapes().items():
        if not (description.tied and name == description.head.weight):
            mean, deviation = (1, 0.1) if len(shape) == 1 else (0, 0.02)
            yield name, torch.empty(shape, device=device).normal_(mean, deviation, generator=generator).bfloat16().cpu()
