"""Writes the few lines that specialise the NVIDIA kernel for a model and a card."""

from dataclasses import dataclass

import torch

from monokernel._core import Shape, Stage

# The generated source checks these against the headers.
BLOCK_THREADS, CREW_THREADS, CREW_BLOCKS = 320, 256, 3
MOST_SPLITS = 64
# Fields of a Card that make any GPU run as a consumer Ampere card does.
AMPERE = {"bulk_copies": False, "shared_bytes": 99 * 1024}
SHAPE_FIELDS = [name for name, member in vars(Shape).items() if isinstance(member, property) and member.fset]


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str
    multiprocessors: int
    shared_bytes: int
    l2_bytes: int
    bulk_copies: bool
    bytes_per_cycle: int  # of memory bandwidth, for one multiprocessor

    def attention_splits(self, kv_heads: int) -> int:
        """Enough that every multiprocessor reads a long history."""
        return min(max(self.multiprocessors // kv_heads, 1), MOST_SPLITS)


def kernel_source(shapes: list[Shape], plans: list[torch.Tensor], card: Card) -> str:
    tuning = {name: getattr(card, name) for name in ("shared_bytes", "l2_bytes", "bulk_copies", "bytes_per_cycle")}
    tuning["residual_tiles"] = max(int(plan[:, Stage.OUTPUT.value, 1].max()) for plan in plans)
    tuning["draft"] = len(shapes) > 1
    target, draft = (_initialiser({name: getattr(shapes[at], name) for name in SHAPE_FIELDS}) for at in (0, -1))
    return f"""\
#include "kernel/shape.h"
#include "platform/nvidia/tuning.h"
namespace mk {{
constexpr Shape model_shape(Role role) {{ return role == kTarget ? Shape{target} : Shape{draft}; }}
constexpr Tuning tuning() {{ return {_initialiser(tuning)}; }}
}}
#include "platform/nvidia/entry.h"
static_assert(mk::kBlockThreads == {BLOCK_THREADS} && mk::kCrewThreads == {CREW_THREADS} &&
              mk::kCrewBlocks == {CREW_BLOCKS}, "the launcher starts this many threads");
"""


def _initialiser(fields: dict[str, int]) -> str:
    def literal(value: float) -> str:
        return f"{value.hex()}f" if isinstance(value, float) else str(value).lower()

    return "{" + ", ".join(f".{name} = {literal(value)}" for name, value in fields.items()) + "}"
