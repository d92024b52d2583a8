"""The quantised formats of checkpoints. The config says which family of formats, and each module's tensors the rest."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from monokernel.description import Linear, Stack
from monokernel.errors import CheckpointError, UnsupportedModelError
from monokernel.quantisation_config import GROUPS
from monokernel.quantised import FINEST_GROUP, WHOLE_ROW, Code, Quantised
from monokernel.tensors import FLOATS, Tensors

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word's eight outputs
MOST_SHUFFLED_COLUMNS = 2**15


@dataclass(frozen=True)
class Stored:
    """One module's quantised weights. Its tensors have been checked, and not yet read."""

    code: Code
    group: int
    read: Callable[[], Quantised]
    tensors: set[str]
    sources: Callable[[], torch.Tensor | None] = lambda: None


def find(config: Mapping[str, Any], tensors: Tensors, linear: Linear) -> Stored | None:
    """None if the module is not quantised."""
    if isinstance(linear, Stack):
        return _mxfp4_stack(tensors, linear) if f"{linear.module}_blocks" in tensors else None
    module = _Module(tensors, linear.module, linear.outputs, linear.inputs)
    method = config["quant_method"].lower()
    if module.has("qweight") and method == "awq":
        return _awq(module)
    if module.has("qweight") and method == "gptq":
        return _gptq(module, "gptq_v2" in (config.get("checkpoint_format"), config.get("format")))
    if module.has("weight_packed"):
        return _mxfp4(module) if module.kind("weight_packed") == "U8" else _pack_quantized(module)
    return _fp8(module) if module.has("weight") and module.kind("weight").startswith("F8") else None


class _Module:
    """Checks a module's tensors as they are asked for."""

    def __init__(self, tensors: Tensors, name: str, outputs: int, columns: int) -> None:
        self._tensors, self.name, self.outputs, self.columns = tensors, name, outputs, columns
        self._used: set[str] = set()
        self._sources: Callable[[], torch.Tensor | None] = lambda: None

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._tensors

    def kind(self, part: str) -> str:
        return self._tensors.kind(f"{self.name}.{part}")

    def shape(self, part: str) -> tuple[int, ...]:
        return self._tensors.shape(f"{self.name}.{part}")

    def take(self, part: str, kinds: tuple[str, ...], *shape: int) -> Callable[[], torch.Tensor]:
        name = f"{self.name}.{part}"
        self._tensors.check(name, shape, kinds)
        self._used.add(name)
        return lambda: self._tensors[name]

    def ignore(self, *parts: str) -> None:
        self._used |= {f"{self.name}.{part}" for part in parts}

    def group(self, part: str, axis: int, size: int | None = None, sizes: list[int] = GROUPS) -> int:
        """The size of group that gives this many scales. Of the powers of two, only one can."""
        shape, size = self.shape(part), size or self.columns
        for group in [WHOLE_ROW, *sizes]:
            if len(shape) == 2 and math.ceil(size / group) == shape[axis]:
                return group
        raise UnsupportedModelError(
            f"{self.name}.{part} has shape {list(shape)}, which fits no supported size of group for a matrix of "
            f"{self.outputs} by {self.columns}"
        )

    def sources(self, part: str, group: int) -> Callable[[], torch.Tensor | None]:
        """Sorts the columns so that each group's are side by side."""
        if not self.has(part):
            return self._sources
        stored = self.take(part, ("I32", "I64"), self.columns)

        def read() -> torch.Tensor | None:
            groups, in_order = stored().long(), torch.arange(self.columns) // group
            if torch.equal(groups, in_order) or (groups == -1).all():
                return None
            ordered, sources = groups.sort(stable=True)
            if not torch.equal(ordered, in_order) or self.columns > MOST_SHUFFLED_COLUMNS:
                raise UnsupportedModelError(
                    f"{self.name}.{part} must put {group} columns in each group, of {MOST_SHUFFLED_COLUMNS} at most"
                )
            return sources

        self._sources = read
        return read

    def stored(self, code: Code, group: int, read: Callable[[], Quantised]) -> Stored:
        return Stored(code, group, read, self._used, self._sources)


def _nibbles(words: torch.Tensor, count: int) -> torch.Tensor:
    """The first `count` of each row, lowest first."""
    pairs = words.contiguous().view(torch.uint8).short()
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)[:, :count]


def _int4(
    codes: torch.Tensor, group: int, scales: torch.Tensor, zeros: torch.Tensor, sources: torch.Tensor | None
) -> Quantised:
    codes = codes if sources is None else codes[:, sources]
    return Quantised(
        Code.INT4, codes.contiguous(), group, scales.float().contiguous(), zeros.float().contiguous(), sources
    )


def _fp8(module: _Module) -> Stored:
    weight = module.take("weight", ("F8_E4M3",), module.outputs, module.columns)
    part = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
    shape = module.shape(part)
    scales = module.take(part, FLOATS, *shape)
    module.ignore("input_scale")  # activations stay in bf16
    rows = group = WHOLE_ROW
    if shape == (module.outputs,):
        rows = 1
    elif math.prod(shape) != 1:
        rows, group = module.group(part, 0, module.outputs, [1, *GROUPS]), module.group(part, 1, sizes=GROUPS[1:])

    def read() -> Quantised:
        codes = weight().view(torch.uint8)
        if (codes & 0x7F).max() == 0x7F:
            raise CheckpointError(f"{module.name}.weight has a NaN")
        table = scales().float().reshape(-(-module.outputs // rows), -1)
        return Quantised(Code.FP8, codes, group, table[torch.arange(module.outputs) // rows])

    return module.stored(Code.FP8, group, read)


def _pack_quantized(module: _Module) -> Stored:
    outputs, columns = module.outputs, module.columns
    packed = module.take("weight_packed", ("I32",), outputs, math.ceil(columns / 8))
    group = module.group("weight_scale", 1)
    groups = math.ceil(columns / group)
    scales, sources = module.take("weight_scale", FLOATS, outputs, groups), module.sources("weight_g_idx", group)
    module.ignore("weight_shape", "input_scale")
    points = None
    if module.has("weight_zero_point"):
        points = module.take("weight_zero_point", ("I32",), math.ceil(outputs / 8), groups)

    def read() -> Quantised:
        zeros = _nibbles(points().T, outputs).T if points else torch.full((outputs, groups), 8)
        return _int4(_nibbles(packed(), columns), group, scales(), zeros, sources())

    return module.stored(Code.INT4, group, read)


def _mxfp4(module: _Module) -> Stored:
    packed = module.take("weight_packed", ("U8",), module.outputs, math.ceil(module.columns / 2))
    exponents = module.take("weight_scale", ("U8",), module.outputs, math.ceil(module.columns / FINEST_GROUP))

    return module.stored(Code.FP4, FINEST_GROUP, lambda: _fp4(packed(), exponents(), module.columns))


def _mxfp4_stack(tensors: Tensors, stack: Stack) -> Stored:
    blocks, scales = f"{stack.module}_blocks", f"{stack.module}_scales"
    groups = (stack.experts, stack.outputs // stack.experts, math.ceil(stack.inputs / FINEST_GROUP))
    tensors.check(blocks, (*groups, FINEST_GROUP // 2), ("U8",))
    tensors.check(scales, groups, ("U8",))

    def read() -> Quantised:
        return _fp4(tensors[blocks].view(stack.outputs, -1), tensors[scales].flatten(0, 1), stack.inputs)

    return Stored(Code.FP4, FINEST_GROUP, read, {blocks, scales})


def _fp4(packed: torch.Tensor, exponents: torch.Tensor, columns: int) -> Quantised:
    scales = (exponents.int() << 23).view(torch.float32)
    return Quantised(Code.FP4, _nibbles(packed, columns).contiguous(), FINEST_GROUP, scales)


def _awq(module: _Module) -> Stored:
    words, group = math.ceil(module.outputs / 8), module.group("scales", 0)
    groups = math.ceil(module.columns / group)
    packed, points = (
        module.take("qweight", ("I32",), module.columns, words),
        module.take("qzeros", ("I32",), groups, words),
    )
    scales = module.take("scales", FLOATS, groups, module.outputs)

    def by_output(stored: torch.Tensor) -> torch.Tensor:
        across = stored.T.contiguous()
        nibbles = [(across >> 4 * nibble & 15).to(torch.uint8) for nibble in AWQ_NIBBLES]
        return torch.stack(nibbles, 1).flatten(0, 1)[: module.outputs]

    return module.stored(
        Code.INT4, group, lambda: _int4(by_output(packed()), group, scales().T, by_output(points()), None)
    )


def _gptq(module: _Module, true_zeros: bool) -> Stored:
    group = module.group("scales", 0)
    groups = math.ceil(module.columns / group)
    packed = module.take("qweight", ("I32",), math.ceil(module.columns / 8), module.outputs)
    points = module.take("qzeros", ("I32",), groups, math.ceil(module.outputs / 8))
    scales, sources = module.take("scales", FLOATS, groups, module.outputs), module.sources("g_idx", group)

    def read() -> Quantised:
        # The first version took 1 from each zero, a word at a time, so a zero of 0 borrowed from its neighbour.
        zeros = _nibbles(points() + (0 if true_zeros else 0x11111111), module.outputs)
        return _int4(_nibbles(packed().T, module.columns), group, scales().T, zeros.T, sources())

    return module.stored(Code.INT4, group, read)
