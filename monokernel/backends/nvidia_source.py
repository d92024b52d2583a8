"""Writes the few lines that specialise the NVIDIA kernel for a model and a card."""

import math
from dataclasses import dataclass

import torch

from monokernel._core import Format, Shape, Stage

BLOCK_THREADS = 320  # kBlockThreads; the generated source checks it
# Less starves the memory bus, and polls queue behind more.
BYTES_IN_FLIGHT = 48 * 1024
SHAPE_FIELDS = [name for name, member in vars(Shape).items() if isinstance(member, property) and member.fset]


@dataclass(frozen=True)
class Card:
    name: str
    architecture: str
    multiprocessors: int
    shared_bytes: int
    bytes_per_cycle: int  # of memory bandwidth, for one multiprocessor


def kernel_source(shape: Shape, plan: torch.Tensor, card: Card) -> str:
    tuning = {
        "shared_bytes": card.shared_bytes,
        "residual_tiles": int(plan[:, Stage.OUTPUT.value, 1].max()),
        "in_flight": max(2, round(BYTES_IN_FLIGHT / _typical_slot_bytes(shape))),
        "l2_ahead": 8,
        "bytes_per_cycle": card.bytes_per_cycle,
    }
    return f"""\
#include "kernel/shape.h"
#include "platform/nvidia/tuning.h"
namespace mk {{
constexpr Shape model_shape() {{ return {_initialiser({name: getattr(shape, name) for name in SHAPE_FIELDS})}; }}
constexpr Tuning tuning() {{ return {_initialiser(tuning)}; }}
}}
#include "platform/nvidia/entry.h"
static_assert(mk::kBlockThreads == {BLOCK_THREADS}, "the launcher starts this many threads");
"""


def _typical_slot_bytes(shape: Shape) -> float:
    """A slot holds up to 1,024 columns of a tile, and most tiles are as wide as the residual stream."""
    columns = shape.stream_width / math.ceil(shape.stream_width / 1024)
    return columns * (24 if shape.formats >> Format.PACKED.value & 1 else 32)


def _initialiser(fields: dict[str, int]) -> str:
    def literal(value: float) -> str:
        return f"{value.hex()}f" if isinstance(value, float) else str(value).lower()

    return "{" + ", ".join(f".{name} = {literal(value)}" for name, value in fields.items()) + "}"
