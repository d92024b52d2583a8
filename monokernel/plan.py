"""Decides which tiles of each matrix a worker owns."""

import heapq

import numpy as np
from numpy.typing import NDArray

from monokernel._core import TILE_OUTPUTS, Shape, Stage


def make_plan(shape: Shape, workers: int, streams_ahead: bool) -> NDArray[np.int32]:
    """[worker][stage] of (first tile, count).

    A worker that streams weights ahead is busy whichever stage they belong to, so a layer's bytes are evened out.
    Any other would idle, so each stage is.
    """
    counts = np.zeros((workers, Stage.HEAD.value + 1), np.int32)
    loads = [(0, worker) for worker in range(workers)]
    # A tile of the residual stream brings two matrices with it, so those are dealt first.
    for stages in ([Stage.OUTPUT, Stage.DOWN], [Stage.GATE_UP], [Stage.QKV], [Stage.HEAD]):
        if not streams_ahead or stages == [Stage.HEAD]:
            loads = [(0, worker) for worker in range(workers)]
        cost = sum(map(shape.columns, stages))
        dealt = [0] * workers
        for _ in range(shape.outputs(stages[0]) // TILE_OUTPUTS):
            load, worker = loads[0]
            heapq.heapreplace(loads, (load + cost, worker))
            dealt[worker] += 1
        for stage in stages:
            counts[:, stage.value] = dealt
    return np.stack([counts.cumsum(0) - counts, counts], -1).astype(np.int32)
