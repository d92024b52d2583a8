"""Packs a checkpoint's weights onto the device, one matrix at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad
from tqdm import tqdm

from monokernel import _core
from monokernel._core import Format, Stage
from monokernel.backends.base import Arena, Backend
from monokernel.checkpoint import Checkpoint
from monokernel.description import Description, Linear
from monokernel.errors import UnsupportedModelError
from monokernel.plan import make_plan

Order = NDArray[np.int32]  # for each of the kernel's outputs, its row in the checkpoint, or -1 for padding


@dataclass(frozen=True)
class Projection:
    """One of the kernel's matrices: the checkpoint's, stacked and reordered."""

    stage: Stage
    parts: tuple[Linear, ...]
    order: Order


@dataclass(frozen=True)
class PackedMatrix:
    tiles: torch.Tensor
    notes: torch.Tensor
    outputs: int
    format: Format

    def record(self) -> _core.Matrix:
        return _core.Matrix(
            tiles=self.tiles.data_ptr(), notes=self.notes.data_ptr(), outputs=self.outputs, format=self.format
        )


class Weights:
    """Everything of a model that no launch changes."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend, shape: _core.Shape, packed: bool) -> None:
        """Completes `shape` with how the weights are stored."""
        description, tensors = checkpoint.description, checkpoint.tensors
        self.shape = shape
        arena = backend.arena(_stored_bytes(description, Format.BF16))
        places = list(projections(description))
        self.matrices: dict[int, PackedMatrix] = {}
        sizes = {place: _tiles_bytes(shape, item.stage, Format.BF16) for place, item in enumerate(places) if item}
        with tqdm(
            desc="Packing", total=sum(sizes.values()), unit="B", unit_scale=True, leave=False, disable=None
        ) as bar:
            for place, projection in enumerate(places):
                if projection:
                    self.matrices[place] = _pack(checkpoint, shape, projection, backend, arena, packed)
                    bar.update(sizes[place])
        shape.formats = sum({1 << matrix.format.value for matrix in self.matrices.values()})
        shape.float16_embedding = tensors.dtype(description.embedding) == torch.float16

        def widened(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
            result = torch.zeros(len(values), shape.stream_width, dtype=dtype, device=backend.device)
            result[:, : shape.hidden] = values
            return result

        embedding_type = torch.float16 if shape.float16_embedding else torch.bfloat16
        self.embedding = widened(tensors[description.embedding], embedding_type)
        self.gains = widened(torch.stack([tensors[name].float() for name in description.norms()]), torch.float32)
        halves = [
            tensors[name].float().view(2, -1) for layer in description.layers for name in layer.mixer.qk_norms or ()
        ]
        spare = (shape.head_width - shape.head_dim) // 2
        self.head_gains = (pad(torch.stack(halves), (0, spare)) if halves else torch.empty(0)).to(backend.device)
        self.windows = [shape.window * layer.mixer.windowed for layer in description.layers]
        self._windowed = torch.tensor(self.windows, dtype=torch.int32, device=backend.device)
        self.plan = torch.from_numpy(make_plan(shape, backend.workers, backend.streams_ahead)).to(backend.device)
        records = (self.matrices[place].record() if item else _core.Matrix() for place, item in enumerate(places))
        self._table = torch.frombuffer(bytearray().join(map(bytes, records)), dtype=torch.uint8).to(backend.device)

    @property
    def bytes_per_token(self) -> int:
        return sum(matrix.tiles.nbytes + matrix.notes.nbytes for matrix in self.matrices.values())

    @property
    def nbytes(self) -> int:
        return self.bytes_per_token + self.embedding.nbytes

    def record(self) -> _core.Weights:
        return _core.Weights(
            matrices=self._table.data_ptr(),
            plan=self.plan.data_ptr(),
            embedding=self.embedding.data_ptr(),
            gains=self.gains.data_ptr(),
            head_gains=self.head_gains.data_ptr(),
            windowed=self._windowed.data_ptr(),
        )


def expected_bytes(checkpoint: Checkpoint, packed: bool) -> int:
    """What the weights will take, if every matrix that may be packed can be."""
    packs = packed and checkpoint.tensors.dtype(checkpoint.description.head.weight) != torch.float16
    return _stored_bytes(checkpoint.description, Format.PACKED if packs else Format.BF16)


def _stored_bytes(description: Description, format: Format) -> int:
    """What the matrices and the embedding take, if every matrix has this format."""
    shape = description.shape()
    matrices = sum(_tiles_bytes(shape, item.stage, format) for item in projections(description) if item)
    return matrices + 2 * shape.vocabulary * shape.stream_width


def projections(description: Description) -> Iterator[Projection | None]:
    """One for each place. Attention has none."""
    shape = description.shape()

    def padded(stage: Stage, order: NDArray[np.integer]) -> Order:
        return np.pad(order.ravel(), (0, shape.outputs(stage) - order.size), constant_values=-1).astype(np.int32)

    # RoPE turns element i with element i + head_dim / 2. The kernel wants the two side by side.
    heads = np.arange((shape.heads + 2 * shape.kv_heads) * shape.head_dim).reshape(-1, shape.head_dim)
    turned = heads[: -shape.kv_heads].reshape(-1, 2, shape.head_dim // 2).swapaxes(1, 2).reshape(-1, shape.head_dim)
    heads = np.concatenate([turned, heads[-shape.kv_heads :]])
    qkv = padded(Stage.QKV, np.pad(heads, ((0, 0), (0, shape.head_width - shape.head_dim)), constant_values=-1))
    # Gate, gate, up, up: four consecutive outputs make one word of activations.
    both = np.pad(np.arange(2 * shape.ffn).reshape(2, -1), ((0, 0), (0, shape.ffn % 2)), constant_values=-1)
    gate_up = padded(Stage.GATE_UP, both.reshape(2, -1, 2).swapaxes(0, 1))
    stream = padded(Stage.OUTPUT, np.arange(shape.hidden))

    for layer in description.layers:
        mixer, ffn = layer.mixer, layer.feed_forward
        yield Projection(Stage.QKV, (mixer.query, mixer.key, mixer.value), qkv)
        yield None
        yield Projection(Stage.OUTPUT, (mixer.output,), stream)
        yield Projection(Stage.GATE_UP, (ffn.gate, ffn.up), gate_up)
        yield Projection(Stage.DOWN, (ffn.down,), stream)
    yield Projection(Stage.HEAD, (description.head,), padded(Stage.HEAD, np.arange(shape.vocabulary)))


def _tiles_bytes(shape: _core.Shape, stage: Stage, format: Format) -> int:
    return _core.tiles_bytes(shape.outputs(stage), shape.columns(stage), format)


def _pack(
    checkpoint: Checkpoint, shape: _core.Shape, projection: Projection, backend: Backend, arena: Arena, packed: bool
) -> PackedMatrix:
    tensors, order = checkpoint.tensors, projection.order
    parts = _as_16_bits([tensors[linear.weight] for linear in projection.parts])
    if projection.stage == Stage.OUTPUT and shape.head_width != shape.head_dim:
        parts = [pad(parts[0].view(shape.hidden, shape.heads, -1), (0, shape.head_width - shape.head_dim)).flatten(1)]
    biases = None
    if any(linear.biased for linear in projection.parts):
        pairs = zip(projection.parts, parts, strict=True)
        stacked = [tensors[linear.bias].float() if linear.biased else torch.zeros(len(part)) for linear, part in pairs]
        biases = pad(torch.cat(stacked), (0, 1)).numpy()[order]  # -1 picks the zero at the end

    bits = [part.view(torch.uint16).numpy() for part in parts]
    plain = Format.FLOAT16 if parts[0].dtype == torch.float16 else Format.BF16
    for format in [Format.PACKED] * (packed and plain == Format.BF16) + [plain]:
        tiles = arena.stage(_tiles_bytes(shape, projection.stage, format))
        notes = _core.pack(bits, order, biases, format, backend.layout, tiles.numpy(), torch.get_num_threads())
        if notes is not None:
            return PackedMatrix(arena.keep(tiles), torch.from_numpy(notes).to(backend.device), len(order), format)
    raise AssertionError("a plain format takes any matrix")


def _as_16_bits(parts: list[torch.Tensor]) -> list[torch.Tensor]:
    """bf16, unless that would change a float16 value. Many float16 checkpoints were converted from bf16."""

    def needs_float16(part: torch.Tensor) -> bool:
        # The first row nearly always settles it.
        return part.dtype == torch.float16 and not all(torch.equal(x.bfloat16().half(), x) for x in (part[0], part))

    if not any(map(needs_float16, parts)):
        return [part.bfloat16() for part in parts]
    if any(part.dtype != torch.float16 for part in parts):
        raise UnsupportedModelError("float16 and other types are mixed within one layer's projections")
    return parts
