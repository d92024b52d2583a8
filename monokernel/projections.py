"""The kernel's matrices, in terms of the checkpoint's."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from monokernel._core import Format, Shape, Stage, tiles_bytes
from monokernel.description import Attention, Description, Layer, Linear

Order = NDArray[np.int32]  # for each of the kernel's outputs, its row in the checkpoint, or -1 for padding
STACKED = (Stage.EXPERT_GATE_UP, Stage.EXPERT_DOWN)


@dataclass(frozen=True)
class Projection:
    """One of the kernel's matrices: the checkpoint's, stacked and reordered."""

    stage: Stage
    parts: tuple[Linear, ...]
    order: Order
    input_runs: int = 1  # such as heads
    input_padding: int = 0  # columns that the kernel's input has after each run

    def tiles_bytes(self, shape: Shape, format: Format) -> int:
        return tiles_bytes(len(self.order), shape.columns(self.stage), format)


def projections(description: Description) -> dict[int, Projection]:
    """By place."""
    shape = description.shape()
    orders = _orders(description, shape)
    runs = {
        Stage.OUTPUT: (shape.heads, shape.head_width - shape.head_dim),
        Stage.DELTA_OUT: (shape.delta_heads, shape.value_width - shape.delta_value_dim),
        Stage.FUSE: (2, shape.stream_width - shape.hidden),
    }
    found = [(index, *item) for index, layer in enumerate(description.layers) for item in _matrices(layer)]
    found += [(0, Stage.FUSE, (description.fusion.linear,))] if description.fusion else []
    found += [(0, Stage.HEAD, (description.head,))]
    places = {
        shape.place(index, stage): Projection(stage, parts, orders[stage], *runs.get(stage, ()))
        for index, stage, parts in found
    }
    return dict(sorted(places.items()))


def delta_channels(shape: Shape) -> NDArray[np.integer]:
    """A recurrent layer's queries, keys and values, as an Order."""
    keys = _heads(0, 2 * shape.delta_key_heads, shape.delta_key_dim, shape.key_width)
    return np.concatenate([keys, _heads(keys.max() + 1, shape.delta_heads, shape.delta_value_dim, shape.value_width)])


def _matrices(layer: Layer) -> Iterator[tuple[Stage, tuple[Linear, ...]]]:
    if isinstance(mixer := layer.mixer, Attention):
        yield Stage.QKV, (mixer.query, mixer.key, mixer.value)
        yield Stage.OUTPUT, (mixer.output,)
    else:
        yield Stage.DELTA_IN, (mixer.qkv, mixer.gate)
        yield Stage.DELTA_RATES, (mixer.strength, mixer.step)
        yield Stage.DELTA_OUT, (mixer.output,)
    if dense := layer.feed_forward:
        yield Stage.GATE_UP, (dense.gate, dense.up)
        yield Stage.DOWN, (dense.down,)
    if experts := layer.experts:
        yield Stage.ROUTER, (experts.router, *filter(None, [experts.shared_gate]))
        yield Stage.EXPERT_GATE_UP, experts.gate_up
        yield Stage.EXPERT_DOWN, experts.down


def _orders(description: Description, shape: Shape) -> dict[Stage, Order]:
    stream = np.arange(shape.hidden)
    orders: dict[Stage, NDArray[np.integer]] = dict.fromkeys(
        [Stage.FUSE, Stage.OUTPUT, Stage.DELTA_OUT, Stage.DOWN], stream
    )
    orders |= {Stage.QKV: _qkv(description, shape), Stage.HEAD: np.arange(description.head.outputs)}
    orders[Stage.GATE_UP] = _gate_up(np.arange(2 * shape.ffn).reshape(2, -1))
    if shape.recurrent_layers:
        channels = delta_channels(shape)
        gates = _heads(channels.max() + 1, shape.delta_heads, shape.delta_value_dim, shape.value_width)
        orders[Stage.DELTA_IN] = np.concatenate([channels, gates])
        orders[Stage.DELTA_RATES] = np.arange(2 * shape.delta_heads).reshape(2, -1).T.ravel()
    if experts := description.layers[0].experts:
        rows = np.arange(2 * shape.expert_ffn)
        orders[Stage.ROUTER] = np.arange(shape.experts + (shape.ffn > 0))
        orders[Stage.EXPERT_GATE_UP] = _gate_up(rows.reshape(-1, 2).T if experts.interleaved else rows.reshape(2, -1))
        orders[Stage.EXPERT_DOWN] = stream

    def finished(stage: Stage, order: NDArray[np.integer]) -> Order:
        padded = np.pad(order, (0, shape.outputs(stage) - order.size), constant_values=-1)
        if stage in STACKED:
            padded = np.where(padded < 0, -1, padded + (order.max() + 1) * np.arange(shape.experts)[:, None])
        return padded.ravel().astype(np.int32)

    return {stage: finished(stage, order) for stage, order in orders.items() if shape.has(stage)}


def _heads(first: int, count: int, size: int, width: int) -> NDArray[np.integer]:
    return _padded(first + np.arange(count * size).reshape(count, size), width)


def _padded(heads: NDArray[np.integer], width: int) -> NDArray[np.integer]:
    return np.pad(heads, ((0, 0), (0, width - heads.shape[1])), constant_values=-1).ravel()


def _qkv(description: Description, shape: Shape) -> NDArray[np.integer]:
    """Queries, keys, values, and then any gates."""
    first_key = shape.heads * (1 + shape.gated_attention)
    heads = np.arange((first_key + 2 * shape.kv_heads) * shape.head_dim).reshape(-1, shape.head_dim)
    own, (keys, values) = heads[:first_key].reshape(shape.heads, -1, shape.head_dim), np.split(heads[first_key:], 2)
    turned = np.concatenate([own[:, 0], keys])[:, description.ropes[0].paired(shape.head_dim)]
    return _padded(np.concatenate([turned, values, own[:, 1:].reshape(-1, shape.head_dim)]), shape.head_width)


def _gate_up(both: NDArray[np.integer]) -> NDArray[np.integer]:
    """Gate, gate, up, up: four consecutive outputs make one word of activations."""
    both = np.pad(both, ((0, 0), (0, both.shape[1] % 2)), constant_values=-1)
    return both.reshape(2, -1, 2).swapaxes(0, 1).ravel()
