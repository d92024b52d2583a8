"""What is timed, in the same way for every engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

PEERS = ("transformers", "torch.compile", "llama.cpp", "transformers-float32", "monokernel-bf16")
# Overrides a checkpoint's generation_config.json.
PLAIN: dict[str, Any] = {
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "stop": (),
    "ignore_eos": True,
    "speculate": False,
}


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
