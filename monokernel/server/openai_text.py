"""OpenAI's plain completions, with filling in the middle."""

from collections.abc import Iterator
from typing import Any

from pydantic import StrictInt

from monokernel.model import Model
from monokernel.outputs import Chunk
from monokernel.server.api import Event, HttpError, Json, refuse_unless
from monokernel.server.openai_chat import CompletionBody, Completions

DEFAULT_TOKENS = 16  # OpenAI's
FILL_MARKS = [("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"), ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")]
FILL_ENDS = ["<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<fim_pad>", "<file_sep>"]


class TextBody(CompletionBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    suffix: str | None = None
    logprobs: int | None = None
    echo: bool | None = None
    best_of: int | None = None


class Text(Completions):
    kinds = ("text_completion", "text_completion")

    def __init__(self, raw: bytes, model: Model) -> None:
        body = TextBody.model_validate_json(raw)
        super().__init__(body, model, "cmpl-")
        refuse_unless(not body.echo and body.best_of in (None, 1), "echo or best_of")
        prompt: Any = body.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            refuse_unless(len(prompt) == 1, "more than one prompt")
            prompt = prompt[0]
        self.prompt, self.options = prompt, body.options() | {"logprobs": body.logprobs}
        if body.max_tokens is None:
            self.options["max_tokens"] = DEFAULT_TOKENS
        if body.suffix:
            added = model.tokenizer.get_added_vocab() if model.tokenizer is not None else {}
            if not (marks := next((marks for marks in FILL_MARKS if marks[0] in added), None)):
                raise HttpError(400, f"suffix needs a model with fill-in-the-middle tokens, and {model.name} has none")
            refuse_unless(isinstance(prompt, str), "suffix with a prompt of token ids")
            self.prompt = f"{marks[0]}{prompt}{marks[1]}{body.suffix}{marks[2]}"
            ends = [added[mark] for mark in (*marks, *FILL_ENDS) if mark in added]
            self.options["stop_token_ids"] = [*ends, *(body.stop_token_ids or ())]

    def whole(self, reply: Chunk) -> Json:
        return self.envelope(self._choice(reply) | {"finish_reason": reply.finish_reason}) | self.usage(reply)

    def opening(self, first: Chunk) -> Iterator[Event]:
        yield from ()

    def delta(self, chunk: Chunk) -> Iterator[Event]:
        if chunk.text or chunk.logprobs:
            yield self.part(self._choice(chunk), chunk)

    def closing(self, reply: Chunk) -> Iterator[Event]:
        return self.ending({"text": ""}, reply)

    def _choice(self, chunk: Chunk) -> Json:
        logprobs = None
        if chunk.logprobs is not None:
            logprobs = {
                "tokens": [self.token_text(one.token_id) for one in chunk.logprobs],
                "token_logprobs": [one.logprob for one in chunk.logprobs],
                "top_logprobs": [{self.token_text(token): p for token, p in one.top.items()} for one in chunk.logprobs],
            }
        return {"text": chunk.text, "logprobs": logprobs}
