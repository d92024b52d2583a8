"""Makes a long prompt's KV entries with PyTorch's matrix products and attention.

The weights are held once, packed: each matrix is unpacked just before its product. Everything between the products
is a chore of the kernel's own, in csrc/kernel/prefill.h.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch.nn.functional import linear

from monokernel import _core
from monokernel._core import TILE_OUTPUTS, ChoreKind, Format, Stage
from monokernel.backends.base import Kernel
from monokernel.errors import KernelError
from monokernel.kv_cache import SequenceView
from monokernel.prefill_attention import attend, padded_length
from monokernel.weights import Weights


class PrefillChunk:
    """Some consecutive tokens of one sequence, on their way through the model."""

    def __init__(
        self,
        weights: Weights,
        role: _core.Role,
        kernel: Kernel,
        dtype: torch.dtype,
        slice_bytes: int,
        sequence: SequenceView,
        start: int,
    ) -> None:
        self._weights, self._kernel, self._shape = weights, kernel, weights.shape
        self._dtype, self._slice_bytes, self._start = dtype, slice_bytes, start
        self._device, self._sequence = weights.embedding.device, sequence
        self._common = _core.Chore(
            shape=self._shape,
            role=role,
            weights=weights.record(),
            sequence=sequence.record,
            float32=dtype == torch.float32,
        )

    def fill_cache(self, tokens: list[int], between_layers: Callable[[], None]) -> None:
        """The last layer stops at its keys and values, since nothing reads the rest."""
        last = self._shape.layers - 1
        x = self._run_layers(tokens, last, between_layers)
        self._queries(x, last)
        if not self._residual.sum().isfinite():
            raise KernelError(
                f"a NaN or an infinity appeared in prefill, from position {self._start} on; check the weights"
            )

    def logits(self, tokens: list[int]) -> torch.Tensor:
        x = self._run_layers(tokens, self._shape.layers, lambda: None)
        return self._project(x, 0, Stage.HEAD)[:, : self._shape.vocabulary]

    def _run_layers(self, tokens: list[int], layers: int, between_layers: Callable[[], None]) -> torch.Tensor:
        """Returns the normalised input of the next layer, or of the head."""
        self._count = len(tokens)
        # A draft model's vocabulary may be the shorter.
        ids = torch.tensor(tokens, device=self._device).clamp(max=self._shape.vocabulary - 1)
        self._residual = self._weights.embedding[ids].float()
        x = self._norm(0, 0, Stage.QKV)
        for layer in range(layers):
            between_layers()
            x = self._norm(self._project(self._attend(x, layer), layer, Stage.OUTPUT), layer, Stage.GATE_UP)
            x = self._gate(self._project(x, layer, Stage.GATE_UP), layer)
            x = self._norm(self._project(x, layer, Stage.DOWN), layer + 1, Stage.QKV)
        return x

    def _chore(self, kind: ChoreKind, layer: int, start: int, count: int, **fields: object) -> None:
        for name, value in {"kind": kind, "layer": layer, "start": start, "count": count, **fields}.items():
            setattr(self._common, name, value.data_ptr() if isinstance(value, torch.Tensor) else value)
        self._kernel.chore(self._common)

    def _empty(self, *size: int) -> torch.Tensor:
        return torch.empty(size, dtype=self._dtype, device=self._device)

    def _project(self, x: torch.Tensor, layer: int, stage: Stage) -> torch.Tensor:
        """Without the bias, which the next chore adds."""
        matrix = self._weights.matrices[self._shape.place(layer, stage)]
        if matrix.sources is not None:
            x = x[:, matrix.sources]
        if matrix.format == Format.FLOAT16 and self._dtype == torch.bfloat16:
            x = torch.cat([x, x], 1)  # for the two bf16 terms of each weight
        tiles = matrix.outputs // TILE_OUTPUTS
        at_once = max(self._slice_bytes // (TILE_OUTPUTS * x[0].nbytes), 1)
        unpacked = self._empty(min(tiles, at_once) * TILE_OUTPUTS, x.shape[1])
        y = self._empty(len(x), matrix.outputs)
        for first in range(0, tiles, at_once):
            count = min(at_once, tiles - first)
            self._chore(ChoreKind.UNPACK, layer, first, count, stage=stage, out=unpacked)
            if count == tiles:
                return torch.mm(x, unpacked.T, out=y)
            y[:, first * TILE_OUTPUTS :][:, : count * TILE_OUTPUTS] = linear(x, unpacked[: count * TILE_OUTPUTS])
        return y

    def _norm(self, addend: torch.Tensor | Literal[0], layer: int, reader: Stage) -> torch.Tensor:
        x = self._empty(self._count, self._shape.stream_width)
        self._chore(ChoreKind.NORM, layer, 0, self._count, stage=reader, source=addend, out=x, residual=self._residual)
        return x

    def _gate(self, gate_up: torch.Tensor, layer: int) -> torch.Tensor:
        x = self._empty(self._count, self._shape.columns(Stage.DOWN))
        self._chore(ChoreKind.GATE, layer, 0, self._count, source=gate_up, out=x)
        return x

    def _heads(self, live: int, length: int, heads: int) -> torch.Tensor:
        """[length][heads][head_width], with zeros from `live` on."""
        tensor = self._empty(length, heads, self._shape.head_width)
        if length > live:
            tensor[live:] = 0
        return tensor

    def _queries(self, x: torch.Tensor, layer: int, spare: int = 0) -> torch.Tensor:
        """Also adds the layer's keys and values to the cache."""
        qkv = self._project(x, layer, Stage.QKV)
        queries = self._heads(self._count, self._count + spare, self._shape.heads)
        self._chore(ChoreKind.ROTATE, layer, self._start, self._count, source=qkv, out=queries, residual=self._residual)
        return queries

    def _attend(self, x: torch.Tensor, layer: int) -> torch.Tensor:
        window = self._weights.windows[layer]
        begin = max(self._start + 1 - window, 0) if window else 0
        length = self._start + self._count - begin
        spare = padded_length(self._count, self._device) - self._count if self._start == 0 else 0
        queries = self._queries(x, layer, spare)
        keys, values = (self._heads(length, length + spare, self._shape.kv_heads) for _ in range(2))
        self._chore(ChoreKind.RECALL, layer, begin, length, out=keys, values=values)
        return attend(queries, keys, values, self._shape.query_scale, window)[: self._count].flatten(1)
