"""Tokens into text, with scripted tokens."""

import itertools
import re
from types import SimpleNamespace

import pytest
from checkpoints import make_tokenizer
from hypothesis import given
from hypothesis import strategies as st

from monokernel.flight import Token
from monokernel.job import Job
from monokernel.stops import StopScanner
from monokernel.streaming import chunks, collect
from monokernel.text import Detokenizer, ReplyText, special_ids

TEXT = st.text(st.sampled_from("the fox\n,é漢🙂"), max_size=40)
BYTE_LEVEL = make_tokenizer("byte-level")


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request):
    return make_tokenizer(request.param)


def deltas(tokenizer, prompt, reply, stops=()):
    """The reply's tokens are those that follow the prompt's in the whole text."""
    head = tokenizer.encode(prompt)
    whole = tokenizer.encode(prompt + reply)
    assert whole[: len(head)] == head
    return scripted(tokenizer, head, whole[len(head) :], stops)


def scripted(tokenizer, prompt, tokens, stops=()):
    text, pieces = ReplyText(Detokenizer(tokenizer, special_ids(tokenizer), prompt), stops), []
    for token in tokens:
        pieces.append(text.add_all([token])[0])
        if text.stopped:
            break
    return [piece for piece in [*pieces, text.flush()] if piece], text.stopped


def test_a_character_split_over_tokens_is_one_delta(tokenizer):
    assert deltas(tokenizer, "hello", "🙂漢") == (["🙂", "漢"], False)


@pytest.mark.parametrize("prompt", ["hello", "hello<|turn|>", "漢漢漢"])
def test_a_leading_space_is_kept(tokenizer, prompt):
    assert "".join(deltas(tokenizer, prompt, " the fox")[0]) == " the fox"


@given(text=TEXT, data=st.data())
def test_prompt_and_reply_are_the_decoded_whole(tokenizer, text, data):
    ids = tokenizer.encode(text)
    whole = tokenizer.decode(ids, skip_special_tokens=True)
    prompts = {cut: tokenizer.decode(ids[:cut], skip_special_tokens=True) for cut in range(1, len(ids) + 1)}
    cut = data.draw(st.sampled_from([cut for cut, prompt in prompts.items() if whole.startswith(prompt)]))
    assert prompts[cut] + "".join(scripted(tokenizer, ids[:cut], ids[cut:])[0]) == whole


@given(st.lists(st.integers(0, 299), max_size=25))
def test_any_bytes_stream_as_they_decode(tokens):
    assert "".join(scripted(BYTE_LEVEL, [0], tokens)[0]) == BYTE_LEVEL.decode(tokens, skip_special_tokens=True)


@given(text=TEXT, stops=st.lists(st.text(st.sampled_from("the fo漢"), min_size=1, max_size=4), min_size=1, max_size=12))
def test_no_part_of_a_stop_string_is_emitted(tokenizer, text, stops):
    pieces, stopped = deltas(tokenizer, "hello", " " + text, stops)
    reply, rest = "".join(pieces), (" " + text).removeprefix("".join(pieces))
    assert reply + rest == " " + text
    assert not any(stop in reply for stop in stops)
    assert stopped == any(stop in " " + text for stop in stops)
    assert rest.startswith(tuple(stops)) if stopped else rest == ""


def test_held_text_is_emitted_when_the_reply_ends(tokenizer):
    pieces, stopped = deltas(tokenizer, "hello", " the lazy", stops=["lazy dog"])
    assert ("".join(pieces), pieces[-1], stopped) == (" the lazy", "lazy", False)


def test_a_dozen_stops_with_a_special_token(tokenizer):
    stops = [f" no{number}." for number in range(10)] + ["<|turn|>", " fox</s>"]
    for stop in stops:
        pieces, stopped = deltas(tokenizer, "hello", f" the dog<s>{stop} and", stops)
        assert ("".join(pieces), stopped) == (" the dog", True)


def test_a_special_token_does_not_hide_a_stop_string(tokenizer):
    pieces, stopped = deltas(tokenizer, "hello", " the<s> dog and", stops=["e dog"])
    assert ("".join(pieces), stopped) == (" th", True)


PIECES = st.lists(st.tuples(st.text("ab<", max_size=3), st.booleans()), max_size=12)


@given(PIECES, st.lists(st.text("ab<", min_size=2, max_size=5), min_size=1, max_size=3))
def test_the_scanner_holds_back_no_more_than_it_must(pieces, stops):
    scanner, given_out, seen = StopScanner(stops), "", []

    def text(chars, hidden_too=False):
        return "".join(char for char, shown in chars if shown or hidden_too)

    for piece, shown in pieces:
        given_out += scanner.add(piece, shown)
        seen += [(char, shown) for char in piece]
        tails = [(at, text(seen[at:], hidden_too)) for at in range(len(seen)) for hidden_too in (True, False)]
        whole = [at for at, tail in tails if tail.startswith(tuple(stops))]
        begun = [at for at, tail in tails if tail and any(stop.startswith(tail) for stop in stops)]
        assert (given_out, scanner.found is not None) == (text(seen[: (whole or begun or [len(seen)])[0]]), bool(whole))
        if whole:
            break


def test_hidden_tokens_after_the_start_of_a_stop(tokenizer):
    """They never settle it, and must not pile up."""
    pieces, stopped = deltas(tokenizer, "hello", " the" + "</s>" * 3000 + " dog", stops=["e dog"])
    assert ("".join(pieces), stopped) == (" th", True)


@pytest.mark.parametrize(("batches", "rate"), [([1, 1, 1], 1), ([5, 1, 3], 2), ([4], 4), ([1], 0)])
def test_the_decode_rate(monkeypatch, batches, rate):
    """A batch arrives each second."""
    clock = itertools.count(1)
    monkeypatch.setattr("monokernel.streaming.time", SimpleNamespace(perf_counter=lambda: next(clock)))
    stats = collect(chunks(Job([0]), ([Token(7, True, [])] * size for size in batches), None, started=0)).stats
    assert (stats.tokens_per_second, stats.time_to_first_token) == (rate, 1)


def test_a_stop_string_ends_a_request(model):
    options = {"max_tokens": 60, "temperature": 1, "seed": 2, "ignore_eos": True}
    whole = model.generate("the fox", **options)
    stop = re.search("[a-z]{2,}", whole.text[20:])[0]
    stopped = model.generate("the fox", stop=stop, **options)
    assert (stopped.text, stopped.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert stopped.token_ids == whole.token_ids[: stopped.stats.generated_tokens]
    assert stop in model.tokenizer.decode(stopped.token_ids, skip_special_tokens=True)
    assert stop not in model.tokenizer.decode(stopped.token_ids[:-1], skip_special_tokens=True)
