"""Turns a prompt, in any of its forms, into token ids."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from monokernel.errors import PromptError, one_line


class Array(Protocol):
    def tolist(self) -> Any: ...


Prompt = str | Sequence[int] | Array | Sequence[Mapping[str, Any]]


def encode(prompt: Prompt, tokenizer: PreTrainedTokenizerBase | None, template_kwargs: Mapping[str, Any]) -> Prompt:
    """Ids pass through, for check_ids()."""
    is_chat = isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
    if template_kwargs and not is_chat:
        raise ValueError("chat_template_kwargs needs a prompt of chat messages")
    if not (is_chat or isinstance(prompt, str)):
        return prompt
    if tokenizer is None:
        raise PromptError("this checkpoint has no tokenizer.json, so the prompt must be token ids")
    text = prompt if isinstance(prompt, str) else _render_chat(prompt, tokenizer, template_kwargs)
    if not text:
        raise PromptError("the prompt is empty")
    _check_unicode(text, "prompt")
    # A template writes its own special tokens, and so may a user: there is never a second BOS.
    has_specials = is_chat or bool(tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    ids: list[int] = tokenizer.encode(text, add_special_tokens=not has_specials, verbose=False)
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


def _render_chat(messages: Any, tokenizer: PreTrainedTokenizerBase, template_kwargs: Mapping[str, Any]) -> str:
    if not tokenizer.chat_template:
        raise PromptError("this model has no chat template; give the prompt as a string")
    messages = [_plain_message(index, message) for index, message in enumerate(messages)]
    continues = template_kwargs.get("continue_final_message")
    arguments = {"add_generation_prompt": not continues, **template_kwargs, "tokenize": False}
    try:
        return str(tokenizer.apply_chat_template(messages, **arguments))
    except (TemplateError, TypeError, ValueError) as error:
        raise PromptError(f"the chat template refused these messages: {one_line(error)}") from error


def _plain_message(index: int, message: Any) -> dict[str, Any]:
    """Templates render a missing field as nothing and a list as its repr, without complaint."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f"message {index} must be a mapping with a role and a content")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list | tuple) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise PromptError(f"the content of message {index} must be a string, or a list of text parts")
    return {**message, "content": content}
