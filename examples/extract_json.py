"""A reply that must match a schema: `python examples/extract_json.py [MODEL]`."""

import json
import sys

import monokernel

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "weather": {"enum": ["sun", "rain", "snow"]}},
    "required": ["city", "weather"],
    "additionalProperties": False,
}

messages = [{"role": "user", "content": "Give the city and its weather as JSON: It snowed all day in Oslo."}]
print(json.loads(monokernel.generate(NAME, messages, json_schema=SCHEMA, max_tokens=200).text))
