"""Tells which conversation a request belongs to, so that it can go where its prefix is cached."""

import hashlib
import json
from itertools import takewhile
from typing import Any

PROMPT_OPENING = 256  # characters or token ids


def conversation_of(body: bytes) -> str | None:
    """A name for what every turn of a conversation starts with. None leaves a malformed body to any replica."""
    try:
        fields = json.loads(body)
        if named := fields.get("prompt_cache_key"):
            opening = named
        elif turns := fields.get("messages") or fields.get("input"):
            turns = [{"content": turns}] if isinstance(turns, str) else turns
            opening = [_text(turn.get("content")) for turn in takewhile(_is_given, turns)]
        else:
            prompt = fields["prompt"]
            opening = (prompt if isinstance(prompt[0], int) or isinstance(prompt, str) else prompt[0])[:PROMPT_OPENING]
        return hashlib.sha256(json.dumps(opening).encode()).hexdigest()
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None


def _is_given(turn: Any) -> bool:
    """Whether the client wrote it. The Responses API has calls and reasoning as items with no role."""
    return bool(turn.get("role") != "assistant" and turn.get("type", "message") == "message")


def _text(content: Any) -> str:
    """Only the text, since clients move `cache_control` marks, and rewrite a string as a list, between turns."""
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""
