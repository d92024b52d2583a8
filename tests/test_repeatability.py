"""Promise 2: the same request gives the same bits."""

import pytest
import torch
from checkpoints import random_ids
from hypothesis import given
from hypothesis import strategies as st

from monokernel._core import Shape, Stage
from monokernel.backends.cpu import CpuBackend
from monokernel.plan import make_plan

SAMPLED = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "repetition_penalty": 1.2}


def test_twenty_runs_agree(backend, load_on, case_folder):
    model, ids = load_on(backend, case_folder("llama")), random_ids(11)
    first = model.logits(ids)
    assert all(torch.equal(model.logits(ids), first) for _ in range(19))


@pytest.mark.parametrize("case", ["mistral", "qwen3"])
def test_rows_in_a_pass_change_no_bit(backend, load_on, case_folder, case):
    """19 tokens go as 19 x 1, as 1 + 6 x 3, as 4 + 3 x 5, and as 3 + 2 x 8. The reply then goes a row at a time."""
    model, ids = load_on(backend, case_folder(case)), random_ids(19)
    results = []
    for rows in (1, 3, 5, 8):
        model.engine.launcher.max_rows = rows
        results.append((model.logits(ids), model.generate(ids, max_tokens=4, seed=1, **SAMPLED).token_ids))
    assert all(torch.equal(logits, results[0][0]) and reply == results[0][1] for logits, reply in results)


def test_generated_tokens_are_the_argmax_of_logits(backend, load_on, case_folder):
    model, ids = load_on(backend, case_folder("qwen2")), random_ids(10)
    reply = model.generate(ids, max_tokens=6).token_ids
    assert model.logits(ids + reply)[len(ids) - 1 : -1].argmax(-1).tolist() == reply


def test_a_seed_repeats_after_another_request(fast_backend, load_on, case_folder):
    model = load_on(fast_backend, case_folder("llama"))

    def reply(**options):
        return model.generate([1, 2, 3], max_tokens=30, **SAMPLED, **options).token_ids

    first = reply(seed=0)
    assert reply(seed=1) != first
    assert reply(seed=0) == first
    assert reply() != reply()


def test_launch_edges_change_no_token(fast_backend, load_on, case_folder):
    model = load_on(fast_backend, case_folder("llama"))
    whole = model.generate([1, 2, 3], max_tokens=300, seed=5, **SAMPLED)
    model.engine.scheduler.tokens_per_launch = 7
    split = model.generate([1, 2, 3], max_tokens=300, seed=5, **SAMPLED)
    assert (whole.stats.launches, split.stats.launches) == (1, 43)
    assert split.token_ids == whole.token_ids


def test_cpu_threads_change_no_logit(load_on, case_folder):
    logits = [load_on(CpuBackend(workers), case_folder("qwen2")).logits(random_ids(20)) for workers in (1, 2, 7)]
    assert torch.equal(logits[0], logits[1])
    assert torch.equal(logits[0], logits[2])


@given(st.integers(1, 5000), st.integers(1, 9000), st.integers(1, 40), st.integers(1, 300), st.booleans())
def test_every_tile_has_one_owner(hidden, ffn, heads, workers, streams_ahead):
    shape = Shape(layers=1, hidden=hidden, ffn=ffn, heads=heads, kv_heads=1, head_dim=64, vocabulary=1000)
    plan = make_plan(shape, workers, streams_ahead)
    for stage in (Stage.QKV, Stage.OUTPUT, Stage.GATE_UP, Stage.DOWN, Stage.HEAD):
        owned = [tile for first, count in plan[:, stage.value] for tile in range(first, first + count)]
        assert owned == list(range(shape.outputs(stage) // 16))
    assert (plan[:, Stage.OUTPUT.value] == plan[:, Stage.DOWN.value]).all()
