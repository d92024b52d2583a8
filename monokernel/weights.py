"""Packs a checkpoint's weights onto the device, one matrix at a time."""

import torch
from tqdm import tqdm

from monokernel import _core
from monokernel._core import Format, LayerKind, Stage
from monokernel.backends.base import Backend
from monokernel.checkpoint import Checkpoint
from monokernel.constants import read_constants
from monokernel.memory import Storage
from monokernel.packer import Intake, PackedMatrix, Packer, expected_format
from monokernel.plan import make_plan
from monokernel.projections import STACKED, Projection, projections

FEEDS = {Stage.GATE_UP: Stage.DOWN, Stage.EXPERT_GATE_UP: Stage.EXPERT_DOWN}


class Weights:
    """Everything of a rank's share of a model that no launch changes."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        shape: _core.Shape,
        storage: Storage,
        rank: int = 0,
        target: "Weights | None" = None,
        neighbour: "Weights | None" = None,
    ) -> None:
        """Completes `shape` with how the weights are stored.

        A multi-token head borrows from its `target`, and a rank from its `neighbour` on the same device.
        """
        self.rank, backend = rank, backend.of_rank(rank)
        description, head = checkpoint.description, shape.place(0, Stage.HEAD)
        self.shape, self.kinds = shape, [layer.kind for layer in description.layers]
        constants = read_constants(checkpoint, shape)
        places = _own_projections(checkpoint)
        sizes = {place: projection.tiles_bytes(shape, Format.BF16) for place, projection in places.items()}
        room = sum(sizes.values()) + (sizes[head] if shape.screened else 0)
        packer = Packer(checkpoint, shape, storage, backend, backend.arena(room))
        self.matrices, intakes = _pack_matrices(packer, places, sizes, shape)
        formats = {matrix.format for matrix in self.matrices.values()}
        if shape.screened:
            screen, constants["margins"] = packer.pack_screen(places[head], constants["gains"][-1])
            self.matrices[shape.place(0, Stage.SCREEN)] = screen
        self.nbytes = sum(matrix.nbytes for matrix in self.matrices.values())
        if target and shape.fuses:
            self.embedding: torch.Tensor = target.embedding
            self.matrices[head], intakes[head] = target.lightest_head, target.head_intake  # guesses need not be exact
            formats.add(self.matrices[head].format)
        elif neighbour:
            self.embedding = neighbour.embedding
        else:
            stored = checkpoint.tensors[description.embedding]
            dtype = torch.float16 if stored.dtype == torch.float16 else torch.bfloat16
            self.embedding = torch.zeros(len(stored), shape.stream_width, dtype=dtype, device=backend.device)
            self.embedding[:, : shape.hidden] = stored
            self.nbytes += self.embedding.nbytes
        self.head_intake: Intake = intakes[head]
        for place, intake in intakes.items():
            if intake.divisors is not None and _core.reads_stream(stage := shape.stage_at(place)):
                constants["gains"][2 * (place // shape.layer_places) + (stage == Stage.GATE_UP), : shape.hidden] /= (
                    intake.divisors
                )
        shape.shuffled = any(matrix.sources is not None for matrix in self.matrices.values())
        shape.formats |= sum(1 << format.value for format in formats)
        shape.float16_embedding = self.embedding.dtype == torch.float16

        self.plan = torch.from_numpy(make_plan(shape, backend.workers, backend.streams_ahead)).to(backend.device)
        records = (
            self.matrices[at].record() if at in self.matrices else _core.Matrix()
            for at in range(shape.place(0, Stage.VOTE))
        )
        constants["matrices"] = torch.frombuffer(bytearray().join(map(bytes, records)), dtype=torch.uint8)
        self.tables = {name: tensor.contiguous().to(backend.device) for name, tensor in constants.items()}
        self.tables |= {"plan": self.plan, "embedding": self.embedding}

    @property
    def sinks(self) -> torch.Tensor:
        return self.tables["sinks"]

    @property
    def windows(self) -> list[int]:
        """Of the layers that attend; 0 where there is none."""
        return [self.shape.window * (kind == LayerKind.WINDOWED) for kind in self.kinds if kind != LayerKind.RECURRENT]

    @property
    def expert_bytes_per_token(self) -> int:
        stacks = sum(matrix.nbytes for place, matrix in self.matrices.items() if self.shape.stage_at(place) in STACKED)
        return stacks and stacks * self.shape.picks // self.shape.experts

    @property
    def lightest_head(self) -> PackedMatrix:
        return self.matrices[self.shape.place(0, Stage.SCREEN if self.shape.screened else Stage.HEAD)]

    def bytes_per_token(self, screened: bool = False) -> int:
        """The few tiles that follow a screen are not counted."""
        apart = (*STACKED, Stage.HEAD, Stage.SCREEN)
        layers = sum(
            matrix.nbytes for place, matrix in self.matrices.items() if self.shape.stage_at(place) not in apart
        )
        head = self.lightest_head if screened else self.matrices[self.shape.place(0, Stage.HEAD)]
        return layers + self.expert_bytes_per_token + head.nbytes

    def record(self) -> _core.Weights:
        return _core.Weights(**{name: tensor.data_ptr() for name, tensor in self.tables.items()})


def load_ranks(
    shards: list[Checkpoint],
    backend: Backend,
    shape: _core.Shape,
    storage: Storage,
    target: list[Weights] | None = None,
) -> list[Weights]:
    ranks: list[Weights] = []
    for rank, checkpoint in enumerate(shards):
        neighbour = ranks[-1] if rank % backend.local_ranks else None
        ranks.append(Weights(checkpoint, backend, shape, storage, rank, target[rank] if target else None, neighbour))
    return ranks


def expected_bytes(checkpoint: Checkpoint, storage: Storage) -> int:
    """What the matrices and the embedding will take, if each matrix gets the format that is expected."""
    shape, places = checkpoint.description.shape(), _own_projections(checkpoint).values()
    matrices = sum(item.tiles_bytes(shape, expected_format(checkpoint, item, storage)) for item in places)
    return matrices + (0 if shape.fuses else 2 * shape.vocabulary * shape.stream_width)


def screen_sizes(checkpoint: Checkpoint, storage: Storage) -> tuple[int, int]:
    """The bytes of a screen of the LM head, and those that it saves a pass: none, if the head can have no screen."""
    model = checkpoint.description
    shape = model.shape()
    head = projections(model)[shape.place(0, Stage.HEAD)]
    format, size = expected_format(checkpoint, head, storage), head.tiles_bytes(shape, Format.INT8)
    exact = format in (Format.PACKED, Format.FLOAT16) and storage.weights != "bf16"
    possible = exact and not (model.lanes or model.head.biased)  # the margins cover neither
    return size, head.tiles_bytes(shape, format) - size if possible else 0


def _own_projections(checkpoint: Checkpoint) -> dict[int, Projection]:
    borrows = checkpoint.description.fusion is not None
    return {
        place: one
        for place, one in projections(checkpoint.description).items()
        if not (borrows and one.stage == Stage.HEAD)
    }


def _pack_matrices(
    packer: Packer, places: dict[int, Projection], sizes: dict[int, int], shape: _core.Shape
) -> tuple[dict[int, PackedMatrix], dict[int, Intake]]:
    """Last to first, since a matrix may need something of the one that feeds it."""
    matrices, intakes = {}, dict[int, Intake]()
    with tqdm(desc="Packing", total=sum(sizes.values()), unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for place, projection in reversed(places.items()):
            fed = FEEDS.get(projection.stage)
            reader = intakes[shape.place(place // shape.layer_places, fed)] if fed else Intake()
            matrices[place], intakes[place] = packer.pack(projection, reader)
            bar.update(sizes[place])
    return dict(reversed(matrices.items())), intakes
