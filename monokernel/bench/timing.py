"""What is timed, in the same way for every engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    tokens_per_second: float
    time_to_first_token: float | None  # None where the engine has no prefill of its own
    cached_time_to_first_token: float | None = None  # for the same prompt again, with a few more tokens

    @classmethod
    def of(cls, start: float | None, arrivals: Sequence[float]) -> "Timing":
        rate = (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])
        return cls(rate, None if start is None else arrivals[0] - start)


# Continues the prompt by that many tokens.
Decoder = Callable[[list[int], int], Timing]
