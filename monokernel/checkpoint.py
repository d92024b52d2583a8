"""Opens a checkpoint and checks all of it, before any weight is read."""

import importlib
import os
import pkgutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from monokernel import formats
from monokernel.description import Description, Linear
from monokernel.errors import CheckpointError, UnsupportedModelError, one_line
from monokernel.files import Files
from monokernel.quantisation_config import read_quantisation
from monokernel.tensors import Tensors

MODELS_PACKAGE = "monokernel.models"
OLDER_TOKENIZER_FILES = ["tokenizer.model", "vocab.json", "merges.txt"]
# Older versions of transformers saved this buffer, which follows from the config.
DERIVED_TENSOR = "rotary_emb.inv_freq"
LEAST_SHARED_VOCABULARY = 0.95
# Fields that show an attention which is not implemented, whatever the family is called.
OTHER_ATTENTION = {"kv_lora_rank": "latent attention (MLA)", "index_topk": "sparse attention"}


@dataclass(frozen=True)
class Checkpoint:
    files: Files
    config: PreTrainedConfig
    description: Description
    tensors: Tensors
    quantised: dict[Linear, formats.Stored]
    tokenizer: PreTrainedTokenizerBase | None
    generation_config: dict[str, Any]
    eos_token_ids: frozenset[int]


def families() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(importlib.import_module(MODELS_PACKAGE).__path__))


def describe(config: PreTrainedConfig, stored: Collection[str] = ()) -> Description:
    family = importlib.import_module(f"{MODELS_PACKAGE}.{config.model_type.removesuffix('_text')}")
    description: Description = family.describe(config, stored)
    return description


def open_checkpoint(
    name: str | os.PathLike[str], revision: str | None = None, tensors: Tensors | None = None
) -> Checkpoint:
    """`tensors` stand in for the files' own."""
    files = Files(name, revision)
    raw_config, config = read_config(files)
    quantization = read_quantisation(files, raw_config)
    describe(config)
    generation_config = files.read_json("generation_config.json") if files.has("generation_config.json") else {}
    tokenizer = _read_tokenizer(files, config)
    tensors = tensors or Tensors(files, quantization.get("model_file_base_name") or "model")
    description = _tie(describe(config, tensors.names), tensors.names)
    quantised, unused = _check_tensors(description, tensors, quantization)
    if unused:
        raise UnsupportedModelError(
            f"{files.name} has {len(unused)} tensors that a {config.model_type} model does not use, "
            f"such as {min(unused)}"
        )
    eos = _ids(raw_config.get("eos_token_id")) | _ids(generation_config.get("eos_token_id"))
    eos |= _ids((raw_config.get("text_config") or {}).get("eos_token_id"))
    eos |= _ids(tokenizer.eos_token_id if tokenizer is not None else None)
    return Checkpoint(files, config, description, tensors, quantised, tokenizer, generation_config, eos)


def open_draft(name: str | os.PathLike[str], target: Checkpoint) -> Checkpoint:
    """Its ids must mean what the target's do. A few added tokens may differ: the guesses at those are just wrong."""
    draft = open_checkpoint(name)
    if draft.tokenizer is not None and target.tokenizer is not None:
        wanted, found = target.tokenizer.get_vocab(), draft.tokenizer.get_vocab()
        if (shared := len(wanted.items() & found.items()) / len(wanted)) < LEAST_SHARED_VOCABULARY:
            raise UnsupportedModelError(
                f"the draft model {draft.files.name} has only {shared:.0%} of the tokens of {target.files.name}; "
                "choose one with the same tokenizer"
            )
    return draft


def _check_tensors(
    description: Description, tensors: Tensors, quantization: dict[str, Any]
) -> tuple[dict[Linear, formats.Stored], set[str]]:
    """Returns the quantised modules, and the names of the tensors that nothing uses."""
    quantised, expected, linears = {}, description.tensor_shapes(), description.linears
    if head := description.multi_token_head:
        expected, linears = expected | head.tensor_shapes(), list(dict.fromkeys(linears + head.linears))
    unused = {name for name in tensors.names if not name.startswith(description.skipped)}
    for linear in linears:
        if quantization and (stored := formats.find(quantization, tensors, linear)):
            quantised[linear] = stored
            if linear.weight != description.embedding:
                del expected[linear.weight]
            unused -= stored.tensors
            # AutoGPTQ saves zeros for a bias that the model does not have.
            if linear.bias in tensors and not tensors[linear.bias].any():
                unused.discard(linear.bias)
    for name, shape in expected.items():
        tensors.check(name, shape)
    return quantised, {name for name in unused - expected.keys() if not name.endswith(DERIVED_TENSOR)}


def read_config(files: Files) -> tuple[dict[str, Any], PreTrainedConfig]:
    if not files.has("config.json"):
        raise CheckpointError(f"{files.name} has no config.json; GGUF files and adapters are not read")
    raw = files.read_json("config.json")
    if (config_class := config_class_of(family := raw.get("model_type"))) is None:
        text = raw["text_config"] if isinstance(raw.get("text_config"), dict) else raw
        kinds = " and ".join(kind for field, kind in OTHER_ATTENTION.items() if text.get(field))
        why = (
            f": it has DeepSeek's {kinds or 'latent attention (MLA)'}"
            if kinds or str(family).startswith("deepseek_v")
            else ""
        )
        remote = ", and its own code (auto_map) is never run" if "auto_map" in raw else ""
        raise UnsupportedModelError(
            f"model_type {family!r} is not implemented{why}{remote}; supported: {', '.join(families())}"
        )
    try:
        config = config_class.from_dict({name: raw[name] for name in raw if name != "quantization_config"})
    except Exception as error:  # transformers' validators share no narrower base
        raise UnsupportedModelError(f"config.json of {files.name} is not valid: {one_line(error)}") from error
    config.name_or_path = files.name
    return raw, config


def config_class_of(family: object) -> type[PreTrainedConfig] | None:
    """A family that transformers lacks has a Config of its own."""
    if not isinstance(family, str) or family.removesuffix("_text") not in families():
        return None
    if family in CONFIG_MAPPING:
        return CONFIG_MAPPING[family]
    return getattr(importlib.import_module(f"{MODELS_PACKAGE}.{family.removesuffix('_text')}"), "Config", None)


def _read_tokenizer(files: Files, config: PreTrainedConfig) -> PreTrainedTokenizerBase | None:
    if not files.has("tokenizer.json"):
        files.fetch(OLDER_TOKENIZER_FILES)
        if not any(map(files.has, OLDER_TOKENIZER_FILES)):
            return None
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            files.folder, config=config, trust_remote_code=False
        )
    except Exception as error:  # tokenizers raises Exception itself
        for path in sorted(files.folder.glob("*.json")):
            files.read_json(path.name)  # names the file, if one is cut off
        raise CheckpointError(f"cannot read the tokenizer files of {files.name}: {one_line(error)}") from error
    return tokenizer


def _tie(description: Description, stored: set[str]) -> Description:
    if description.tied and not any(name.startswith(f"{description.head.module}.") for name in stored):
        description = replace(
            description, head=replace(description.head, module=description.embedding.removesuffix(".weight"))
        )
    elif description.tied and description.embedding not in stored:
        description = replace(description, embedding=description.head.weight)
    head = description.multi_token_head
    return replace(description, multi_token_head=_tie(head, stored)) if head else description


def _ids(value: Any) -> frozenset[int]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in ids):
        raise CheckpointError(f"eos_token_id is {value!r}; it must be an id or a list of ids")
    return frozenset(ids)
