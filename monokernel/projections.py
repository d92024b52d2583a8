"""The kernel's matrices, in terms of the checkpoint's."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from monokernel._core import Format, Shape, Stage, tiles_bytes
from monokernel.description import Description, Linear

Order = NDArray[np.int32]  # for each of the kernel's outputs, its row in the checkpoint, or -1 for padding


@dataclass(frozen=True)
class Projection:
    """One of the kernel's matrices: the checkpoint's, stacked and reordered."""

    stage: Stage
    parts: tuple[Linear, ...]
    order: Order

    def tiles_bytes(self, shape: Shape, format: Format) -> int:
        return tiles_bytes(shape.outputs(self.stage), shape.columns(self.stage), format)


def projections(description: Description) -> dict[int, Projection]:
    """By place. Attention has none."""
    shape = description.shape()

    # RoPE turns element i with element i + head_dim / 2. The kernel wants the two side by side.
    heads = np.arange((shape.heads + 2 * shape.kv_heads) * shape.head_dim).reshape(-1, shape.head_dim)
    turned = heads[: -shape.kv_heads].reshape(-1, 2, shape.head_dim // 2).swapaxes(1, 2).reshape(-1, shape.head_dim)
    heads = np.concatenate([turned, heads[-shape.kv_heads :]])
    qkv = _padded(shape, Stage.QKV, np.pad(heads, ((0, 0), (0, shape.head_width - shape.head_dim)), constant_values=-1))
    gate_up = gate_up_order(shape, np.arange(shape.ffn))
    stream = _padded(shape, Stage.OUTPUT, np.arange(shape.hidden))

    head = Projection(Stage.HEAD, (description.head,), _padded(shape, Stage.HEAD, np.arange(shape.vocabulary)))
    places = {shape.place(0, Stage.HEAD): head}
    for index, layer in enumerate(description.layers):
        mixer, ffn = layer.mixer, layer.feed_forward
        for projection in (
            Projection(Stage.QKV, (mixer.query, mixer.key, mixer.value), qkv),
            Projection(Stage.OUTPUT, (mixer.output,), stream),
            Projection(Stage.GATE_UP, (ffn.gate, ffn.up), gate_up),
            Projection(Stage.DOWN, (ffn.down,), stream),
        ):
            places[shape.place(index, projection.stage)] = projection
    return dict(sorted(places.items()))


def gate_up_order(shape: Shape, activations: NDArray[np.integer]) -> Order:
    """Gate, gate, up, up: four consecutive outputs make one word of activations, which come in the order given."""
    both = np.pad(np.stack([activations, shape.ffn + activations]), ((0, 0), (0, shape.ffn % 2)), constant_values=-1)
    return _padded(shape, Stage.GATE_UP, both.reshape(2, -1, 2).swapaxes(0, 1))


def _padded(shape: Shape, stage: Stage, order: NDArray[np.integer]) -> Order:
    return np.pad(order.ravel(), (0, shape.outputs(stage) - order.size), constant_values=-1).astype(np.int32)
