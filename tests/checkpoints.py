"""Tiny random checkpoints, written by transformers. Their weights are large enough that a wrong stage shows."""

import json
import random
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import CONFIG_MAPPING, AttentionInterface, AutoModelForCausalLM, PreTrainedTokenizerFast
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


def write_model(folder, case="llama", dtype=None, **overrides):
    family, fields, stored = CASES[case]
    plain = {"max_position_embeddings": 8192, "bos_token_id": None, "eos_token_id": None}
    config = CONFIG_MAPPING[family](**json.loads(json.dumps(plain | fields | overrides)))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.data.normal_(0, 1.3 * parameter.shape[1] ** -0.5)
        else:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.25)
    model.to(dtype or stored).save_pretrained(folder)
    return folder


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


def reference(folder, ids, last=0, fp8_cache=False):
    """For the last few positions, or for all."""
    with patch.dict(AttentionInterface._global_mapping, {"sdpa": attention_over_fp8} if fp8_cache else {}):
        return Reference.of(
            *(load_reference(folder, dtype, CPU) for dtype in (torch.float32, torch.bfloat16)), ids, last
        )
