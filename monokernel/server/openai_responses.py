"""OpenAI's Responses API, without stored state."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from monokernel.model import Model
from monokernel.outputs import Chunk, ToolCall
from monokernel.server.api import (
    Api,
    Body,
    Event,
    HttpError,
    Json,
    arguments_of,
    effort_arguments,
    refuse_unless,
    schema_of,
    text_of,
)

# For each kind of item that has text: the type of its part, and the name of its events.
PARTS = {"reasoning": "reasoning_text", "message": "output_text"}


class Item(BaseModel):
    type: str = "message"
    role: str = "user"
    content: str | list[Json] | None = None
    summary: list[Json] | None = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    output: str | list[Json] | None = None


class Tool(BaseModel):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    tools: list["Tool"] = []


class Format(BaseModel):
    format: Json | None = None


class Reasoning(BaseModel):
    effort: str | None = None


class ResponsesBody(Body):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Tool] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Format | None = None
    reasoning: Reasoning | None = None
    previous_response_id: Any = None
    conversation: Any = None
    background: bool | None = None


class Responses(Api):
    def __init__(self, raw: bytes, model: Model) -> None:
        body = self._body = ResponsesBody.model_validate_json(raw)
        super().__init__(body, model, "resp_")
        stateful = body.previous_response_id or body.conversation or body.background
        refuse_unless(not stateful, "nothing is stored, so previous_response_id, conversation or background")
        self.prompt = [{"role": "system", "content": body.instructions}] * bool(body.instructions)
        self.prompt += _messages([Item(content=body.input)] if isinstance(body.input, str) else body.input)
        # Tools that OpenAI itself would run, such as web_search, are not offered to the model.
        spaces = [(tool.name, tool.tools) if tool.type == "namespace" else (None, [tool]) for tool in body.tools or ()]
        self._tools = {
            _qualified(space, tool.name): (space, tool)
            for space, tools in spaces
            for tool in tools
            if tool.type == "function"
        }
        self.options = body.options() | {
            "max_tokens": body.max_output_tokens,
            "tools": [
                tool.model_dump(include={"name", "description", "parameters"}, exclude_none=True) | {"name": name}
                for name, (_, tool) in self._tools.items()
            ],
            "tool_choice": body.tool_choice,
            "json_schema": schema_of(body.text.format if body.text else None),
            "chat_template_kwargs": effort_arguments(body.reasoning.effort if body.reasoning else None),
        }
        self.parallel_calls = body.parallel_tool_calls is not False
        self._sent = 0
        self._open: str | None = None
        self._index, self._pieces = -1, list[str]()

    def whole(self, reply: Chunk) -> Json:
        items = [
            self._item(kind, text) for kind, text in [("reasoning", reply.reasoning), ("message", reply.text)] if text
        ]
        stats, cut = reply.stats, reply.finish_reason == "length"
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": items + self._call_items(reply),
            "usage": {
                "input_tokens": stats.prompt_tokens,
                "input_tokens_details": {"cached_tokens": stats.cached_tokens},
                "output_tokens": stats.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": stats.prompt_tokens + stats.generated_tokens,
            },
        }

    def opening(self, first: Chunk) -> Iterator[Event]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def delta(self, chunk: Chunk) -> Iterator[Event]:
        for kind, text in [("reasoning", chunk.reasoning), ("message", chunk.text)]:
            if text and kind != self._open:
                yield from self._close()
                self._open, self._index, self._pieces = kind, self._index + 1, []
                item = self._item(kind, "")
                yield self._event(
                    "output_item.added", output_index=self._index, item=item | {"content": [], "status": "in_progress"}
                )
                yield self._part_event("content_part.added", part=item["content"][0])
            if text:
                self._pieces.append(text)
                yield self._part_event(f"{PARTS[kind]}.delta", delta=text, logprobs=[])

    def closing(self, reply: Chunk) -> Iterator[Event]:
        yield from self._close()
        for index, item in enumerate(self._call_items(reply), self._index + 1):
            place = {"output_index": index, "item_id": item["id"]}
            yield self._event(
                "output_item.added", output_index=index, item=item | {"arguments": "", "status": "in_progress"}
            )
            yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
            yield self._event("function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"])
            yield self._event("output_item.done", output_index=index, item=item)
        # Clients end a turn on this event alone. The response's own status says if it was cut off.
        yield self._event("completed", response=self.whole(reply))

    def failure(self, error: HttpError) -> Iterator[Event]:
        if not self._sent:
            yield self._event("created", response=self._response("in_progress"))
        details = {"code": error.code or "server_error", "message": str(error)}
        yield self._event("failed", response=self._response("failed") | {"error": details})

    def streams_refusal(self, error: HttpError) -> bool:
        return self.streams and error.code == "context_length_exceeded"

    def _response(self, status: str) -> Json:
        body = self._body
        return {
            **{"id": self.id, "object": "response", "created_at": self.created, "model": self.model_name},
            **{"status": status, "output": [], "error": None, "tools": [], "tool_choice": body.tool_choice or "auto"},
            "parallel_tool_calls": self.parallel_calls,
        }

    def _item(self, kind: str, text: str) -> Json:
        item = {"id": f"{kind}_{self.id}", "type": kind, "status": "completed"}
        if kind == "reasoning":
            return item | {"summary": [], "content": [{"type": PARTS[kind], "text": text}]}
        return item | {"role": "assistant", "content": [{"type": PARTS[kind], "text": text, "annotations": []}]}

    def _call_items(self, reply: Chunk) -> list[Json]:
        def item(call: ToolCall) -> Json:
            space, tool = self._tools.get(call.name, (None, call))
            fields = {"id": f"fc_{call.id}", "type": "function_call", "status": "completed", "call_id": call.id}
            return (
                fields | {"name": tool.name, "arguments": arguments_of(call)} | ({"namespace": space} if space else {})
            )

        return list(map(item, self.calls(reply)))

    def _close(self) -> Iterator[Event]:
        if self._open:
            text = "".join(self._pieces)
            item = self._item(self._open, text)
            yield self._part_event(f"{PARTS[self._open]}.done", text=text, logprobs=[])
            yield self._part_event("content_part.done", part=item["content"][0])
            yield self._event("output_item.done", output_index=self._index, item=item)

    def _part_event(self, kind: str, **fields: object) -> Event:
        return self._event(kind, item_id=f"{self._open}_{self.id}", output_index=self._index, content_index=0, **fields)

    def _event(self, kind: str, **fields: object) -> Event:
        self._sent += 1
        return f"response.{kind}", {"type": f"response.{kind}", "sequence_number": self._sent - 1, **fields}


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _messages(items: list[Item]) -> list[Json]:
    """An assistant's turn comes as several items: its reasoning, its text and each call."""
    messages: list[Json] = []

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        if item.type == "reasoning":
            turn()["reasoning_content"] = text_of(item.content or item.summary)
        elif item.type == "function_call":
            call = {"id": item.call_id, "name": _qualified(item.namespace, item.name), "arguments": item.arguments}
            turn().setdefault("tool_calls", []).append(call)
        elif item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output, "\n")})
        elif item.type == "message" and item.role == "assistant":
            turn()["content"] += text_of(item.content)
        else:
            refuse_unless(item.type == "message", f"an input item of type {item.type!r}")
            messages.append(
                {"role": "system" if item.role == "developer" else item.role, "content": text_of(item.content, "\n")}
            )
    return messages
