"""What a request returns."""

from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    steps: int
    """Passes through the model that produced tokens, an end-of-sequence token included."""
    launches: int
    time_to_first_token: float
    """Seconds, from the call."""
    tokens_per_second: float
    """The tokens after the first, over the host's time from the first to the last. 0 until there are two.

    Those that arrive together with the first are left out. If all do, it is their number over the time from the call.
    """


@dataclass(frozen=True)
class Logprob:
    """The model's own log probabilities at one position: before any bias, penalty, temperature or filter."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest ids, likeliest first."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{token_hex(12)}", compare=False)


@dataclass(frozen=True)
class _Output:
    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None
    stats: Stats
    reasoning: str = field(default="", kw_only=True)
    tool_calls: list[ToolCall] = field(default_factory=list, kw_only=True)
    stop_string: str | None = field(default=None, kw_only=True)
    """The one that ended the reply, if any did."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Chunk(_Output):
    """What is new since the last chunk. The stats are those of the request so far."""

    finish_reason: FinishReason | None
    """Set in the last chunk alone."""


@dataclass(frozen=True)
class Completion(_Output):
    finish_reason: FinishReason
