"""Packs a checkpoint's weights onto the device, one matrix at a time."""

import torch
from torch.nn.functional import pad
from tqdm import tqdm

from monokernel import _core
from monokernel._core import Format, Stage
from monokernel.backends.base import Backend
from monokernel.checkpoint import Checkpoint
from monokernel.memory import Storage
from monokernel.packer import Intake, PackedMatrix, Packer, expected_format
from monokernel.plan import make_plan
from monokernel.projections import projections


class Weights:
    """Everything of a model that no launch changes."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend, shape: _core.Shape, storage: Storage) -> None:
        """Completes `shape` with how the weights are stored."""
        description, tensors = checkpoint.description, checkpoint.tensors
        self.shape = shape
        gains = torch.stack([tensors[name].float() for name in description.norms()])
        self.matrices = _pack_matrices(checkpoint, backend, shape, storage, gains)
        shape.shuffled = any(matrix.sources is not None for matrix in self.matrices.values())
        shape.formats = sum({1 << matrix.format.value for matrix in self.matrices.values()})
        shape.float16_embedding = tensors.dtype(description.embedding) == torch.float16

        def widened(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
            result = torch.zeros(len(values), shape.stream_width, dtype=dtype, device=backend.device)
            result[:, : shape.hidden] = values
            return result

        embedding_type = torch.float16 if shape.float16_embedding else torch.bfloat16
        self.embedding = widened(tensors[description.embedding], embedding_type)
        self.gains = widened(gains, torch.float32)
        halves = [
            tensors[name].float().view(2, -1) for layer in description.layers for name in layer.mixer.qk_norms or ()
        ]
        spare = (shape.head_width - shape.head_dim) // 2
        self.head_gains = (pad(torch.stack(halves), (0, spare)) if halves else torch.empty(0)).to(backend.device)
        self.windows = [shape.window * layer.mixer.windowed for layer in description.layers]
        self._windowed = torch.tensor(self.windows, dtype=torch.int32, device=backend.device)
        self.plan = torch.from_numpy(make_plan(shape, backend.workers, backend.streams_ahead)).to(backend.device)
        records = (
            self.matrices[at].record() if at in self.matrices else _core.Matrix()
            for at in range(max(self.matrices) + 1)
        )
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


def expected_bytes(checkpoint: Checkpoint, storage: Storage) -> int:
    """What the matrices and the embedding will take, if each matrix gets the format that is expected."""
    shape, places = checkpoint.description.shape(), projections(checkpoint.description).values()
    matrices = sum(item.tiles_bytes(shape, expected_format(checkpoint, item, storage)) for item in places)
    return matrices + 2 * shape.vocabulary * shape.stream_width


def _pack_matrices(
    checkpoint: Checkpoint, backend: Backend, shape: _core.Shape, storage: Storage, gains: torch.Tensor
) -> dict[int, PackedMatrix]:
    """Last to first, since a matrix may need something of the one before it, or of its norm's `gains`."""
    places = projections(checkpoint.description)
    sizes = {place: projection.tiles_bytes(shape, Format.BF16) for place, projection in places.items()}
    packer = Packer(checkpoint, shape, storage, backend, backend.arena(sum(sizes.values())))
    matrices, intake, norm = {}, Intake(), len(gains)
    with tqdm(desc="Packing", total=sum(sizes.values()), unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for place, projection in reversed(places.items()):
            matrices[place], intake = packer.pack(projection, intake if projection.stage == Stage.GATE_UP else Intake())
            if projection.stage in (Stage.QKV, Stage.GATE_UP, Stage.HEAD):
                norm -= 1
                gains[norm] /= 1 if intake.divisors is None else intake.divisors
            bar.update(sizes[place])
    return dict(reversed(matrices.items()))
