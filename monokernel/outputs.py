"""What a request returns."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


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
    """The tokens after the first, over the host's time from the first to the last. 0 until there are two."""


@dataclass(frozen=True)
class Logprob:
    """The model's own log probabilities at one position: before any bias, penalty, temperature or filter."""

    token_id: int
    logprob: float
    top: dict[int, float]
    """The likeliest ids, likeliest first."""


@dataclass(frozen=True)
class _Output:
    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None
    stats: Stats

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
