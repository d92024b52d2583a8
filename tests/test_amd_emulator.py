"""Whole models on the AMD platform code. `-m slow -k amd-emulator` runs every emulator test on it."""

import pytest
import test_quantised
import torch
from checkpoints import error_ratio, random_ids
from conftest import BACKENDS
from helpers import SAMPLERS, one_in_ten_replaced, outcome, with_free_rows
from test_quantised import folders, originals  # noqa: F401


@pytest.fixture
def amd():
    return BACKENDS["amd-emulator"]()


@pytest.mark.parametrize("case", ["qwen2", "qwen3_5_moe"])
def test_dense_expert_and_recurrent_layers(amd, load_on, case_folder, case):
    folder, ids = case_folder(case), random_ids(80)
    model = with_free_rows(load_on(amd, folder))
    assert error_ratio(model, folder, ids[:12]) <= 1.0
    assert error_ratio(model, folder, ids, skip=72) <= 1.0
    logits, options = model.logits(ids[:9]), {"max_tokens": 6, "logprobs": 2} | SAMPLERS["everything"]
    plain = model.generate(ids[:5], speculate=False, **options)
    assert outcome(model.generate(ids[:5], prediction=one_in_ten_replaced(plain.token_ids), **options)) == outcome(
        plain
    )
    model.engine.launcher.max_rows = 3
    assert torch.equal(model.logits(ids[:9]), logits)


@pytest.mark.parametrize("name", ["block-fp8", "gptq-32-desc-act"])
def test_quantised_weights(amd, load_on, folders, name):  # noqa: F811
    test_quantised.test_each_kernel_format_on_every_back_end(amd, load_on, folders, name)
