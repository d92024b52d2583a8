"""One request's state inside the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from monokernel.kv_cache import Lease
from monokernel.options import Settings


@dataclass
class Job:
    tokens: list[int]  # the prompt, then the reply so far
    settings: Settings = field(default_factory=Settings)
    max_tokens: int = 0
    stop_tokens: Sequence[int] = ()
    lease: Lease = field(default_factory=Lease)
    cached: int = 0  # how many of the tokens the prefix cache had KV entries for
    computed: int = 0  # how many are known to have them now, unless the lease has been emptied
    launches: int = 0
    stopped: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def tokens_left(self) -> int:
        return self.prompt_length + self.max_tokens - len(self.tokens)
