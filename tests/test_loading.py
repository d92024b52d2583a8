"""Checkpoints as people really save them, and promise 4: what is not implemented is an error."""

import json
import logging

import pytest
import torch
from checkpoints import LLAMA3, edit_json, edit_tensors, random_ids, write_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import monokernel
from monokernel import CheckpointError, NotEnoughMemoryError, PromptError, UnsupportedModelError

IDS = random_ids(12)
CHAT = [{"role": "user", "content": "hello"}]


def logits(folder, ids=IDS):
    with monokernel.load(folder, device="cpu") as model:
        return model.logits(ids)


@pytest.fixture
def sharded(folder, tmp_path):
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "sharded", max_shard_size="150KB")
    return tmp_path / "sharded"


def test_tied_embeddings_load_however_they_are_stored(tmp_path):
    expected = logits(write_model(tmp_path, "qwen2"))
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    assert torch.equal(logits(tmp_path), expected)
    edit_tensors(tmp_path, lambda t: t.pop("model.embed_tokens.weight"))
    assert torch.equal(logits(tmp_path), expected)


def test_untied_with_no_head(folder):
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(CheckpointError, match=r"no tensor lm_head\.weight"):
        monokernel.load(folder)


def test_the_index_decides(folder, sharded):
    shards = sorted(sharded.glob("model-*.safetensors"))
    homes = json.loads((sharded / "model.safetensors.index.json").read_text())["weight_map"]
    stale = {"model.norm.weight": torch.zeros(72, dtype=torch.bfloat16), "leftover": torch.zeros(1)}
    for shard in shards:
        if shard.name != homes["model.norm.weight"]:
            save_file({name: tensor.clone() for name, tensor in load_file(shard).items()} | stale, shard)
    save_file(stale, sharded / "consolidated.safetensors")
    assert len(shards) > 2
    assert torch.equal(logits(sharded), logits(folder))


@pytest.mark.parametrize(("keep", "complaint"), [(None, "missing"), (0, "cut off"), (50, "cut off"), (-9, "cut off")])
def test_a_missing_or_cut_off_shard_is_named(sharded, keep, complaint):
    shard = sorted(sharded.glob("model-*.safetensors"))[1]
    shard.unlink() if keep is None else shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(CheckpointError, match=complaint) as caught:
        monokernel.load(sharded)
    assert shard.name in str(caught.value)


def test_an_index_cannot_point_outside_the_checkpoint(sharded):
    edit_json(sharded / "model.safetensors.index.json", weight_map={"lm_head.weight": "../model/model.safetensors"})
    with pytest.raises(CheckpointError, match="outside the checkpoint"):
        monokernel.load(sharded)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_cut_off_json_file(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:40])
    with pytest.raises(CheckpointError, match=name):
        monokernel.load(folder)


def test_json_saved_by_a_windows_editor(folder):
    expected = logits(folder)
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(logits(folder), expected)


def test_both_spellings_of_rope(folder):
    ids = random_ids(3000)
    expected = logits(folder, ids)
    edit_json(folder / "config.json", rope_parameters=..., rope_theta=5000.0, rope_scaling={"type": "llama3", **LLAMA3})
    assert torch.equal(logits(folder, ids), expected)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not implemented; supported: .*llama, mistral"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, "auto_map"),
        ({"model_type": ...}, "model_type None"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "'spiral'"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantization_config"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"num_key_value_heads": 2}, "9 query heads"),
        ({"head_dim": 512}, "head_dim is 512"),
        ({"mlp_bias": False}, r"does not use, such as model\.layers\.0\.mlp\.down_proj\.bias"),
        ({"num_hidden_layers": 1}, r"does not use, such as model\.layers\.1"),
    ],
)
def test_a_config_that_is_not_implemented(folder, changes, complaint):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UnsupportedModelError, match=complaint):
        monokernel.load(folder)


def test_yarn_extends_the_context(folder):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edit_json(folder / "config.json", rope_parameters=..., rope_scaling=scaling, max_position_embeddings=512)
    with monokernel.load(folder) as model:
        assert model.max_context == 2048


def test_a_config_that_disagrees_with_the_tensors(folder):
    edit_json(folder / "config.json", intermediate_size=200)
    with pytest.raises(CheckpointError, match=r"has shape \[203, 72\], and config.json calls for \[200, 72\]"):
        monokernel.load(folder)


def test_a_tensor_type_that_is_not_implemented(folder):
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t["lm_head.weight"].to(torch.float8_e4m3fn)}))
    with pytest.raises(UnsupportedModelError, match=r"lm_head\.weight is stored as F8_E4M3"):
        monokernel.load(folder)


@pytest.mark.parametrize("changes", [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"top_p": 7}])
def test_a_generation_default_that_is_not_implemented(folder, changes):
    edit_json(folder / "generation_config.json", **changes)
    with pytest.raises(UnsupportedModelError, match=next(iter(changes))):
        monokernel.load(folder)


@pytest.mark.parametrize(("name", "complaint"), [("pytorch_model.bin", "pickle"), ("model.gguf", "GGUF")])
def test_only_pickle_or_gguf(folder, name, complaint):
    (folder / "model.safetensors").rename(folder / name)
    with pytest.raises(CheckpointError, match=complaint):
        monokernel.load(folder)


def test_remote_code_is_never_run(folder):
    (folder / "code.py").write_text("raise SystemExit('the remote code ran')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["code.Tokenizer", None]})
    with monokernel.load(folder) as model:
        assert model.generate("hello", max_tokens=2, ignore_eos=True).stats.generated_tokens == 2


def test_each_end_of_sequence_id_stops(folder, model):
    reply = model.generate(IDS, max_tokens=12).token_ids
    first, second = [token for index, token in enumerate(reply) if index > 1 and token not in reply[:index]][:2]
    for in_config, in_generation_config in [(first, [388]), (388, [387, first]), ([387, second], 388)]:
        edit_json(folder / "config.json", eos_token_id=in_config)
        edit_json(folder / "generation_config.json", eos_token_id=in_generation_config)
        with monokernel.load(folder, device="cpu") as stopping:
            stopped = stopping.generate(IDS, max_tokens=12)
            assert stopping.generate(IDS, max_tokens=12, ignore_eos=True).token_ids == reply
        assert stopped.token_ids == reply[: reply.index(second if in_generation_config == 388 else first)]
        assert stopped.finish_reason == "stop"


def test_the_template_is_only_in_its_own_file(folder, model):
    assert "chat_template" not in json.loads((folder / "tokenizer_config.json").read_text())
    expected = model.generate("<|turn|>user: hello\n<|turn|>assistant:", max_tokens=5).token_ids
    assert model.generate(CHAT, max_tokens=5).token_ids == expected


def test_no_template(folder):
    (folder / "chat_template.jinja").unlink()
    with monokernel.load(folder) as model:
        assert model.generate("hello", max_tokens=2).token_ids
        with pytest.raises(PromptError, match="no chat template"):
            model.generate(CHAT)


def test_no_tokenizer(case_folder):
    with monokernel.load(case_folder("llama")) as model:
        assert model.generate(IDS, max_tokens=2).text == ""
        with pytest.raises(PromptError, match=r"no tokenizer\.json"):
            model.generate("hello")


def test_a_model_that_does_not_fit(folder, monkeypatch):
    monkeypatch.setattr("monokernel.engine.load_ranks", None)  # nothing may be read
    with pytest.raises(NotEnoughMemoryError, match=r"needs .* GB, .* and 0.0001 GB is available"):
        monokernel.load(folder, max_memory=100_000)
    with pytest.raises(NotEnoughMemoryError, match=r"max_context=8000 needs .* max_context=\d+ fits"):
        monokernel.load(folder, max_memory=4_000_000, max_context=8000)
    with pytest.raises(ValueError, match="limit of 8192"):
        monokernel.load(folder, max_context=8193)


def test_the_context_shrinks_to_fit(folder, caplog):
    with caplog.at_level(logging.WARNING), monokernel.load(folder, max_memory=4_000_000) as model:
        assert 256 <= model.max_context < 8192
    assert [record.getMessage() for record in caplog.records] == [
        f"max_context is {model.max_context}, the most that fits, of 8192"
    ]
