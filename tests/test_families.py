"""What every family gets from the shared stages: one launch, and bits that depend on nothing but the request."""

import pytest
import torch
from checkpoints import CASES, edit_json, error_ratio, random_ids, write_model
from helpers import SAMPLERS, all_at_once, mixed_requests, one_in_ten_replaced, outcome, with_free_rows
from transformers import CONFIG_MAPPING

import monokernel
from monokernel import UnsupportedModelError
from monokernel._core import Format, Stage
from monokernel.bench.accuracy import relative_error

FAMILIES = ["gemma3", "mixtral", "qwen3_moe", "granitemoe", "gpt_oss", "qwen3_5", "qwen3_5_moe"]


@pytest.mark.parametrize("case", FAMILIES)
def test_rows_change_no_bit(backend, load_on, case_folder, case):
    model, ids = load_on(backend, case_folder(case)), random_ids(11)
    expected = model.logits(ids)
    model.engine.launcher.max_rows = 3
    assert torch.equal(model.logits(ids), expected)


@pytest.mark.parametrize("sampler", ["greedy with penalties", "everything"])
@pytest.mark.parametrize("case", FAMILIES)
def test_guesses_change_no_bit(fast_backend, load_on, case_folder, case, sampler):
    """The reply crosses the edge of a page, and every window slides."""
    model, ids = with_free_rows(load_on(fast_backend, case_folder(case))), random_ids(230)
    options = {"max_tokens": 60, "logprobs": 1} | SAMPLERS[sampler]
    plain = model.generate(ids, speculate=False, **options)
    guessed = model.generate(ids, prediction=one_in_ten_replaced(plain.token_ids), **options)
    assert outcome(guessed) == outcome(plain)
    assert (plain.stats.launches, guessed.stats.launches, guessed.stats.steps < 30) == (1, 1, True)


@pytest.mark.parametrize("case", FAMILIES)
def test_other_requests_change_no_bit(fast_backend, load_on, case_folder, case):
    model, requests = with_free_rows(load_on(fast_backend, case_folder(case))), mixed_requests(10, [1, 9, 250], 40)
    alone = [outcome(model.generate(speculate=False, **request)) for request in requests]
    assert [outcome(future.result()) for future in all_at_once(model, requests)] == alone


@pytest.mark.parametrize("case", ["granitemoe", "qwen3_5_moe"])
def test_a_small_card(small_card, load_on, case_folder, case):
    assert error_ratio(load_on(small_card, case_folder(case)), case_folder(case), random_ids(17)) <= 1.0


@pytest.mark.parametrize("case", ["gemma3", "gpt_oss"])
def test_a_prompt_that_parts_before_the_start_of_a_window(fast_backend, load_on, case_folder, case):
    model, ids = load_on(fast_backend, case_folder(case), prefix_cache=True), random_ids(400)
    model.generate(ids, max_tokens=20)
    other = [*ids[:300], 41, *random_ids(9, seed=1)]
    assert error_ratio(model, case_folder(case), other, skip=302) <= 1.0
    assert model.generate(other, max_tokens=1).stats.cached_tokens == 300


@pytest.mark.parametrize(("weights", "error"), [("fp8", 0.2), ("int4", 0.6)])
@pytest.mark.parametrize("case", ["gemma3", "qwen3_moe", "gpt_oss", "qwen3_5_moe"])
def test_quantising_at_load(fast_backend, load_on, case_folder, case, weights, error):
    """Random weights lose far more than trained ones. A scale that is not divided out again loses everything."""
    exact, model = (load_on(fast_backend, case_folder(case), weights=kind).engine for kind in ("auto", weights))
    logits, routes = model.routed_logits(ids := random_ids(20))
    assert relative_error(logits, model.prefill_logits(ids, routes)) <= 0.03
    assert relative_error(logits, exact.prefill_logits(ids, routes)) <= error
    for place, matrix in model.target.weights.matrices.items():
        steers = model.target.shape.stage_at(place) in (Stage.ROUTER, Stage.DELTA_RATES)
        assert matrix.format == (Format.PACKED if steers else getattr(Format, weights.upper()))


@pytest.mark.parametrize("case", ["gemma3", "mixtral", "qwen3_moe", "granitemoe", "qwen3_5"])
def test_the_names_that_transformers_uses_in_memory(load_on, fast_backend, case_folder, tmp_path, case):
    renamed, ids = write_model(tmp_path, case, original_format=False), random_ids(9)
    assert torch.equal(load_on(fast_backend, renamed).logits(ids), load_on(fast_backend, case_folder(case)).logits(ids))


@pytest.mark.parametrize("case", ["gemma3", "qwen3_5"])
def test_a_checkpoint_with_no_vision_tower(load_on, fast_backend, tmp_path, monkeypatch, case):
    monkeypatch.setitem(CASES, "text", (f"{case}_text", *CASES[case][1:]))
    folder = write_model(tmp_path, "text")
    assert error_ratio(load_on(fast_backend, folder), folder, random_ids(40)) <= 1.0


@pytest.mark.parametrize(
    ("family", "fields", "complaint"),
    [
        ("deepseek_v3", {}, r"'deepseek_v3' is not implemented: it has DeepSeek's latent attention \(MLA\);"),
        ("deepseek_v3", {"model_type": "deepseek_v32", "index_topk": 2048}, "latent .* and sparse attention"),
        ("deepseek_v3", {"model_type": "kimi_k2"}, "'kimi_k2' .* latent attention"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"num_local_experts": 600}, "8 of 600 experts"),
        ("mixtral", {"num_experts_per_tok": 9}, "9 of 8 experts"),
        ("mixtral", {"num_local_experts": 0}, "must be positive"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3_5_text", {"linear_key_head_dim": 256}, "the limit is 128"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim"),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "do not divide"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
    ],
)
def test_what_is_refused_before_any_weight_is_needed(tmp_path, family, fields, complaint):
    CONFIG_MAPPING[family]().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **fields)
    with pytest.raises(UnsupportedModelError, match=complaint):
        monokernel.load(tmp_path)
