"""Promise 3: a stall or a NaN ends the request with an error that says where, and the model stays usable."""

import math

import pytest
import torch
from checkpoints import edit_tensors, write_model

from monokernel import KernelError
from monokernel._core import Stage


def test_a_stalled_worker(backend, load_on, case_folder):
    model = load_on(backend, case_folder("llama"))
    expected = model.generate([1, 2, 3], max_tokens=3).token_ids
    # A worker that is told it owns no tiles never publishes them.
    counts = model.engine.weights.plan[:, Stage.GATE_UP.value, 1]
    worker, usual_timeout = int(counts.argmax()), backend.timeout
    owned, counts[worker], backend.timeout = int(counts[worker]), 0, 1.0
    with pytest.raises(KernelError, match=r"stalled.*the down projection of layer 0"):
        model.generate([1, 2, 3], max_tokens=3)
    counts[worker], backend.timeout = owned, usual_timeout
    assert model.generate([1, 2, 3], max_tokens=3).token_ids == expected


@pytest.mark.parametrize(
    ("tensor", "value", "place"),
    [
        ("model.layers.1.self_attn.k_proj.weight", math.nan, "the output projection of layer 1"),
        ("model.layers.0.mlp.gate_proj.weight", math.inf, "the down projection of layer 0"),
        ("model.norm.weight", math.nan, "the LM head"),
        ("lm_head.weight", math.nan, "the LM head"),
    ],
)
def test_a_nan_in_the_weights(backend, load_on, tmp_path, tensor, value, place):
    edit_tensors(write_model(tmp_path), lambda tensors: tensors[tensor].view(-1)[5:6].fill_(value))
    model = load_on(backend, tmp_path)
    for options in ({}, {"temperature": 1, "top_p": 0.5}):
        with pytest.raises(KernelError, match=f"NaN.*{place}"):
            model.generate([1, 2, 3], max_tokens=3, **options)
    with pytest.raises(KernelError, match=place):
        model.logits([1, 2, 3])


def test_the_next_request_works_after_a_nan(backend, load_on, tmp_path):
    def poison(tensors):
        # All ones is the bit pattern of an empty mailbox.
        tensors["model.embed_tokens.weight"][7].view(torch.int16).fill_(-1)

    edit_tensors(write_model(tmp_path), poison)
    model = load_on(backend, tmp_path)
    expected = model.generate([1, 2, 3], max_tokens=2).token_ids
    with pytest.raises(KernelError, match="the embedding"):
        model.generate([1, 7, 3], max_tokens=2)
    assert model.generate([1, 2, 3], max_tokens=2).token_ids == expected
