"""The official SDKs, with their stream helpers, against every endpoint."""

import json

import anthropic
import jsonschema
import openai
import pytest
from checkpoints import make_tokenizer
from scripted import ARGUMENTS, EDIT, REPLIES, TEMPLATES, script
from serving import serving

import monokernel

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The weather in a city", "parameters": CITY}
ASK = [{"role": "user", "content": "What is the temperature in Paris?"}]
RESULT = "It is 17 degrees."
M = {"model": "any name"}


@pytest.fixture(scope="module")
def smol(hub_folder):
    # Without the prefix cache, a second run makes the same entries.
    with monokernel.load(hub_folder("135M"), prefix_cache=False) as model, serving(model) as clients:
        clients.model = model
        yield clients


def chat(clients, **request):
    """Returns the streamed answer, having checked it against the whole one."""
    whole = clients.openai.chat.completions.create(**M, **request)
    with clients.openai.chat.completions.stream(**M, **request, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot

    def gist(answer):
        message = answer.choices[0].message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        reasoning = getattr(message, "reasoning_content", None)
        return message.content, reasoning, calls, answer.choices[0].finish_reason, answer.usage.total_tokens

    assert gist(whole) == gist(streamed)
    return streamed


def responses(clients, **request):
    whole = clients.openai.responses.create(**M, **request)
    with clients.openai.responses.stream(**M, **request) as stream:
        events, streamed = list(stream), stream.get_final_response()

    def gist(items):
        return [(item.type, getattr(item, "arguments", None) or item.content[0].text) for item in items]

    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert gist(whole.output) == gist(streamed.output) == gist(done)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return whole


def messages(clients, **request):
    whole = clients.anthropic.messages.create(**M, **request)
    with clients.anthropic.messages.stream(**M, **request) as stream:
        streamed = stream.get_final_message()

    def gist(answer):
        blocks = [
            block.model_dump(include={"type", "text", "thinking", "signature", "name", "input"})
            for block in answer.content
        ]
        return blocks, answer.stop_reason, answer.stop_sequence, answer.usage.output_tokens

    assert gist(whole) == gist(streamed)
    return streamed


@pytest.mark.download
def test_every_endpoint_gives_the_models_own_reply(smol):
    expected = smol.model.generate(QUESTION, max_tokens=20)
    assert "Paris" in expected.text
    assert chat(smol, messages=QUESTION, max_completion_tokens=20).choices[0].message.content == expected.text
    assert responses(smol, input=QUESTION[0]["content"], max_output_tokens=20).output_text == expected.text
    assert messages(smol, messages=QUESTION, max_tokens=20).content[0].text == expected.text
    assert smol.anthropic.messages.count_tokens(**M, messages=QUESTION).input_tokens == expected.stats.prompt_tokens
    assert (
        [one.id for one in smol.openai.models.list()]
        == [one.id for one in smol.anthropic.models.list()]
        == [smol.model.name]
    )
    assert smol.openai.models.retrieve("any/name").id == smol.model.name

    stopped = messages(smol, messages=QUESTION, max_tokens=20, stop_sequences=["Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    assert messages(smol, messages=begun, max_tokens=1).content[0].text == " Paris"
    assert responses(smol, input="Count to ten.", max_output_tokens=2).status == "incomplete"

    request = {"prompt": "def add(a, b):", "max_tokens": 8, "logprobs": 2, "stop": [f"stop {i}" for i in range(12)]}
    whole = smol.openai.completions.create(**M, **request).choices[0]
    parts = [part.choices[0] for part in smol.openai.completions.create(**M, **request, stream=True)]
    assert (
        "".join(part.text for part in parts) == whole.text == smol.model.generate(request["prompt"], max_tokens=8).text
    )
    assert ("".join(whole.logprobs.tokens), parts[-1].finish_reason) == (whole.text, "length")
    scored = chat(smol, messages=QUESTION, max_tokens=3, logprobs=True, top_logprobs=2).choices[0]
    assert "".join(one.top_logprobs[0].token for one in scored.logprobs.content) == scored.message.content


@pytest.mark.download
def test_schemas(smol):
    format = {"type": "json_schema", "name": "place", "schema": CITY}
    texts = [
        chat(smol, messages=QUESTION, response_format={"type": "json_schema", "json_schema": format})
        .choices[0]
        .message.content,
        responses(smol, input=QUESTION, text={"format": format}).output_text,
        messages(smol, messages=QUESTION, max_tokens=50, extra_body={"output_config": {"format": format}})
        .content[0]
        .text,
    ]
    assert texts == ['{"city": "Paris"}'] * 3


@pytest.mark.download
def test_a_tool_round_trip_through_chat(smol):
    tools = [{"type": "function", "function": WEATHER}]
    choice = chat(
        smol, messages=ASK, tools=tools, tool_choice={"type": "function", "function": {"name": "weather"}}
    ).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    history = [*ASK, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert "17" in chat(smol, messages=history, tools=tools, max_tokens=30).choices[0].message.content


@pytest.mark.download
def test_a_tool_round_trip_through_responses(smol):
    tools = [{"type": "function", **WEATHER}, {"type": "web_search"}]
    (call,) = responses(smol, input=ASK, tools=tools, tool_choice={"type": "function", "name": "weather"}).output
    jsonschema.validate(json.loads(call.arguments), CITY)
    history = [*ASK, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    assert "17" in responses(smol, input=history, tools=tools, max_output_tokens=30).output_text


@pytest.mark.download
def test_a_tool_round_trip_through_messages(smol):
    tools = [{"name": "weather", "description": WEATHER["description"], "input_schema": CITY}]
    answer = messages(smol, messages=ASK, tools=tools, tool_choice={"type": "tool", "name": "weather"}, max_tokens=99)
    (call,) = answer.content
    assert answer.stop_reason == "tool_use"
    jsonschema.validate(call.input, CITY)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": RESULT}]}
    history = [*ASK, {"role": "assistant", "content": answer.content}, {"role": "user", "content": [result]}]
    assert "17" in messages(smol, messages=history, tools=tools, max_tokens=30).content[0].text


@pytest.mark.parametrize("style", REPLIES)
def test_reasoning_and_two_calls(folder, monkeypatch, style):
    make_tokenizer(template=TEMPLATES[style]).save_pretrained(folder)
    with monokernel.load(folder) as model, serving(model) as clients:
        script(monkeypatch, model, REPLIES[style], pause=0.0003)
        tools = [{"type": "function", "function": EDIT}]
        message = chat(clients, messages=ASK, tools=tools).choices[0].message
        assert (message.reasoning_content, message.content) == ("Two < edits.", "On it: <tool.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
        cut = chat(clients, messages=ASK, tools=tools, max_tokens=70).choices[0]
        assert (cut.finish_reason, cut.message.content, cut.message.tool_calls) == ("length", message.content, None)

        output = responses(clients, input=ASK, tools=[{"type": "function", **EDIT}]).output
        assert [item.type for item in output] == ["reasoning", "message", "function_call", "function_call"]
        assert [json.loads(item.arguments) for item in output[2:]] == ARGUMENTS

        request = {"max_tokens": 2000, "thinking": {"type": "enabled", "budget_tokens": 1024}}
        blocks = messages(
            clients, messages=ASK, tools=[{"name": "edit", "input_schema": EDIT["parameters"]}], **request
        ).content
        assert (blocks[0].thinking, bool(blocks[0].signature), blocks[1].text) == (
            "Two < edits.",
            True,
            message.content,
        )
        assert [block.input for block in blocks[2:]] == ARGUMENTS


def test_what_coding_agents_send(folder, monkeypatch):
    tokenizer = make_tokenizer(template=TEMPLATES["hermes"])
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    with monokernel.load(folder) as model, serving(model) as clients:
        for nonce in "ab":
            system = [
                {"type": "text", "text": f"x-anthropic-billing-header: cch={nonce};"},
                {"type": "text", "text": "Be brief."},
            ]
            usage = clients.anthropic.messages.create(**M, system=system, messages=ASK, max_tokens=1).usage
        assert (usage.input_tokens, usage.cache_read_input_tokens > 30) == (1, True)

        jobs = script(monkeypatch, model, '<tool_call>{"name": "files.edit", "arguments": {}}</tool_call>')
        (call,) = responses(
            clients, input="go", tools=[{"type": "namespace", "name": "files", "tools": [{"type": "function", **EDIT}]}]
        ).output
        assert (call.namespace, call.name) == ("files", "edit")

        past = {"id": "1", "type": "function", "function": {"name": "edit", "arguments": '{"line": 3}'}}
        history = [
            {"role": "developer", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "content": None, "reasoning": "b", "tool_calls": [past]},
            {"role": "system", "content": "c"},
        ]
        clients.openai.chat.completions.create(
            **M, messages=history, prediction={"type": "content", "content": "the"}, extra_body={"new": 1}
        )
        wanted = "<|turn|>system: a<|turn|>assistant: b<tool_call>edit[('line', 3)]<|turn|>system: c"
        assert tokenizer.decode(jobs[-1].tokens).startswith(wanted)
        assert tokenizer.decode(jobs[-1].prediction) == "the"

        clients.openai.completions.create(**M, prompt="a", suffix="b")
        assert tokenizer.decode(jobs[-1].tokens) == "<s><|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"


def test_errors_have_each_apis_own_shape(chat_folder):
    long = [{"role": "user", "content": "x" * 200}]
    with monokernel.load(chat_folder, max_context=100) as model, serving(model) as clients:
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError, match=r"2\d\d tokens > 99") as caught:
                clients.openai.chat.completions.create(**M, messages=long, stream=stream)
            assert caught.value.code == "context_length_exceeded"
            with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
                clients.anthropic.messages.create(**M, messages=long, max_tokens=5, stream=stream)
            assert caught.value.body["error"]["type"] == "invalid_request_error"
        *_, last = clients.openai.responses.create(**M, input=long, stream=True)
        assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            clients.openai.responses.create(**M, input="a", previous_response_id="resp_1")
        with pytest.raises(openai.BadRequestError, match="fill-in-the-middle"):
            clients.openai.completions.create(**M, prompt="a", suffix="b")
        with pytest.raises(openai.BadRequestError, match="image_url"):
            clients.openai.chat.completions.create(**M, messages=[{"role": "user", "content": [{"type": "image_url"}]}])

        answer = chat(clients, messages=ASK, max_tokens=10**9, extra_body={"ignore_eos": True})
        assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (100, "length")
