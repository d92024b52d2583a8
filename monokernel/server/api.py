"""What every API's adapter is: a body becomes a prompt and options, and chunks become its replies."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from secrets import token_hex
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from monokernel.errors import ContextError, KernelError, NotEnoughMemoryError, QueueFullError, one_line
from monokernel.model import Model
from monokernel.outputs import Chunk, ToolCall
from monokernel.prompts import Prompt

Json = dict[str, Any]
Event = tuple[str | None, Json | str]  # a server-sent event's name and data
MOST_STOPS, LONGEST_STOP = 256, 1024
Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
Stops = Annotated[list[Stop], Field(max_length=MOST_STOPS)]


class HttpError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def of(cls, error: BaseException) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, ValidationError):
            first = max(error.errors(include_input=False), key=lambda found: len(found["loc"]))
            return cls(400, f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}")
        if isinstance(error, ContextError):
            # Claude Code shortens its conversation when it reads these words.
            message = f"prompt is too long: {error.length} tokens > {error.limit} maximum"
            return cls(400, message, "context_length_exceeded")
        if isinstance(error, QueueFullError):
            return cls(429, str(error))
        if isinstance(error, ValueError | TypeError):
            return cls(400, one_line(error))
        known = isinstance(error, KernelError | NotEnoughMemoryError)
        return cls(500, one_line(error) if known else f"internal error: {type(error).__name__}")


class Sampling(BaseModel):
    """The options that the APIs name alike. Unknown fields are ignored."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=MOST_STOPS)] | None = None
    ignore_eos: bool | None = None
    speculate: bool | None = None

    def options(self) -> Json:
        return {name: getattr(self, name) for name in Sampling.model_fields}


class Body(Sampling):
    model: str | None = None
    stream: bool | None = None


class Api(ABC):
    """One request. A subclass's constructor sets `prompt` and `options`, or raises."""

    prompt: Prompt
    options: Json
    parallel_calls = True

    def __init__(self, body: Body, model: Model, id_prefix: str) -> None:
        self.streams, self.model_name = bool(body.stream), body.model or model.name
        self.id, self.created = id_prefix + token_hex(12), int(time.time())

    @abstractmethod
    def whole(self, reply: Chunk) -> Json:
        """The answer to a request that does not stream."""

    @abstractmethod
    def opening(self, first: Chunk) -> Iterator[Event]: ...

    @abstractmethod
    def delta(self, chunk: Chunk) -> Iterator[Event]: ...

    @abstractmethod
    def closing(self, reply: Chunk) -> Iterator[Event]:
        """Tool calls are sent here, so that the parts of a reply have one order however it arrived."""

    def calls(self, reply: Chunk) -> list[ToolCall]:
        return reply.tool_calls if self.parallel_calls else reply.tool_calls[:1]

    def failure(self, error: HttpError) -> Iterator[Event]:
        """For a stream that has begun."""
        yield None, self.error_body(error)

    def streams_refusal(self, error: HttpError) -> bool:
        """Whether clients expect this refusal as a stream, and not as a status."""
        return False

    @staticmethod
    def error_body(error: HttpError) -> Json:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(error.status, "invalid_request_error")
        return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


def refuse_unless(condition: object, what: str) -> None:
    if not condition:
        raise HttpError(400, f"{what} is not supported")


def text_of(content: str | list[Json] | None, between: str = "") -> str:
    """Leaving out a picture or a file would change the answer."""
    if not isinstance(content, list):
        return content or ""
    texts: list[Any] = [part.get("text", part.get("refusal")) for part in content]
    for part, text in zip(content, texts, strict=True):
        refuse_unless(isinstance(text, str), f"content of type {part.get('type')!r}")
    return between.join(texts)


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def schema_of(format: Json | None) -> Any:
    """From one of OpenAI's response formats."""
    kind = (format or {}).get("type", "text")
    refuse_unless(kind in ("text", "json_object", "json_schema"), f"the response format {kind!r}")
    if not format or kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    holder = format.get("json_schema", format)
    refuse_unless(isinstance(holder, dict) and "schema" in holder, "a json_schema format with no schema")
    return holder["schema"]


def effort_arguments(effort: str | None) -> Json:
    """For the chat template. Each family reads one of the two."""
    return {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}
