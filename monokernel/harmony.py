"""Harmony, the chat format of gpt-oss. A reply is a few messages, each with a header that names a channel or a tool."""

import json
import re
from collections.abc import Mapping
from typing import Any

from monokernel.outputs import FinishReason, ToolCall
from monokernel.parser import Parts, ReplyForm, read_arguments
from monokernel.text import TOKEN_MARK

HARMONY_TAGS = START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL = (
    "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>",
)  # fmt: skip
RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s" + TOKEN_MARK + "]+)")
CHANNEL_NAME = re.compile(re.escape(TOKEN_MARK + CHANNEL) + r"\s*([a-z]+)")
HEADER_PARTS = re.compile(
    rf"{TOKEN_MARK}<\|(?:(?:start|channel|constrain)\|>\s*(?:assistant|analysis|commentary|final|json|\w*)|\w+\|>)"
    rf"|{TOKEN_MARK}|{RECIPIENT.pattern}"
)
EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high"}


def harmony_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The template takes one leading instruction and one call a message, and silently drops anything more.

    It names a tool's result after the latest call, so each result is moved to just after its own.
    """
    result: list[dict[str, Any]] = []
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool":
            if waiting:
                own = [call for call in waiting if call["id"] and call["id"] == message.get("tool_call_id")]
                waiting.remove(call := (own or waiting)[0])
                _add_call(result, call)
            result.append(message)
            continue
        while waiting:
            _add_call(result, waiting.pop(0))
        if message["role"] in ("system", "developer") and result:
            if len(result) == 1 and result[0]["role"] in ("system", "developer"):
                result[0] = result[0] | {"content": f"{result[0]['content']}\n\n{message['content']}"}
            else:
                result.append(message | {"role": "user"})
        elif "tool_calls" in message:
            thoughts = (message.get("reasoning_content") or message.get("thinking"), message["content"])
            result.append({"role": "assistant", "content": "\n\n".join(filter(None, thoughts)), "tool_calls": []})
            waiting = list(message["tool_calls"])
        else:
            result.append(message)
    for call in waiting:
        _add_call(result, call)
    return result


def harmony_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """The model always reasons. The least that it knows is a low effort."""
    effort = arguments.get("reasoning_effort") or ("none" if arguments.get("enable_thinking") is False else "medium")
    return arguments | {"reasoning_effort": EFFORTS.get(effort, effort)}


def harmony_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    fields = {"description": function.get("description") or "", "parameters": _text_defaults(function["parameters"])}
    return tool | {"function": function | fields}


def _text_defaults(schema: Any) -> Any:
    """The template joins the default of an enum or a oneOf to a string."""
    if isinstance(schema, list):
        return list(map(_text_defaults, schema))
    if not isinstance(schema, Mapping):
        return schema
    result = {name: _text_defaults(value) for name, value in schema.items()}
    is_choice = any(isinstance(schema.get(name), list) for name in ("enum", "oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        result["default"] = json.dumps(schema["default"])
    return result


def _add_call(messages: list[dict[str, Any]], call: dict[str, Any]) -> None:
    if messages[-1].get("tool_calls") != []:
        messages.append({"role": "assistant", "content": "", "tool_calls": []})
    messages[-1]["tool_calls"].append(call)


class HarmonyParser:
    """Analysis is reasoning, and the other channels are text. How the reply is cut up changes nothing.

    A tag counts only where it came as its own token, after a TOKEN_MARK. One that is spelt out is text.
    """

    def __init__(self, form: ReplyForm) -> None:
        self._form, self._held, self.has_calls = form, "", False
        self._header: str | None = None  # of the message that is being read, once it is whole
        self._written: set[str] = set()  # the parts that have any text
        self._separator = ""
        self._call_pieces: list[str] | None = None  # of a call that is open, which may be long

    def add(self, text: str, finish_reason: FinishReason | None = None) -> Parts:
        if self._call_pieces is not None and TOKEN_MARK not in text and not finish_reason:
            self._call_pieces.append(text)
            return Parts()
        parts, self._held = Parts(), "".join([self._held, *(self._call_pieces or ()), text])
        self._call_pieces = None
        while self._read_header(finish_reason) and self._read_body(parts, finish_reason):
            self._header = None
        return parts

    def _read_header(self, finish_reason: FinishReason | None) -> bool:
        if self._header is None:
            header, found, body = self._held.partition(TOKEN_MARK + MESSAGE)
            if found:
                self._header, self._held = header, body
            elif finish_reason == "stop" or (finish_reason and "commentary" not in header):  # not a call, cut off
                # The model did not end its header, or left it out.
                self._header, self._held = header, HEADER_PARTS.sub("", header).strip()
            self._separator = "\n\n" * (self._header is not None and self._part() in self._written)
        return self._header is not None

    def _part(self) -> str:
        channel = CHANNEL_NAME.search(self._header or "")
        thinks = channel and channel[1] == "analysis" and not RECIPIENT.search(self._header or "")
        return "reasoning" if thinks else "text"

    def _read_body(self, parts: Parts, finish_reason: FinishReason | None) -> bool:
        """Returns whether the message has ended. Any tag ends it."""
        body, tag, rest = self._held.partition(TOKEN_MARK)
        if recipient := RECIPIENT.search(self._header or ""):
            if not tag and finish_reason != "stop":
                self._call_pieces = []
                return False  # a call that the limit cuts off is dropped
            arguments = read_arguments(body) if self._form.tools else None
            if arguments is not None:
                parts.calls.append(ToolCall(recipient[1], arguments))
                body, self.has_calls = "", True
        if body:
            setattr(parts, self._part(), getattr(parts, self._part()) + self._separator + body)
            self._written.add(self._part())
            self._separator = ""
        self._held = tag + rest
        return bool(tag)
