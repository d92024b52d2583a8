"""Decides which tiles of each matrix a worker owns."""

import heapq

import numpy as np
from numpy.typing import NDArray

from monokernel._core import TILE_OUTPUTS, Shape, Stage

# These add to the residual stream, whose tiles have one owner each.
OWNED = (Stage.FUSE, Stage.OUTPUT, Stage.DELTA_OUT, Stage.DOWN, Stage.EXPERT_DOWN)


def make_plan(shape: Shape, workers: int, streams_ahead: bool) -> NDArray[np.int32]:
    """[worker][stage] of (first tile, count). The tiles of EXPERT_GATE_UP are those of one row's experts.

    A worker that streams weights ahead is busy whichever stage they belong to, so the bytes between two waits for a
    route are evened out. Any other would idle, so each stage is.
    """
    counts, idle = np.zeros((workers, Stage.VOTE.value), np.int64), np.zeros(workers, np.int64)

    def deal(loads: NDArray[np.int64], *stages: Stage) -> NDArray[np.int64]:
        for stage in filter(shape.has, stages):
            heap = sorted(zip((loads if streams_ahead else idle).tolist(), range(workers), strict=True))
            dealt, cost = [0] * workers, shape.columns(stage)
            for _ in range(
                shape.outputs(stage) // TILE_OUTPUTS * (shape.picks if stage == Stage.EXPERT_GATE_UP else 1)
            ):
                load, worker = heap[0]
                heapq.heapreplace(heap, (load + cost, worker))
                dealt[worker] += 1
            counts[:, stage.value] = dealt
            loads = loads + cost * counts[:, stage.value]
        return loads

    deal(idle, Stage.OUTPUT)
    owned = counts[:, Stage.OUTPUT.value].copy()
    for stage in filter(shape.has, OWNED):
        counts[:, stage.value] = owned
    mixer, down = owned * shape.columns(Stage.OUTPUT), owned * shape.columns(Stage.DOWN)
    if shape.experts:
        deal(owned * shape.picks * shape.columns(Stage.EXPERT_DOWN) + down, Stage.EXPERT_GATE_UP)
        loads = deal(mixer, Stage.ROUTER, Stage.GATE_UP)
    else:
        loads = deal(mixer + down, Stage.GATE_UP)
    deal(loads, Stage.QKV)
    deal(loads, Stage.DELTA_IN, Stage.DELTA_RATES)
    deal(idle, Stage.HEAD)
    counts[:, Stage.SCREEN.value] = counts[:, Stage.HEAD.value] * shape.screened
    return np.stack([counts.cumsum(0) - counts, counts], -1).astype(np.int32)
