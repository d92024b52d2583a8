"""Renders chat messages and tools through a model's template, and works out the form of the reply from it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from monokernel.errors import PromptError, one_line
from monokernel.harmony import CHANNEL, MESSAGE, harmony_arguments, harmony_messages, harmony_tool
from monokernel.options import Settings
from monokernel.parser import CALL, END_CALL, END_THINK, THINK, ReplyForm

Message = dict[str, Any]

# For a template that has no tools, or has them in a format that is not read here.
TOOL_INSTRUCTIONS = f"""You can call these functions:
<tools>
%s
</tools>

To call one, write:
{CALL}
{{"name": <the function's name>, "arguments": <a JSON object>}}
{END_CALL}"""


def render_chat(messages: Any, tokenizer: PreTrainedTokenizerBase, settings: Settings) -> tuple[str, ReplyForm]:
    if not tokenizer.chat_template:
        raise PromptError("this model has no chat template; give the prompt as a string")
    messages = [_plain_message(index, message) for index, message in enumerate(messages)]
    functions = [_function(index, tool) for index, tool in enumerate(settings.tools)]
    tools: Any = [{"type": "function", "function": function} for function in functions] or None
    template = tokenizer.get_chat_template(tools=tools)
    continues = settings.chat_template_kwargs.get("continue_final_message")
    arguments = {"add_generation_prompt": not continues, **settings.chat_template_kwargs, "tokenize": False}
    harmony = CHANNEL in template and {CHANNEL, MESSAGE} <= tokenizer.get_added_vocab().keys()
    native = harmony or CALL in template
    if harmony:
        messages, arguments = harmony_messages(messages), harmony_arguments(arguments)
        tools = tools and list(map(harmony_tool, tools))
    if tools and native:
        arguments["tools"] = tools
    try:
        if not native and "tools" not in arguments and (tools or "tool" not in template):
            messages = _with_tools_as_text(messages, functions)
        try:
            text = _apply(tokenizer, messages, arguments)
        except TemplateError:
            simpler = _alternating(messages if native else _with_tools_as_text(messages, []))
            text = _apply(tokenizer, simpler, arguments)
    except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise PromptError(f"the chat template refused these messages: {one_line(error)}") from error

    ending = text[-100:].rstrip()
    may_think = THINK in template and not continues and not ending.endswith(END_THINK)
    schemas = {function["name"]: function["parameters"] for function in functions}
    choice = settings.tool_choice
    if isinstance(choice, Mapping):
        name = _function("named by tool_choice", choice)["name"]
        if name not in schemas:
            raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
        schemas = {name: schemas[name]}
    return text, ReplyForm(
        thinking="no" if not may_think else "begun" if ending.endswith(THINK) else "maybe",
        tools={} if choice == "none" else schemas,
        xml=native and "<function=" in template,
        harmony=harmony and arguments["add_generation_prompt"],
        must_call=choice not in ("auto", "none"),
        one_call=isinstance(choice, Mapping),
    )


def _apply(tokenizer: PreTrainedTokenizerBase, messages: list[Message], arguments: dict[str, Any]) -> str:
    """Clients name efforts that some templates refuse. Such a template is left to its default."""
    if "reasoning_effort" in arguments:
        with suppress(TemplateError):
            return str(tokenizer.apply_chat_template(messages, **arguments))
    others = {name: value for name, value in arguments.items() if name != "reasoning_effort"}
    return str(tokenizer.apply_chat_template(messages, **others))


def _function(label: object, tool: Mapping[str, Any]) -> Message:
    """A tool is a function, or has one under that key."""
    function = tool.get("function", tool)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(f"tool {label} must be a function with a name")
    if not isinstance(parameters := function.get("parameters") or {"type": "object", "properties": {}}, Mapping):
        raise ValueError(f"the parameters of tool {label} must be a JSON schema")
    return {**function, "parameters": parameters}


def _plain_message(index: int, message: Any) -> Message:
    """Templates render a missing field as nothing and a list as its repr, without complaint."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f"message {index} must be a mapping with a role and a content")
    content, calls = message.get("content"), message.get("tool_calls")
    if content is None and (calls or message["role"] in ("assistant", "tool")):
        content = ""
    if isinstance(content, list | tuple) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise PromptError(f"the content of message {index} must be a string, or a list of text parts")
    plain = {name: value for name, value in message.items() if name != "tool_calls"} | {"content": content}
    if calls and not isinstance(calls, list | tuple):
        raise PromptError(f"the tool_calls of message {index} must be a list")
    return plain | ({"tool_calls": [_plain_call(index, call) for call in calls]} if calls else {})


def _plain_call(index: int, call: Any) -> Message:
    """Takes a ToolCall or OpenAI's form. Templates want the arguments as a mapping."""
    fields = call if isinstance(call, Mapping) else getattr(call, "__dict__", {})
    function = fields.get("function", fields)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise PromptError(f"each of the tool_calls of message {index} must name a function")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model's broken call stays in the history as it was
            arguments = json.loads(arguments)
    return {"id": fields.get("id"), "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _alternating(messages: list[Message]) -> list[Message]:
    """For a template that wants one system message, at the start, and no role twice in a row. Agents send both."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        late = message["role"] == "system" and last and last["role"] != "system"
        message = message | {"role": "user"} if late else message
        if last and last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | {"content": "\n\n".join(message["content"] for message in run)} for run in runs]


def _with_tools_as_text(messages: list[Message], functions: list[Message]) -> list[Message]:
    def dumps(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    def with_calls(message: Message) -> Message:
        calls = [f"{CALL}\n{dumps(call['function'])}\n{END_CALL}" for call in message.get("tool_calls") or ()]
        content = "\n".join(filter(None, [message["content"], *calls]))
        return {"role": message["role"], "content": content} if calls else message

    result: list[Message] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":
            responses = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            result.append({"role": "user", "content": "\n".join(responses)})
        else:
            result += map(with_calls, run)
    if functions:
        system = f"{result.pop(0)['content']}\n\n" if result[0]["role"] == "system" else ""
        result.insert(0, {"role": "system", "content": system + TOOL_INSTRUCTIONS % "\n".join(map(dumps, functions))})
    return result
