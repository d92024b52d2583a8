"""What one rank reads, multiplies and waits for in a decode step, from a config alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

from monokernel._core import PAGE_POSITIONS, TILE_OUTPUTS, UNIT_COLUMNS, Format, code_bits, tiles_bytes
from monokernel.description import Attention, Description, Layer
from monokernel.memory import Storage
from monokernel.packer import WANTED_FORMATS
from monokernel.quantised import WHOLE_ROW, Code, kernel_format
from monokernel.sharding import kv_heads_of_rank

# With Delayed Tensor Parallelism, only this many layers wait for their all-reduces.
UNDELAYED_LAYERS = 2


class Formats(NamedTuple):
    dense: Format
    experts: Format
    steering: Format  # routers, and a recurrent layer's rates
    head: Format


@dataclass(frozen=True)
class Matrix:
    """One rank's share."""

    outputs: int
    columns: int
    format: Format
    read: int = 1  # copies of it that a token multiplies by: the picked experts
    held: int = 1

    @property
    def tiles(self) -> int:
        return ceil(self.outputs / TILE_OUTPUTS)

    @property
    def width(self) -> int:
        return ceil(self.columns / UNIT_COLUMNS) * UNIT_COLUMNS

    @property
    def nbytes(self) -> int:
        return tiles_bytes(self.tiles * TILE_OUTPUTS, self.width, self.format)

    def busiest_weights(self, workers: int) -> int:
        """A tile has one owner, so a narrow shard leaves workers idle and is no faster for it."""
        return ceil(self.read * self.tiles / workers) * TILE_OUTPUTS * self.width


@dataclass(frozen=True)
class Span:
    """Stages whose weights are known in advance, so that they stream while the exchanges go on."""

    matrices: tuple[Matrix, ...]
    exchanges: int
    all_reduces: int = 0
    history_bytes: int = 0  # KV entries or recurrent state, which do not go through the ring


def choose_formats(storage: Storage, quantization: Mapping[str, Any], float16: bool) -> Formats:
    """As the packer would, if the checkpoint quantises every layer alike and leaves its head in 16 bits."""
    wanted, stored = WANTED_FORMATS[storage.weights], _stored_format(quantization)
    exact = Format.FLOAT16 if float16 else Format.BF16 if wanted == Format.BF16 else Format.PACKED
    plain = exact if code_bits(wanted) > 8 else wanted
    kept = plain if stored is None or wanted == Format.BF16 or code_bits(stored) > code_bits(wanted) else stored
    only_experts = str(quantization.get("quant_method")).lower() == "mxfp4"
    return Formats(plain if only_experts else kept, kept, exact, exact if storage.exact_head else plain)


def _stored_format(quantization: Mapping[str, Any]) -> Format | None:
    method = str(quantization.get("quant_method")).lower()
    schemes = [one["weights"] for one in (quantization.get("config_groups") or {}).values() if one.get("weights")]
    scheme = schemes[0] if schemes else quantization
    if method == "mxfp4" or (scheme.get("type"), scheme.get("num_bits")) == ("float", 4):
        return Format.FP4
    block = scheme.get("weight_block_size") or scheme.get("block_structure")
    group = block[-1] if block else scheme.get("group_size") or WHOLE_ROW
    if method == "fp8" or scheme.get("num_bits") == 8:
        return kernel_format(Code.FP8, group)
    return kernel_format(Code.INT4, group) if schemes or method in ("awq", "gptq") else None


@dataclass(frozen=True)
class Step:
    model: Description
    formats: Formats
    ranks: int
    position: int
    fp8_cache: bool = False
    delayed: bool = False

    def spans(self) -> list[Span]:
        """The head's one exchange is the vote."""
        model, shared = self.model, self.ranks > 1
        spans = []
        for index, layer in enumerate(model.layers):
            spans += self._layer(layer, waits=shared and not (self.delayed and index >= UNDELAYED_LAYERS))
        head = Matrix(self._share(model.vocabulary), model.hidden, self.formats.head)
        return [*spans, Span((head,), exchanges=1, all_reduces=int(shared and self.delayed))]

    def _share(self, count: int) -> int:
        return ceil(count / self.ranks)

    def _layer(self, layer: Layer, waits: bool) -> list[Span]:
        model, formats, mixer = self.model, self.formats, self._mixer(layer)
        matrices = mixer.matrices
        if dense := layer.feed_forward:
            matrices += self._feed_forward(dense.down.inputs, formats.dense)
        if not layer.experts:
            return [Span(matrices, mixer.exchanges + 2, 2 * waits, mixer.history_bytes)]
        # No expert can be fetched before its route is known. Only the wait for their activations overlaps with them.
        router = Matrix(model.experts, model.hidden, formats.steering)
        experts = self._feed_forward(layer.experts.down[0].inputs, formats.experts, model.picks, model.experts)
        return [Span((*matrices, router), mixer.exchanges + 2, 2 * waits, mixer.history_bytes), Span(experts, 1)]

    def _feed_forward(self, columns: int, format: Format, read: int = 1, held: int = 1) -> tuple[Matrix, ...]:
        hidden, own = self.model.hidden, self._share(columns)
        return Matrix(2 * own, hidden, format, read, held), Matrix(hidden, own, format, read, held)

    def _mixer(self, layer: Layer) -> Span:
        model, mixer, format = self.model, layer.mixer, self.formats.dense
        output = Matrix(model.hidden, self._share(mixer.output.inputs), format)
        if isinstance(mixer, Attention):
            entries = 2 * kv_heads_of_rank(model, self.ranks) * model.head_dim
            qkv = Matrix(self._share(mixer.query.outputs) + entries, model.hidden, format)
            seen = min(self.position, model.window) if mixer.windowed and model.window else self.position
            merges = self.position > PAGE_POSITIONS
            return Span((qkv, output), 3 + merges, history_bytes=seen * entries * (1 if self.fp8_cache else 2))
        inputs = Matrix(self._share(mixer.qkv.outputs + mixer.gate.outputs), model.hidden, format)
        rates = Matrix(self._share(2 * model.delta_heads), model.hidden, self.formats.steering)
        # A recurrent state is read and written, in float32.
        state = 8 * self._share(model.delta_heads) * model.delta_key_dim * model.delta_value_dim
        return Span((inputs, rates, output), 3, history_bytes=state)
