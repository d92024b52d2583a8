"""Tiny random checkpoints, written by transformers. Their weights are large enough that a wrong stage shows."""

import json
import random
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    CONFIG_MAPPING,
    AttentionInterface,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from monokernel.bench.accuracy import Reference, load_reference

CPU = torch.device("cpu")
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 128.0, "original_max_position_embeddings": 64}


def sizes(hidden, ffn, heads, kv_heads, head_dim, layers=2, vocabulary=389):
    return {
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
    }


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **parameters}}


def experts(count, picks, **more):
    return {"num_local_experts": count, "num_experts_per_tok": picks, **more}


def hybrid(kinds, key_heads, heads, key_dim, value_dim, **more):
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    return {
        "layer_types": [{"L": "linear_attention", "F": "full_attention"}[kind] for kind in kinds],
        **{f"linear_{name}": size for name, size in zip(names, (key_heads, heads, key_dim, value_dim), strict=True)},
        **more,
    }


MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.11,
    "logits_scaling": 1.7,
}
VISION = {
    "gemma3": {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    },
    "qwen3_5": {
        "hidden_size": 8,
        "intermediate_size": 8,
        "depth": 1,
        "num_heads": 1,
        "out_hidden_size": 8,
        "num_position_embeddings": 4,
    },
}
# name: (family, config, stored type)
CASES = {
    "llama": (
        "llama",
        sizes(72, 203, 9, 3, 40) | rope("llama3", **LLAMA3) | {"attention_bias": True, "mlp_bias": True},
        torch.bfloat16,
    ),
    "mistral": (
        "mistral",
        sizes(100, 77, 5, 1, 20) | rope("linear", factor=3.0) | {"sliding_window": 11},
        torch.float16,
    ),
    "qwen2": (
        "qwen2",
        sizes(112, 1100, 7, 1, 16)
        | rope("yarn", **YARN)
        | {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        torch.bfloat16,
    ),
    "qwen3": ("qwen3", sizes(90, 130, 4, 2, 128) | rope("default"), torch.float32),
    "granite": ("granite", sizes(60, 50, 3, 1, 20) | MULTIPLIERS | {"mlp_bias": True}, torch.bfloat16),
    "gemma3": (
        "gemma3",
        sizes(150, 91, 3, 1, 36, layers=3)
        | {
            "sliding_window": 9,
            "query_pre_attn_scalar": 50,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        }
        | {
            "rope_parameters": {
                "full_attention": rope("linear", factor=8.0)["rope_parameters"],
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            }
        },
        torch.bfloat16,
    ),
    "mixtral": ("mixtral", sizes(100, 77, 4, 2, 24) | experts(5, 2) | {"sliding_window": 13}, torch.float16),
    # More experts in a pass than a warp has lanes, and each too narrow for a tile of its own.
    "qwen3_moe": ("qwen3_moe", sizes(200, 1, 4, 2, 16) | experts(70, 7, moe_intermediate_size=19), torch.bfloat16),
    "granitemoe": (
        "granitemoe",
        sizes(72, 530, 3, 1, 24) | experts(6, 3) | MULTIPLIERS | {"tie_word_embeddings": True},
        torch.bfloat16,
    ),
    "gpt_oss": (
        "gpt_oss",
        sizes(96, 160, 10, 2, 16) | experts(7, 3) | rope("yarn", truncate=False, **YARN) | {"sliding_window": 7},
        torch.bfloat16,
    ),
    "qwen3_5": (
        "qwen3_5",
        sizes(88, 70, 2, 1, 256, layers=3) | hybrid("LFL", 2, 6, 20, 36) | rope("default", partial_rotary_factor=0.25),
        torch.bfloat16,
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        sizes(70, 1, 3, 1, 44)
        | hybrid("LF", 1, 3, 128, 128, linear_conv_kernel_dim=3, attention_bias=True)
        | {
            "num_experts": 12,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 27,
            "shared_expert_intermediate_size": 45,
        }
        | rope("yarn", partial_rotary_factor=0.5, **YARN),
        torch.bfloat16,
    ),
    # Past what one chunk of registers holds, in the norm and in the feed-forward.
    "wide-stream": ("qwen3", sizes(4200, 24, 1, 1, 16, layers=1, vocabulary=40), torch.bfloat16),
    "wide-ffn": ("llama", sizes(32, 9000, 2, 1, 256, layers=1, vocabulary=40), torch.bfloat16),
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{{ hint }}{% endif %}"
)
SPECIALS = ["<s>", "</s>", "<|turn|>"]
CORPUS = "the quick brown fox jumps over the lazy dog, then the dog and the fox stop to rest. hello world"


def write_model(folder, case="llama", dtype=None, original_format=True, **overrides):
    """A family that takes images too is written as it was released, with a vision tower."""
    family, fields, stored = CASES[case]
    plain = {"max_position_embeddings": 8192, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    fields = json.loads(json.dumps(plain | fields | overrides))
    torch.manual_seed(0)
    if family in VISION:
        config = CONFIG_MAPPING[family](text_config=fields, vision_config=dict(VISION[family]))
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(CONFIG_MAPPING[family](**fields))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(*spread(family, name, parameter.shape))
    model.to(dtype or stored).save_pretrained(folder, save_original_format=original_format)
    return folder


def spread(family, name, shape):
    """A parameter's mean and deviation."""
    if name.endswith(("bias", "sinks", "A_log")):
        return {"A_log": (-2, 1.5), "sinks": (1, 1)}.get(name.rpartition(".")[2], (0, 0.25))
    if len(shape) == 1:
        return int(not family.startswith(("gemma3", "qwen3_5")) or "linear_attn" in name), 0.25
    if family == "gpt_oss" and "experts" in name:  # transposed, and large enough to be clamped
        return 0, (4 if "gate_up" in name else 0.1) * shape[1] ** -0.5
    return 0, 1.3 * shape[-1] ** -0.5


def make_tokenizer(kind="byte-level", template=TEMPLATE):
    """Both kinds add BOS, as the template does too."""
    if kind == "byte-level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=300, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator([CORPUS], trainer)
    else:
        pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *sorted(set(CORPUS) - {" "})]
        pieces += sorted({f"▁{word}" for word in CORPUS.split()})
        tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True))
        tokenizer.add_special_tokens(SPECIALS)
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def edit_json(path, **changes):
    """A value of ... removes the field."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({name: value for name, value in content.items() if value is not ...}))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def random_ids(count, vocabulary=40, seed=0):
    return random.Random(seed).choices(range(vocabulary), k=count)


def attention_over_fp8(module, query, key, value, *rest, **options):
    key, value = (tensor.to(torch.float8_e4m3fn).to(tensor.dtype) for tensor in (key, value))
    return sdpa_attention_forward(module, query, key, value, *rest, **options)


def reference(folder, ids, last=0, fp8_cache=False, routes=None):
    """For the last few positions, or for all."""
    with patch.dict(AttentionInterface._global_mapping, {"sdpa": attention_over_fp8} if fp8_cache else {}):
        return Reference.of(
            *(
                load_reference(folder, dtype, CPU, experts_implementation="eager")
                for dtype in (torch.float32, torch.bfloat16)
            ),
            ids,
            last,
            routes,
        )


def error_ratio(model, folder, ids, skip=0):
    """Of the logits from position `skip` on. The reference takes the kernel's routes."""
    logits, routes = model.engine.routed_logits(ids, skip)
    return reference(folder, ids, last=len(ids) - skip, routes=routes).ratio(logits)


def add_head(folder, change=lambda head, tensors: None):
    """The head's layer starts as a copy of the model's attention layer."""

    def add(tensors):
        generator = torch.Generator().manual_seed(1)
        head = {
            "mtp.layers.0" + name.partition("layers.1")[2]: tensor.clone()
            for name, tensor in tensors.items()
            if "layers.1." in name
        }
        hidden = len(head["mtp.layers.0.input_layernorm.weight"])
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            head[f"mtp.{name}.weight"] = torch.randn(hidden, generator=generator).bfloat16() / 4
        head["mtp.fc.weight"] = (torch.randn(hidden, 2 * hidden, generator=generator) / (2 * hidden) ** 0.5).bfloat16()
        change(head, tensors)
        tensors |= head

    edit_tensors(folder, add)
    return folder
