"""Anthropic's Messages API."""

import re
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, Field

from monokernel.model import Model
from monokernel.outputs import Chunk, ToolCall
from monokernel.server.api import (
    Api,
    Body,
    Event,
    HttpError,
    Json,
    Stops,
    arguments_of,
    refuse_unless,
    schema_of,
    text_of,
)

# Claude Code starts its system prompt with a line that differs in every request, and would defeat the prefix cache.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
SIGNATURE = "unsigned"  # clients need a thinking block to have one
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", None: None}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}


class Block(BaseModel):
    type: str
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Json = {}
    tool_use_id: str | None = None
    content: str | list[Json] | None = None


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]

    def plain(self) -> list[Json]:
        """Tool results become messages of their own, ahead of any text."""
        blocks = [Block(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        message: Json = {
            "role": self.role,
            "content": "\n".join(block.text for block in blocks if block.type == "text"),
        }
        results = []
        for block in blocks:
            if block.type == "thinking":
                message["reasoning_content"] = block.thinking
            elif block.type == "tool_use":
                message.setdefault("tool_calls", []).append(
                    {"id": block.id, "name": block.name, "arguments": block.input}
                )
            elif block.type == "tool_result":
                results.append(
                    {"role": "tool", "tool_call_id": block.tool_use_id, "content": text_of(block.content, "\n")}
                )
            else:
                refuse_unless(block.type in ("text", "redacted_thinking"), f"content of type {block.type!r}")
        return results + [message] * bool(message["content"] or not results)


class Tool(BaseModel):
    name: str
    description: str = ""
    input_schema: Json | None = None


class Choice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(BaseModel):
    type: str


class OutputConfig(BaseModel):
    format: Json | None = None


class MessagesBody(Body):
    messages: list[Message] = Field(min_length=1)
    system: str | list[Json] | None = None
    max_tokens: int | None = None
    stop_sequences: Stops | None = None
    tools: list[Tool] | None = None
    tool_choice: Choice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None


class Messages(Api):
    def __init__(self, raw: bytes, model: Model) -> None:
        body = MessagesBody.model_validate_json(raw)
        super().__init__(body, model, "msg_")
        system = BILLING_LINE.sub("", text_of(body.system, "\n"))
        messages = [plain for message in body.messages for plain in message.plain()]
        self.prompt = [{"role": "system", "content": system}] * bool(system) + messages
        choice = body.tool_choice or Choice(type="auto")
        self.parallel_calls = not choice.disable_parallel_tool_use
        self.options = body.options() | {
            "max_tokens": body.max_tokens,
            "stop": body.stop_sequences or None,
            # Tools that Anthropic itself would run have no schema, and are not offered to the model.
            "tools": [
                {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
                for tool in body.tools or ()
                if tool.input_schema is not None
            ],
            "tool_choice": {"any": "required", "tool": {"name": choice.name}}.get(choice.type, choice.type),
            "json_schema": schema_of((body.output_config and body.output_config.format) or body.output_format),
            "chat_template_kwargs": {
                "enable_thinking": body.thinking is not None and body.thinking.type != "disabled",
                "continue_final_message": messages[-1]["role"] == "assistant" and bool(messages[-1]["content"]),
            },
        }
        self._open: str | None = None
        self._index = -1

    def whole(self, reply: Chunk) -> Json:
        content: list[Json] = [{"type": "thinking", "thinking": reply.reasoning, "signature": SIGNATURE}] * bool(
            reply.reasoning
        )
        content += [{"type": "text", "text": reply.text}] * bool(reply.text)
        content += map(_tool_use, self.calls(reply))
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self.model_name, "content": content}
        return message | _ending(reply) | {"usage": _usage(reply)}

    def opening(self, first: Chunk) -> Iterator[Event]:
        yield _event(
            "message_start", message=self.whole(first) | {"content": [], "stop_reason": None, "stop_sequence": None}
        )

    def delta(self, chunk: Chunk) -> Iterator[Event]:
        for kind, text in [("thinking", chunk.reasoning), ("text", chunk.text)]:
            if text and kind != self._open:
                yield from self._start({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            if text:
                yield self._delta(kind, **{kind: text})

    def closing(self, reply: Chunk) -> Iterator[Event]:
        for call in self.calls(reply):
            yield from self._start(_tool_use(call) | {"input": {}})
            yield self._delta("input_json", partial_json=arguments_of(call))
        yield from self._stop()
        yield _event("message_delta", delta=_ending(reply), usage=_usage(reply))
        yield _event("message_stop")

    def failure(self, error: HttpError) -> Iterator[Event]:
        yield "error", self.error_body(error)

    @staticmethod
    def error_body(error: HttpError) -> Json:
        return {
            "type": "error",
            "error": {"type": ERROR_TYPES.get(error.status, "invalid_request_error"), "message": str(error)},
        }

    def _start(self, block: Json) -> Iterator[Event]:
        yield from self._stop()
        self._open, self._index = block["type"], self._index + 1
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: str, **fields: str) -> Event:
        return _event("content_block_delta", index=self._index, delta={"type": f"{kind}_delta", **fields})

    def _stop(self) -> Iterator[Event]:
        if self._open == "thinking":
            yield self._delta("signature", signature=SIGNATURE)
        if self._open:
            yield _event("content_block_stop", index=self._index)


def _event(kind: str, **fields: object) -> Event:
    return kind, {"type": kind, **fields}


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _ending(reply: Chunk) -> Json:
    at_string = reply.stop_string is not None and reply.finish_reason == "stop"
    reason = "stop_sequence" if at_string else STOP_REASONS[reply.finish_reason]
    return {"stop_reason": reason, "stop_sequence": reply.stop_string if at_string else None}


def _usage(reply: Chunk) -> Json:
    stats = reply.stats
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.generated_tokens,
    }
