"""Splits a reply's text into reasoning, text and tool calls as it arrives. How it is cut up changes nothing."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from monokernel.outputs import FinishReason, ToolCall
from monokernel.schemas import alternatives, may_be

TAGS = THINK, END_THINK, CALL, END_CALL = ("<think>", "</think>", "<tool_call>", "</tool_call>")
XML_CALL = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)


@dataclass(frozen=True)
class ReplyForm:
    """What a reply may hold beside text, which follows from the chat template and the request."""

    thinking: Literal["no", "maybe", "begun"] = "no"
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # the schema of each one's arguments
    xml: bool = False  # Qwen's format for calls; else Hermes JSON
    harmony: bool = False  # in place of either, and of the tags around reasoning
    must_call: bool = False
    one_call: bool = False

    @property
    def is_parsed(self) -> bool:
        return self.harmony or self.thinking != "no" or bool(self.tools)


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """White space next to a tag belongs to the tag. Whatever could still turn out to be either is held back."""

    def __init__(self, form: ReplyForm) -> None:
        self._form, self._held, self.has_calls = form, "", False
        self._state = {"no": self._text, "maybe": self._opening, "begun": self._reasoning}[form.thinking]
        self._after_tag = form.thinking == "begun"
        self._pending, self._recent = list[str](), ""
        self._searched = 0  # how much of a call is known not to hold its end

    def add(self, text: str, finish_reason: FinishReason | None = None) -> Parts:
        self._pending.append(text)
        self._recent = self._recent[1 - len(END_CALL) :] + text
        if self._state == self._call and END_CALL not in self._recent and not finish_reason:
            return Parts()  # a call may be long, so it is not copied for each token
        parts, self._held, self._pending = Parts(), "".join([self._held, *self._pending]), []
        while True:
            if self._after_tag:
                self._held = self._held.lstrip()
                self._after_tag = not self._held
            if not self._state(parts, finish_reason):
                return parts

    # Each state returns whether it has handed over to another.

    def _opening(self, parts: Parts, finish_reason: FinishReason | None) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._state, self._held, self._after_tag = self._reasoning, start.removeprefix(THINK), True
        elif finish_reason or not THINK.startswith(start):
            self._state = self._text
        return self._state != self._opening

    def _reasoning(self, parts: Parts, finish_reason: FinishReason | None) -> bool:
        before, found = self._up_to(END_THINK, finish_reason)
        parts.reasoning += before
        if found:
            self._state, self._held, self._after_tag = self._text, self._held.lstrip().removeprefix(END_THINK), True
        return found

    def _text(self, parts: Parts, finish_reason: FinishReason | None) -> bool:
        if not self._form.tools:
            parts.text, self._held = parts.text + self._held, ""
            return False
        before, found = self._up_to(CALL, finish_reason)
        parts.text += before
        if found:
            self._state, self._searched = self._call, 0
        return found

    def _call(self, parts: Parts, finish_reason: FinishReason | None) -> bool:
        """An argument may hold the closing tag, so the call ends at the first one that leaves it whole."""
        start, held = self._held.index(CALL) + len(CALL), self._held
        ends = [match.start() for match in re.compile(END_CALL).finditer(held, self._searched)]
        self._searched = max(len(held) - len(END_CALL) + 1, 0)
        for end in ends + [len(held)] * (finish_reason == "stop"):
            if call := self._read_call(held[start:end]):
                parts.calls.append(call)
                self._state, self._held = self._text, held[end + len(END_CALL) :]
                self._after_tag = self.has_calls = True
                return True
        if finish_reason and (later := held.find(CALL, start)) >= 0:  # it was no call, and hides one that may be
            parts.text, self._state, self._held = parts.text + held[:later].rstrip(), self._text, held[later:]
            return True
        if finish_reason == "stop":  # it was no call. One that the limit cut off is dropped
            parts.text += held
        return False

    def _up_to(self, tag: str, finish_reason: FinishReason | None) -> tuple[str, bool]:
        """Takes the text that certainly comes before the tag and its white space, and says if the tag has come."""
        end = self._held.find(tag)
        if not (found := end >= 0):
            starts = range(max(len(self._held) - len(tag), 0), len(self._held) + 1)
            end = next(at for at in starts if tag.startswith(self._held[at:]))
        before = self._held if finish_reason and not found else self._held[:end].rstrip()
        self._held = self._held[len(before) :]
        return before, found

    def _read_call(self, body: str) -> ToolCall | None:
        try:
            return self._read_xml(body) if self._form.xml else _read_json(body)
        except (ValueError, RecursionError):
            return None

    def _read_xml(self, body: str) -> ToolCall | None:
        if not (call := XML_CALL.fullmatch(body)):
            return None
        schema, arguments, rest = self._form.tools.get(call[1], {}), {}, call[2].strip()
        while rest:
            if not (parameter := XML_PARAMETER.match(rest)):
                return None
            arguments[parameter[1]] = _typed(parameter[2], alternatives(schema, parameter[1]))
            rest = rest[parameter.end() :]
        return ToolCall(call[1], arguments)


def _typed(text: str, parts: list[Mapping[str, Any]]) -> Any:
    """XML has no quotes, so the schema decides whether 123 is a number."""
    if may_be("string", parts):
        return None if may_be("null", parts) and text == "null" else text
    try:
        return _loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _read_json(body: str) -> ToolCall | None:
    call = _loads(body)
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", {})
    arguments = read_arguments(arguments) if isinstance(arguments, str) else arguments
    return ToolCall(call["name"], arguments) if isinstance(arguments, dict) else None


def read_arguments(text: str) -> dict[str, Any] | None:
    """None unless the text is a JSON object, or blank."""
    try:
        arguments = _loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def _loads(text: str) -> Any:
    """Models leave line breaks inside strings. NaN and infinities are not JSON, and could not be sent on."""
    value = json.loads(text, strict=False)
    json.dumps(value, allow_nan=False)
    return value
