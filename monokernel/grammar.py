"""The grammar, in llguidance's Lark, of a reply that must be JSON or must call a tool."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from monokernel import harmony
from monokernel.parser import CALL, END_CALL, END_THINK, THINK, ReplyForm
from monokernel.schemas import alternatives, choices, may_be

MOST_SCHEMA_BYTES = 2**20
# With free white space, a small model can write it for ever.
LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
ANYTHING = r"/(.|\n)*/"


def make_grammar(form: ReplyForm, schema: Mapping[str, Any] | None, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """None if the reply is free."""
    if schema is None and not form.must_call:
        return None
    added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}

    def tag(text: str) -> str:
        return f"<[{added[text]}]>" if text in added else json.dumps(text)

    answers = [] if schema is None or form.must_call else [_json(schema)]
    if form.harmony:
        return _harmony(form, answers, tag)
    rules = []
    if form.tools:
        answers.append("call" if form.one_call else r'call ("\n" call)*')
        bodies = [(_xml_call if form.xml else _json_call)(name, tool) for name, tool in form.tools.items()]
        rules += [rf'call: {tag(CALL)} "\n" ({" | ".join(bodies)}) "\n" {tag(END_CALL)}']
        rules += [rf'string[lazy]: {ANYTHING} "\n</parameter>\n"'] * form.xml
    thought = {"no": "", "maybe": f"({tag(THINK)} thought)?", "begun": "thought"}[form.thinking]
    if thought:
        # The parser ends the reasoning at the tag's text, however it is spelt.
        rules += [
            rf'thought: REASONING {tag(END_THINK)} "\n\n"' if END_THINK in added else r'thought: reasoning "\n\n"'
        ]
        rules += [
            f'REASONING: {ANYTHING} & ~({ANYTHING} "{END_THINK}" {ANYTHING})',
            f'reasoning[lazy]: {ANYTHING} "{END_THINK}"',
        ]
    return "\n".join([f"start: {thought} ({' | '.join(answers)})", *rules])


def _harmony(form: ReplyForm, answers: list[str], tag: Callable[[str], str]) -> str:
    """The prompt ends in the first message's role. An end-of-sequence token ends the last message."""
    start, channel, constrain, message, end = map(
        tag, (harmony.START, harmony.CHANNEL, harmony.CONSTRAIN, harmony.MESSAGE, harmony.END)
    )
    endings = [f'"final" {message} {answer}' for answer in answers]
    for name, schema in form.tools.items():
        endings.append(
            f'{json.dumps(f"commentary to=functions.{name} ")} {constrain} "json" {message} {_arguments(schema)}'
        )
    thought = f'"analysis" {message} REASONING {end} {start} "assistant" {channel}'
    return f"start: {channel} ({thought})? ({' | '.join(endings)})\nREASONING: {ANYTHING}"


def _json(schema: Mapping[str, Any]) -> str:
    try:
        text = json.dumps({**LAYOUT, **schema}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"a schema must be JSON: {error}") from error
    if len(text) > MOST_SCHEMA_BYTES:
        raise ValueError(f"a schema has {len(text)} bytes, and the limit is {MOST_SCHEMA_BYTES}")
    return f"%json {text}"


def _json_call(name: str, schema: Mapping[str, Any]) -> str:
    opening = f'{{"name": {json.dumps(name)}, "arguments": '
    return f'{json.dumps(opening)} {_arguments(schema)} "}}"'


def _arguments(schema: Mapping[str, Any]) -> str:
    # Unless the schema says otherwise, a tool takes only the parameters that it lists.
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return _json({"type": "object", **closed, **schema})


def _xml_call(name: str, schema: Mapping[str, Any]) -> str:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, Mapping) or not isinstance(required, list):
        raise ValueError(f"the parameters of {name} are not a JSON schema")
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    parts, end = [json.dumps(f"<function={name}>\n")], json.dumps("\n</parameter>\n")
    for key, part in properties.items():
        part = part if isinstance(part, Mapping) else {}
        options = alternatives(schema, key)
        listed = [[None] if option.get("type") == "null" else choices(option) for option in options]
        if not may_be("string", options):
            value = f"{_json({**shared, **part})} {end}"
        elif None not in listed:
            texts = [one if isinstance(one, str) else json.dumps(one) for some in listed for one in some or ()]
            value = f"({' | '.join(map(json.dumps, texts))}) {end}"
        else:
            value = "string"
        opening = json.dumps(f"<parameter={key}>\n")
        parts.append(f"({opening} {value}){'' if key in required else '?'}")
    return " ".join([*parts, '"</function>"'])
