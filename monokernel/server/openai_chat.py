"""OpenAI's chat completions."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Field

from monokernel.model import Model
from monokernel.outputs import Chunk, ToolCall
from monokernel.server.api import (
    Api,
    Body,
    Event,
    Json,
    Stop,
    Stops,
    arguments_of,
    effort_arguments,
    refuse_unless,
    schema_of,
    text_of,
)


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Prediction(BaseModel):
    content: str | list[Json]


class CompletionBody(Body):
    """What chat and plain completions share."""

    max_tokens: int | None = None
    stop: Stop | Stops | None = None
    n: int | None = None
    stream_options: StreamOptions | None = None
    prediction: Prediction | None = None
    response_format: Json | None = None

    def options(self) -> Json:
        refuse_unless(self.n in (None, 1), "n other than 1")
        return super().options() | {
            "max_tokens": self.max_tokens,
            "stop": [stop for stop in (self.stop if isinstance(self.stop, list) else [self.stop]) if stop] or None,
            "prediction": self.prediction and text_of(self.prediction.content),
            "json_schema": schema_of(self.response_format),
        }


class Message(BaseModel):
    role: str
    content: str | list[Json] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def plain(self) -> Json:
        return self.model_dump(include={"tool_calls", "tool_call_id", "name"}, exclude_none=True) | {
            "role": "system" if self.role == "developer" else self.role,
            "content": text_of(self.content, "\n"),
            **({"reasoning_content": thought} if (thought := self.reasoning_content or self.reasoning) else {}),
        }


class ChatBody(CompletionBody):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    functions: Any = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, bool | int | str | None] = Field(default_factory=dict)


class Completions(Api):
    """The envelope that both kinds of completion have."""

    kinds: tuple[str, str]  # of a whole answer and of a part

    def __init__(self, body: CompletionBody, model: Model, id_prefix: str) -> None:
        super().__init__(body, model, id_prefix)
        self._wanted, self._tokenizer = body.stream_options or StreamOptions(), model.tokenizer

    def envelope(self, choice: Json | None) -> Json:
        choices = [] if choice is None else [{"index": 0, "logprobs": None, "finish_reason": None} | choice]
        kind = self.kinds[self.streams]
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model_name, "choices": choices}

    def usage(self, reply: Chunk) -> Json:
        stats = reply.stats
        usage = {
            "prompt_tokens": stats.prompt_tokens,
            "completion_tokens": stats.generated_tokens,
            "total_tokens": stats.prompt_tokens + stats.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
        }
        return {"usage": usage, "timings": vars(stats)}

    def part(self, choice: Json, chunk: Chunk) -> Event:
        return None, self.envelope(choice) | (self.usage(chunk) if self._wanted.continuous_usage_stats else {})

    def ending(self, choice: Json, reply: Chunk) -> Iterator[Event]:
        yield None, self.envelope(choice | {"finish_reason": reply.finish_reason})
        if self._wanted.include_usage:
            yield None, self.envelope(None) | self.usage(reply)
        yield None, "[DONE]"

    def token_text(self, token: int) -> str:
        assert self._tokenizer is not None
        return str(self._tokenizer.decode([token]))


class Chat(Completions):
    kinds = ("chat.completion", "chat.completion.chunk")

    def __init__(self, raw: bytes, model: Model) -> None:
        body = ChatBody.model_validate_json(raw)
        super().__init__(body, model, "chatcmpl-")
        refuse_unless(not body.functions, "`functions`, the older form of `tools`,")
        # transformers takes these for itself, and one of them is a template's source.
        for name in body.chat_template_kwargs:
            refuse_unless(not name.startswith(("chat_template", "return_", "token")), f"chat_template_kwargs.{name}")
        self.prompt = [message.plain() for message in body.messages]
        self.parallel_calls = body.parallel_tool_calls is not False
        self.options = body.options() | {
            "max_tokens": body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
            "chat_template_kwargs": effort_arguments(body.reasoning_effort) | body.chat_template_kwargs,
        }

    def whole(self, reply: Chunk) -> Json:
        message: Json = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else "")}
        message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        message |= {"tool_calls": list(map(_call, self.calls(reply)))} if reply.tool_calls else {}
        choice = {"message": message, "logprobs": self._logprobs(reply), "finish_reason": reply.finish_reason}
        return self.envelope(choice) | self.usage(reply)

    def opening(self, first: Chunk) -> Iterator[Event]:
        yield None, self.envelope({"delta": {"role": "assistant"}})

    def delta(self, chunk: Chunk) -> Iterator[Event]:
        delta = {name: text for name, text in [("reasoning_content", chunk.reasoning), ("content", chunk.text)] if text}
        if delta or chunk.logprobs:
            yield self.part({"delta": delta, "logprobs": self._logprobs(chunk)}, chunk)

    def closing(self, reply: Chunk) -> Iterator[Event]:
        for index, call in enumerate(self.calls(reply)):
            yield None, self.envelope({"delta": {"tool_calls": [{"index": index} | _call(call)]}})
        yield from self.ending({"delta": {} if reply.text or reply.tool_calls else {"content": ""}}, reply)

    def _logprobs(self, chunk: Chunk) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            return {"token": (text := self.token_text(token)), "logprob": logprob, "bytes": list(text.encode())}

        if chunk.logprobs is None:
            return None
        tops = [[entry(*pair) for pair in one.top.items()] for one in chunk.logprobs]
        pairs = zip(chunk.logprobs, tops, strict=True)
        return {"content": [entry(one.token_id, one.logprob) | {"top_logprobs": top} for one, top in pairs]}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_of(call)}}
