"""Makes a model's engine say given tokens. Everything between the engine and the client stays real."""

import time
from types import SimpleNamespace

from checkpoints import TEMPLATE

from monokernel._core import STOPPED
from monokernel.flight import Token

TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}{{ c.function.arguments.items() | list }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:"
)
OFFER = "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
TEMPLATES = {
    "plain": TEMPLATE,
    "hermes": OFFER + TURNS + "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
    "xml": "{# <function=name> #}" + OFFER + TURNS + "{{ '<think>\n' }}{% endif %}",
}
EDIT = {
    "name": "edit",
    "description": "Changes a file",
    "parameters": {
        "type": "object",
        "properties": {
            "text": {"type": "string", "maxLength": 20},
            "line": {"type": "integer", "minimum": 0, "maximum": 99},
        },
        "required": ["text"],
    },
}
ARGUMENTS = [{"text": "    x = 1 </tool_call> é\n", "line": 3}, {"text": "123"}]
REPLIES = {
    "hermes": "<think>\nTwo < edits.\n</think>\n\nOn it: <tool. \n"
    '<tool_call>\n{"name": "edit", "arguments": {"text": "    x = 1 </tool_call> é\\n", "line": 3}}\n</tool_call>\n'
    '<tool_call>\n{"name": "edit", "arguments": {"text": "123"}}\n</tool_call>',
    "xml": "Two < edits.\n</think>\n\nOn it: <tool. \n\n"
    "<tool_call>\n<function=edit>\n<parameter=text>\n    x = 1 </tool_call> é\n\n</parameter>\n"
    "<parameter=line>\n3\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=edit>\n<parameter=text>\n123\n</parameter>\n</function>\n</tool_call>\n",
}


def script(monkeypatch, model, text, pause=0.0):
    """Returns the list that each request's job is added to."""
    ids, jobs = model.tokenizer.encode(text, add_special_tokens=False), []

    def generate(job):
        jobs.append(job)
        for token in ids[: job.max_tokens]:
            time.sleep(pause)
            yield [Token(token, True, [])]
        job.reply = SimpleNamespace(stopped=len(ids) < job.max_tokens, stop_took_a_step=True, verdict=STOPPED)

    monkeypatch.setattr(model.engine, "generate", generate)
    return jobs
