"""gpt-oss's chat format, with scripted tokens and with a grammar."""

import json

import jsonschema
import pytest
from checkpoints import make_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from scripted import EDIT, script
from test_tools import CHAT, SCHEMA

import monokernel
from monokernel import ToolCall
from monokernel.harmony import HARMONY_TAGS, HarmonyParser
from monokernel.options import Settings
from monokernel.parser import ReplyForm
from monokernel.text import TOKEN_MARK

# It has the released template's limits: one instruction, at the start; one call a message; results named by order.
TEMPLATE = (
    "{{ reasoning_effort }}{% for t in tools or [] %}[{{ t.function.name + t.function.description }}]{% endfor %}"
    "{% set last = namespace(name=none) %}{% for m in messages %}"
    "{% if m.role == 'tool' %}<|start|>functions.{{ last.name }}<|message|>{{ m.content }}<|end|>"
    "{% elif 'tool_calls' in m %}{% set last.name = m.tool_calls[0].function.name %}"
    "{% if m.content %}<|start|>assistant<|channel|>analysis<|message|>{{ m.content }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ last.name }}<|call|>"
    "{% elif m.role != 'system' or loop.first %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
THOUGHT = "<|channel|>analysis<|message|> An edit. <|end|><|start|>assistant"
ARGUMENTS = {"text": "  x é\n"}
CALL = f"<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{json.dumps(ARGUMENTS)}"
FORM = ReplyForm(tools={"edit": EDIT["parameters"]}, harmony=True)


@pytest.fixture
def model(folder):
    tokenizer = make_tokenizer(template=TEMPLATE)
    tokenizer.add_tokens(list(HARMONY_TAGS), special_tokens=True)
    tokenizer.save_pretrained(folder)
    with monokernel.load(folder, device="cpu") as loaded:
        yield loaded


def parse(pieces, finish_reason):
    parser = HarmonyParser(FORM)
    parts = [*map(parser.add, pieces), parser.add("", finish_reason)]
    return "".join(p.reasoning for p in parts), "".join(p.text for p in parts), [c for p in parts for c in p.calls]


@pytest.mark.parametrize(
    ("said", "text", "calls"),
    [
        ("<|channel|>final<|message|> Done <| now\n", " Done <| now\n", 0),
        (CALL, "", 1),
        (f" to=functions.edit<|channel|>commentary json<|message|>{json.dumps(ARGUMENTS)}", "", 1),
        (f"<|channel|>commentary<|message|>On it.<|end|><|start|>assistant{CALL}", "On it.", 1),
        ("<|channel|>commentary<|message|>One<|end|><|start|>assistant<|channel|>final<|message|>Two", "One\n\nTwo", 0),
        ("<|channel|>commentary to=functions.edit<|message|>{oops", "{oops", 0),
        ("<|channel|>analysis to=functions.edit<|message|>{oops", "{oops", 0),
        ("<|channel|>final No tag came.", "No tag came.", 0),
    ],
)
def test_replies(model, monkeypatch, said, text, calls):
    script(monkeypatch, model, THOUGHT + said)
    reply = model.generate(CHAT, tools=[EDIT])
    assert (reply.reasoning, reply.text, reply.tool_calls) == (
        " An edit. ",
        text,
        [ToolCall("edit", ARGUMENTS)] * calls,
    )
    assert reply.finish_reason == ("tool_calls" if calls else "stop")


def test_a_call_that_the_limit_cuts_off(model, monkeypatch):
    script(monkeypatch, model, THOUGHT + CALL)
    count = len(model.generate(CHAT, tools=[EDIT]).token_ids)
    cut = model.generate(CHAT, tools=[EDIT], max_tokens=count - 2)
    assert (cut.text, cut.tool_calls, cut.finish_reason) == ("", [], "length")


def test_a_stop_string_may_name_a_tag(model, monkeypatch):
    script(monkeypatch, model, THOUGHT + CALL)
    reply = model.generate(CHAT, tools=[EDIT], stop="<|end|>")
    assert (reply.reasoning, reply.text, reply.tool_calls) == (" An edit. ", "", [])


@pytest.mark.parametrize("stop", ["assistant", "|", "final"])
def test_a_stop_string_is_not_sought_in_headers(model, monkeypatch, stop):
    script(monkeypatch, model, f"{THOUGHT}<|channel|>final<|message|>So {stop} more")
    reply = model.generate(CHAT, stop=stop)
    assert (reply.reasoning, reply.text, reply.stop_string) == (" An edit. ", "So ", stop)


@pytest.mark.parametrize(
    ("said", "text"), [("No header", "No header"), ("<|channel|>fin", ""), ("<|channel|>commentary to", "")]
)
def test_a_header_that_the_limit_cuts_off(said, text):
    assert parse([said.replace("<|", TOKEN_MARK + "<|")], "length") == ("", text, [])


def test_a_default_that_is_not_text(model):
    model.tokenizer.chat_template = "<|channel|>{{ 'is ' + tools[0].function.parameters.properties.n.default }}"
    tool = {"name": "f", "parameters": {"properties": {"n": {"enum": [1, 2], "default": 2}}}}
    assert model.tokenizer.decode(model.encode(CHAT, Settings(tools=[tool]))[0]).endswith("is 2")


def test_an_effort_that_the_template_refuses(model):
    model.tokenizer.chat_template = "{% if reasoning_effort == 'high' %}{{ raise_exception('no') }}{% endif %}fine"
    settings = Settings(chat_template_kwargs={"reasoning_effort": "high"})
    assert model.tokenizer.decode(model.encode(CHAT, settings)[0]).endswith("fine")


def test_a_tag_that_is_spelt_out_is_text():
    text = "Write <|end|><|start|> there"
    assert parse([f"{TOKEN_MARK}<|channel|>final{TOKEN_MARK}<|message|>{text}"], "stop") == ("", text, [])


@given(
    st.lists(
        st.sampled_from([*(TOKEN_MARK + tag for tag in HARMONY_TAGS), "analysis", " to=edit", "{}", "a"]), max_size=14
    ),
    st.sampled_from(["stop", "length"]),
)
def test_any_reply_is_parsed_alike_however_it_arrives(pieces, finish_reason):
    whole = parse(["".join(pieces)], finish_reason)
    assert parse(pieces, finish_reason) == parse("".join(pieces), finish_reason) == whole
    assert TOKEN_MARK not in whole[0] + whole[1]


def test_the_template_loses_nothing_of_an_agents_history(model):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    history = [
        *({"role": role, "content": role} for role in ("system", "developer", "user")),
        {"role": "assistant", "reasoning_content": "hmm", "content": "both", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"),
        {"role": "system", "content": "late"},
    ]
    settings = Settings(tools=[{"name": "f"}], chat_template_kwargs={"enable_thinking": False})
    assert model.tokenizer.decode(model.encode(history, settings)[0]).split("<|start|>") == [
        "low[f]",
        "system<|message|>system\n\ndeveloper<|end|>",
        "user<|message|>user<|end|>",
        "assistant<|channel|>analysis<|message|>hmm\n\nboth<|end|>",
        "assistant to=functions.g<|call|>",
        "functions.g<|message|>G<|end|>",
        "assistant to=functions.f<|call|>",
        "functions.f<|message|>F<|end|>",
        "user<|message|>late<|end|>",
        "assistant",
    ]


def test_the_call_tag_ends_a_reply(model):
    bias = {model.tokenizer.convert_tokens_to_ids("<|call|>"): 100}
    assert model.generate(CHAT, logit_bias=bias, max_tokens=5).finish_reason == "stop"


@pytest.mark.parametrize("seed", range(4))
def test_constrained_replies(model, seed):
    options = {"temperature": 1, "seed": seed, "logit_bias": {model.tokenizer.convert_tokens_to_ids("<|end|>"): 4}}
    jsonschema.validate(json.loads(model.generate(CHAT, json_schema=SCHEMA, **options).text), SCHEMA)
    forced = model.generate(CHAT, tools=[EDIT], tool_choice="required", **options)
    (call,) = forced.tool_calls
    assert (call.name, forced.text, forced.finish_reason) == ("edit", "", "tool_calls")
    jsonschema.validate(call.arguments, EDIT["parameters"])
