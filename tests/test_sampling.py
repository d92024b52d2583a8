"""Sampled frequencies follow transformers' filters."""

import pytest
import torch
from checkpoints import edit_json, edit_tensors, write_model
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import monokernel

PROMPT = [3, 9, 4, 17]
DRAWS = 1500
# In transformers' order.
FILTERS = {
    "repetition_penalty": RepetitionPenaltyLogitsProcessor,
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}
OPTIONS = [
    {"temperature": 1.0},
    {"temperature": 0.5},
    {"temperature": 1.0, "top_k": 5},
    {"temperature": 1.0, "top_p": 0.61},
    {"temperature": 1.0, "min_p": 0.3},
    {"temperature": 1.0, "repetition_penalty": 3.0},
    {"temperature": 2.0, "top_k": 11, "top_p": 0.8},
    {"temperature": 1.5, "top_k": 30, "top_p": 0.91, "min_p": 0.2, "repetition_penalty": 1.5},
]


@pytest.fixture(scope="module", params=["peaked", "tied", "flat"])
def distribution(request, tmp_path_factory):
    def reshape(tensors):
        head = tensors["lm_head.weight"]
        if request.param != "peaked":
            head.copy_(head[torch.arange(len(head)) % (12 if request.param == "tied" else 1)])

    folder = write_model(tmp_path_factory.mktemp("sampling"), "qwen3", vocab_size=48, num_hidden_layers=1, head_dim=8)
    edit_tensors(folder, reshape)
    return folder


def probabilities(logits, options):
    scores = logits.cpu()[None]
    for name, kind in FILTERS.items():
        if name in options:
            scores = kind(options[name])(torch.tensor([PROMPT]), scores)
    return scores[0].double().softmax(-1)


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: ",".join(f"{k}={v}" for k, v in options.items()))
def test_frequencies(fast_backend, load_on, distribution, options, monkeypatch):
    # transformers leaves the order of ties at the edge of the nucleus to torch.sort.
    monkeypatch.setattr(torch, "sort", lambda x, descending: x.sort(descending=descending, stable=True))
    model = load_on(fast_backend, distribution)
    expected = DRAWS * probabilities(model.logits(PROMPT)[-1], options)
    draws = [model.generate(PROMPT, max_tokens=1, seed=seed, **options).token_ids[0] for seed in range(DRAWS)]
    counts = torch.bincount(torch.tensor(draws), minlength=len(expected)).double()
    assert counts[expected == 0].sum() == 0
    rare = expected < 5
    bins = [(counts[token], expected[token]) for token in (~rare).nonzero()[:, 0]]
    bins += [(counts[rare].sum(), expected[rare].sum())] if expected[rare].sum() > 0 else []
    assert chisquare(*zip(*bins, strict=True)).pvalue > 1e-4


def test_filters_on_each_platform(backend, load_on, case_folder):
    model = load_on(backend, case_folder("qwen3"))
    options = {"temperature": 2.0, "top_k": 6, "top_p": 0.7, "min_p": 0.1, "repetition_penalty": 1.3}
    allowed = probabilities(model.logits(PROMPT)[-1], options) > 0
    drawn = {model.generate(PROMPT, max_tokens=1, seed=seed, **options).token_ids[0] for seed in range(8)}
    assert len(drawn) > 1
    assert allowed[list(drawn)].all()


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-4}, {"temperature": 1e-40}]
)
def test_the_narrowest_filters_are_greedy(model, narrow):
    assert (
        model.generate(PROMPT, max_tokens=20, **{"temperature": 1} | narrow).token_ids
        == model.generate(PROMPT, max_tokens=20).token_ids
    )


def test_a_padding_row_is_never_chosen(folder):
    def favour_padding(tensors):
        tensors["lm_head.weight"][300:] *= 50

    edit_tensors(folder, favour_padding)
    with monokernel.load(folder) as model:
        assert model.logits(PROMPT).argmax(-1).min() >= len(model.tokenizer) == 300
        for temperature in (0, 5):
            assert max(model.generate(PROMPT, max_tokens=50, temperature=temperature, ignore_eos=True).token_ids) < 300


def test_defaults_come_from_the_generation_config(folder, model):
    defaults = {"temperature": 1.7, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.1}
    common = {"max_tokens": 25, "seed": 3, "ignore_eos": True}
    edit_json(folder / "generation_config.json", do_sample=True, **defaults)
    with monokernel.load(folder, device="cpu") as sampling:
        assert sampling.generate(PROMPT, **common).token_ids == model.generate(PROMPT, **common, **defaults).token_ids
        assert sampling.generate(PROMPT, **common).token_ids != model.generate(PROMPT, **common).token_ids
    edit_json(folder / "generation_config.json", do_sample=False, repetition_penalty=...)
    with monokernel.load(folder, device="cpu") as greedy:
        assert greedy.generate(PROMPT, **common).token_ids == model.generate(PROMPT, **common).token_ids
