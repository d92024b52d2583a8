"""Writes the few lines that specialise the GPU kernel for a model and a card."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from monokernel._core import Shape, Stage

# The generated source checks these against the headers.
BLOCK_THREADS = {"nvidia": 320, "amd": 512}
CREW_THREADS, CREW_BLOCKS = 256, 3
MOST_SPLITS = 64
# Limits on a Card that make an NVIDIA GPU run as a consumer Ampere card does.
AMPERE = {"bulk_copies": False, "shared_bytes": 99 * 1024}
SHAPE_FIELDS = [name for name, member in vars(Shape).items() if isinstance(member, property) and member.fset]


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str
    multiprocessors: int
    shared_bytes: int
    chiplets: int = 1
    local_ranks: int = 1  # that share the multiprocessors equally
    # Only NVIDIA's kernel uses these.
    l2_bytes: int = 0
    bulk_copies: bool = False
    bytes_per_cycle: int = 1  # of memory bandwidth, for one multiprocessor
    in_flight_bytes: int = 48 * 1024  # on an H100 much less starves the memory bus, and polls queue behind more

    @property
    def vendor(self) -> str:
        return "amd" if self.architecture.startswith("gfx") else "nvidia"

    @property
    def workers(self) -> int:
        return self.multiprocessors // self.local_ranks

    @property
    def blocks(self) -> int:
        return self.workers * self.local_ranks

    def limited(self, **limits: Any) -> "Card":
        return replace(self, **{name: min(limit, getattr(self, name)) for name, limit in limits.items()})

    def attention_splits(self, kv_heads: int) -> int:
        """Enough that every multiprocessor reads a long history."""
        return min(max(self.workers // kv_heads, 1), MOST_SPLITS)


def kernel_source(shapes: list[Shape], plans: list[torch.Tensor], card: Card, profiles: bool = False) -> str:
    copied = ("shared_bytes", "l2_bytes", "bulk_copies", "bytes_per_cycle", "in_flight_bytes")
    tuning = {name: getattr(card, name) for name in copied}
    tuning["chiplets"] = 1 if card.blocks % card.chiplets else card.chiplets
    tuning["residual_tiles"] = max(int(plan[:, Stage.OUTPUT.value, 1].max()) for plan in plans)
    tuning |= {"draft": len(shapes) > 1, "profiles": profiles, "local_ranks": card.local_ranks}
    target, draft = (_initialiser({name: getattr(shapes[at], name) for name in SHAPE_FIELDS}) for at in (0, -1))
    return f"""\
#ifdef __HIP__
#pragma clang force_cuda_host_device begin
#endif
#include "kernel/shape.h"
#include "platform/gpu/tuning.h"
namespace mk {{
constexpr Shape model_shape(Role role) {{ return role == kTarget ? Shape{target} : Shape{draft}; }}
constexpr Tuning tuning() {{ return {_initialiser(tuning)}; }}
}}
#include "platform/{card.vendor}/entry.h"
static_assert(mk::kBlockThreads == {BLOCK_THREADS[card.vendor]} && mk::kCrewThreads == {CREW_THREADS} &&
              mk::kCrewBlocks == {CREW_BLOCKS}, "the launcher starts this many threads");
#ifdef __HIP__
#pragma clang force_cuda_host_device end
#endif
"""


def _initialiser(fields: dict[str, int]) -> str:
    def literal(value: float) -> str:
        return f"{value.hex()}f" if isinstance(value, float) else str(value).lower()

    return "{" + ", ".join(f".{name} = {literal(value)}" for name, value in fields.items()) + "}"
