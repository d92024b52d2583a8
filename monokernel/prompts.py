"""Turns a prompt, in any of its forms, into token ids."""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, Protocol

import numpy as np
from transformers import PreTrainedTokenizerBase

from monokernel.errors import PromptError

REMEMBERED_CHARACTERS = 2_000_000


class Array(Protocol):
    def tolist(self) -> Any: ...


Prompt = str | Sequence[int] | Array | Sequence[Mapping[str, Any]]


def is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


class Encoder:
    """Tokenises text, and remembers the parts of recent conversations so that only what is new takes time.

    A tokenizer splits at its special tokens before anything else, so a text can be cut in front of any of them.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, remembers: bool) -> None:
        self._tokenizer = tokenizer
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.special]
        marks = [token.content for token in added if not (token.lstrip or token.single_word or token.normalized)]
        self._marks = re.compile("|".join(map(re.escape, marks))) if marks and remembers else None
        self._parts: OrderedDict[str, list[int]] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def raw(self, text: str) -> list[int]:
        """A user may write the BOS token: there is never a second."""
        has_specials = bool(self._tokenizer.bos_token and text.startswith(self._tokenizer.bos_token))
        return self._encode(text, add_special_tokens=not has_specials)

    def rendered(self, text: str) -> list[int]:
        """A template writes its own special tokens."""
        if self._marks is None:
            return self._encode(text, add_special_tokens=False)
        cuts = [0, *(mark.start() for mark in self._marks.finditer(text, 1)), len(text)]
        return list(chain.from_iterable(self._part(text[start:end]) for start, end in pairwise(cuts)))

    def _part(self, text: str) -> list[int]:
        ids = self._parts.get(text) or self._encode(text, add_special_tokens=False)
        with self._lock:
            self._characters += 0 if text in self._parts else len(text)
            self._parts[text] = ids
            self._parts.move_to_end(text)
            while self._characters > REMEMBERED_CHARACTERS:
                self._characters -= len(self._parts.popitem(last=False)[0])
        return ids

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if not text:
            raise PromptError("the prompt is empty")
        _check_unicode(text, "prompt")
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ids


def encode_prediction(prediction: Any, tokenizer: PreTrainedTokenizerBase | None, vocabulary: int) -> list[int]:
    if isinstance(prediction, str) and prediction:
        if tokenizer is None:
            raise ValueError("this checkpoint has no tokenizer.json, so the prediction must be token ids")
        _check_unicode(prediction, "prediction")
        prediction = tokenizer.encode(prediction, add_special_tokens=False, verbose=False)
    try:
        return check_ids(prediction, vocabulary) if len(prediction) else []
    except (TypeError, PromptError) as error:
        raise ValueError(f"prediction must be text or token ids: {error}") from error


def check_ids(prompt: Any, vocabulary: int) -> list[int]:
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(ids, list | tuple | range):
        raise TypeError(f"a prompt is a string, token ids or a list of chat messages, not {type(prompt).__name__}")
    if len(ids) == 1 and isinstance(ids[0], list):  # a batch of one, as tokenizers return
        ids = ids[0]
    if len(ids) == 0:
        raise PromptError("the prompt is empty")
    try:
        packed = np.asarray(array("q", ids))  # a fraction of the time that checking 100,000 ids one by one takes
    except (TypeError, OverflowError) as error:
        raise TypeError(f"token ids are one flat sequence of integers: {error}") from error
    if any(isinstance(ids[index], bool) for index in np.flatnonzero(packed <= 1)):
        raise TypeError("token ids are one flat sequence of integers, and this has a bool")
    for token in (packed.min(), packed.max()):
        if not 0 <= token < vocabulary:
            raise PromptError(f"token id {token} is outside the vocabulary of {vocabulary}")
    checked: list[int] = packed.tolist()
    return checked


def _check_unicode(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"the {name} is not valid Unicode: {error}") from error
