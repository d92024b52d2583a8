"""What `bench` and `profile` run: a checkpoint or a named shape, and how it is put on the device."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from monokernel.backends import choose_backend
from monokernel.backends.base import Backend
from monokernel.backends.gpu import GpuBackend
from monokernel.backends.gpu_source import AMPERE
from monokernel.bench.random_weights import RandomTensors, write_checkpoint
from monokernel.bench.shapes import SHAPES, UNWRITTEN, shape_config
from monokernel.checkpoint import Checkpoint, open_checkpoint
from monokernel.memory import Storage
from monokernel.model import Model
from monokernel.sharding import check_ranks

MOST_IN_FLIGHT = 1024


@dataclass(frozen=True)
class Placement:
    device: str
    weights: Any
    kv_cache: Any
    draft: str | None
    exact_head: bool
    as_ampere: bool
    in_flight: int | None  # KB
    tensor_parallel: int
    one_card: bool

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> Self:
        check_ranks(arguments.tensor_parallel)
        device = choose_backend(arguments.device).device
        if device.type == "cpu" and (arguments.as_ampere or arguments.in_flight is not None):
            raise ValueError("--as-ampere and --in-flight need a GPU")
        if torch.version.hip and arguments.in_flight is not None:
            raise ValueError("--in-flight needs an NVIDIA GPU")
        if arguments.in_flight is not None and not 1 <= arguments.in_flight <= MOST_IN_FLIGHT:
            raise ValueError(f"--in-flight must be from 1 to {MOST_IN_FLIGHT} KB")
        given = {field.name: getattr(arguments, field.name) for field in fields(cls)}
        return replace(cls(**given), device=str(device))

    def backend(self) -> Backend:
        backend = choose_backend(self.device, **AMPERE if self.as_ampere else {})
        if isinstance(backend, GpuBackend) and self.in_flight:
            backend.card = replace(backend.card, in_flight_bytes=1024 * self.in_flight)
        return backend.with_ranks(self.tensor_parallel, 1 if self.one_card else self.tensor_parallel)

    def load(self, checkpoint: Checkpoint, draft: Checkpoint | None = None, prefix_cache: bool = True) -> Model:
        storage = Storage(self.weights, self.kv_cache == "fp8", prefix_cache, exact_head=self.exact_head)
        return Model(checkpoint, self.backend(), storage, draft)


@contextmanager
def opener_of(label: str, placement: Placement) -> Iterator[Callable[[], Checkpoint]]:
    if label not in SHAPES:
        yield partial(open_checkpoint, label)
        return
    print(f"Making random weights for {label}", file=sys.stderr)
    tensors, written = RandomTensors(shape_config(label), torch.device(placement.device)), label not in UNWRITTEN
    with tempfile.TemporaryDirectory(prefix="monokernel-") as folder:
        write_checkpoint(shape_config(label), Path(folder), tensors if written else None)
        yield partial(open_checkpoint, folder, tensors=None if written else tensors)
