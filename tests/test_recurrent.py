"""Gated DeltaNet's state: going back after wrong guesses, and snapshots for the prefix cache."""

import math

import pytest
import torch
from checkpoints import edit_tensors, error_ratio, hybrid, make_tokenizer, random_ids, write_model
from helpers import SAMPLERS, cached, limit_prefill, outcome, with_free_rows

from monokernel import KernelError, NotEnoughMemoryError
from monokernel._core import MAX_ROWS, Stage
from monokernel.kv_cache import state_pages
from monokernel.options import Settings
from monokernel.prefill import PrefillChunk
from monokernel.state_cache import MOST_LASTING, MOST_PASSING

# As Qwen's does, it keeps reasoning only after the user's last message.
TEMPLATE = (
    "{% set last = namespace(user=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' and loop.index0 > last.user %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|turn|>{% endfor %}{# tools #}"
    "{% if add_generation_prompt %}assistant:<think>{% endif %}"
)


@pytest.fixture
def caching(fast_backend, load_on, case_folder):
    return lambda **options: load_on(fast_backend, case_folder("qwen3_5"), prefix_cache=True, **options)


def continued(model, ids):
    """Logits that depend on all of the state which the cache has for the ids."""
    return model.engine.logits([*ids, 1, 2, 3], skip=len(ids))


@pytest.mark.parametrize("accepted", range(MAX_ROWS))
def test_each_number_of_accepted_guesses(caching, accepted):
    """The limit leaves room for seven guesses, and one more step after the last of them."""
    ids, options = random_ids(12), {"max_tokens": 10, "logprobs": 0, **SAMPLERS["sampled"]}
    plain_model, model = caching(), with_free_rows(caching())
    plain = plain_model.generate(ids, speculate=False, **options)
    prediction = [token + (index == accepted + 1) for index, token in enumerate(plain.token_ids)]
    guessed = model.generate(ids, prediction=prediction, **options)
    assert outcome(guessed) == outcome(plain)
    assert guessed.stats.steps <= 10 - accepted
    whole = ids + plain.token_ids
    assert torch.equal(continued(model, whole), continued(plain_model, whole))
    assert cached(model, [*whole, 1]) == len(whole) - 1


def test_guesses_on_every_back_end(backend, load_on, case_folder):
    model = with_free_rows(load_on(backend, case_folder("qwen3_5"), prefix_cache=True))
    options = {"max_tokens": 7, "logprobs": 0, **SAMPLERS["sampled"]}
    plain = model.generate([1, 2, 3], speculate=False, **options)
    guessed = model.generate([1, 2, 3], prediction=[*plain.token_ids[:3], 0, *plain.token_ids[4:]], **options)
    assert outcome(guessed) == outcome(plain)
    assert (guessed.stats.cached_tokens, guessed.stats.steps < 7) == (2, True)


def test_a_reply_that_stops_among_the_guesses(caching):
    ids, options = random_ids(12), {"max_tokens": 20, **SAMPLERS["sampled"]}
    plain_model, model = caching(), with_free_rows(caching())
    tokens = caching().generate(ids, **options).token_ids
    kept = plain_model.generate(ids, speculate=False, stop_token_ids=[tokens[4]], **options).token_ids
    assert model.generate(ids, prediction=tokens, stop_token_ids=[tokens[4]], **options).token_ids == kept
    # This many more tokens go through prefill, which must also leave out the guesses.
    for more in ([], random_ids(200)):
        assert torch.equal(continued(model, ids + kept + more), continued(plain_model, ids + kept + more))


def test_a_recurrent_draft_model(fast_backend, load_on, case_folder):
    """In FP8 it is a little off, so some of its guesses are wrong."""
    folder, options = case_folder("qwen3_5"), {"max_tokens": 120, **SAMPLERS["sampled"]}
    model = with_free_rows(load_on(fast_backend, folder, folder, prefix_cache=True))
    for ids in (random_ids(5), random_ids(300, seed=1)):
        plain, guessed = (model.generate(ids, speculate=speculate, **options) for speculate in (False, True))
        assert outcome(guessed) == outcome(plain)
        assert 16 < guessed.stats.steps < 45


@pytest.mark.parametrize("length", [3, 40, 257, 400])
def test_equal_one_shorter_and_one_longer(caching, case_folder, length):
    for change, expected in [(0, length - 1), (-1, 0), (1, length - 1)]:
        model, ids = caching(), [*random_ids(length), 41]
        assert cached(model, ids[:length], max_tokens=5) == 0
        prompt = ids[: length + change]
        assert error_ratio(model, case_folder("qwen3_5"), prompt + random_ids(40, seed=1), skip=len(prompt) - 1) <= 1.0
        assert cached(model, prompt) == expected


def test_a_repeat_gives_the_same_tokens(caching):
    model, options = caching(), {"max_tokens": 30, "logprobs": 0, **SAMPLERS["sampled"]}
    for ids in (random_ids(20, seed=1), random_ids(600, seed=2)):
        first, again = (model.generate(ids, **options) for _ in range(2))
        assert (outcome(again), again.stats.cached_tokens) == (outcome(first), len(ids) - 1)


@pytest.mark.parametrize("words", [2, 150])
def test_a_next_turn_that_drops_the_reasoning(fast_backend, load_on, tmp_path, words):
    """Only what follows the last shared message is computed again, even after many rounds of tool calls."""
    make_tokenizer(template=TEMPLATE).save_pretrained(write_model(tmp_path, "qwen3_5"))
    model = load_on(fast_backend, tmp_path, prefix_cache=True)

    def length(messages):
        return len(model.encode(messages, Settings(chat_template_kwargs={"add_generation_prompt": False}))[0])

    history = [{"role": "user", "content": "the fox " * words}]
    assert cached(model, history, max_tokens=9) == 0
    for _ in range(MOST_LASTING + MOST_PASSING + 1):
        shared = length(history)
        history += [
            {"role": "assistant", "reasoning_content": "hmm", "content": "dog"},
            {"role": "tool", "content": "ok"},
        ]
        assert cached(model, history, max_tokens=9) == shared
    history += [{"role": "user", "content": "stop"}]
    ids = model.encode(history, Settings())[0]
    assert error_ratio(model, tmp_path, ids, skip=len(ids) - 30) <= 1.0
    assert cached(model, history) == length(history[:1])


@pytest.mark.parametrize("lengths", [(70, 70), (300, 500)])
def test_a_shared_start_is_kept_from_its_second_use(caching, case_folder, lengths):
    model, start = caching(), random_ids(lengths[0])
    prompts = [[*start, 40 + seed, *random_ids(lengths[1], seed=seed)] for seed in range(3)]
    model.engine.backend.longest_by_rows = 200
    assert [cached(model, prompt) for prompt in prompts] == [0, 0, len(start)]
    assert error_ratio(model, case_folder("qwen3_5"), start + random_ids(40, seed=9), skip=len(start)) <= 1.0


def test_a_long_conversation_survives_a_short_one(caching):
    model, long = caching(), random_ids(1500)
    reply = model.generate(long, max_tokens=50).token_ids
    model.generate([*long[:10], 41, 42], max_tokens=50)
    assert cached(model, long + reply + [5, 6, 7]) == 1549


def test_an_interrupted_prefill_leaves_no_half_state(caching, monkeypatch):
    model, other, ids, gate = caching(), caching(), random_ids(700), PrefillChunk._gate
    for one in (model, other):
        limit_prefill(one, chunk_tokens=300)

    def interrupt(chunk, *arguments):
        if chunk._start:
            raise KeyboardInterrupt
        return gate(chunk, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(PrefillChunk, "_gate", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.generate(ids, max_tokens=1)
    assert torch.equal(continued(model, ids), continued(other, ids))
    assert cached(model, ids) == 300


def test_a_stall_leaves_no_state(caching, fast_backend):
    model, ids = caching(), random_ids(30)
    reply = model.generate(ids, max_tokens=5).token_ids
    expected = continued(model, ids + reply)
    counts = model.engine.target.weights.plan[:, Stage.DELTA_IN.value, 1]
    owned, usual_timeout = counts.clone(), fast_backend.timeout
    counts[counts.argmax()], fast_backend.timeout = 0, 0.2
    with pytest.raises(KernelError, match="the recurrence of layer 0"):
        model.generate([*ids, *reply, 1], max_tokens=5)
    counts[:], fast_backend.timeout = owned, usual_timeout
    assert torch.equal(continued(model, ids + reply), expected)


def test_a_nan_in_a_guess_does_not_enter_the_state(fast_backend, load_on, tmp_path):
    name = "model.language_model.embed_tokens.weight"
    edit_tensors(write_model(tmp_path, "qwen3_5"), lambda tensors: tensors[name][41].fill_(math.nan))
    model, options = with_free_rows(load_on(fast_backend, tmp_path)), {"max_tokens": 30, "logit_bias": {41: -100}}
    plain = model.generate([1, 2, 3], speculate=False, **options).token_ids
    assert model.generate([1, 2, 3], prediction=[*plain[:12], 41], **options).token_ids == plain


def test_states_count_against_the_memory(caching):
    model = caching(max_memory=9_000_000)
    cache = model.engine.target.cache
    assert state_pages(model.engine.target.shape) >= 1
    for seed in range(8):
        model.generate(random_ids(model.max_context - 1 if seed % 2 else 90, seed=seed), max_tokens=1)
        assert cache.live_pages <= cache.capacity
    with pytest.raises(NotEnoughMemoryError):
        caching(max_memory=3_000_000)


@pytest.mark.parametrize("kinds", ["FLL", "LLL"])
def test_any_order_of_layers(fast_backend, load_on, tmp_path, kinds):
    folder = write_model(tmp_path, "qwen3_5", **hybrid(kinds, 3, 3, 8, 5))
    assert error_ratio(load_on(fast_backend, folder), folder, random_ids(300), skip=280) <= 1.0
