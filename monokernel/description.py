"""What a model is, in terms of the kernel's stages. A file in models/ makes one from a config."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property

from monokernel import _core
from monokernel._core import LaneHead, LayerKind
from monokernel.errors import UnsupportedModelError
from monokernel.rope import Rope


@dataclass(frozen=True)
class Vector:
    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Linear:
    module: str
    outputs: int
    inputs: int
    biased: bool = False

    @property
    def weight(self) -> str:
        return f"{self.module}.weight"

    @property
    def bias(self) -> str:
        return f"{self.module}.bias"

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        return {self.weight: (self.outputs, self.inputs)} | ({self.bias: (self.outputs,)} if self.biased else {})


@dataclass(frozen=True)
class Stack(Linear):
    """Every expert's matrix in one tensor, which `module` names. `outputs` counts those of all the experts."""

    experts: int = 1
    transposed: bool = False

    @property
    def weight(self) -> str:
        return self.module

    @property
    def bias(self) -> str:
        return f"{self.module}_bias"

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        own = self.outputs // self.experts
        weight = (self.experts, self.inputs, own) if self.transposed else (self.experts, own, self.inputs)
        return {self.weight: weight} | ({self.bias: (self.experts, own)} if self.biased else {})


@dataclass(frozen=True)
class Laned(Linear):
    """Stored with one matrix for each lane, which has a share of the outputs or of the inputs."""

    lanes: int = 1
    by_inputs: bool = False

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        own = (self.outputs, self.inputs // self.lanes) if self.by_inputs else (self.outputs // self.lanes, self.inputs)
        return {self.weight: (self.lanes, *own)}


@dataclass(frozen=True)
class Attention:
    query: Linear  # with Description.gated_attention, each head's query and then its gate
    key: Linear
    value: Linear
    output: Linear
    qk_norms: tuple[Vector, ...] = ()
    windowed: bool = False
    sinks: Vector | None = None


@dataclass(frozen=True)
class DeltaNet:
    """A Gated DeltaNet mixer."""

    qkv: Linear
    gate: Linear
    strength: Linear
    step: Linear
    output: Linear
    convolution: Vector
    log_rate: Vector
    step_bias: Vector
    norm: Vector


@dataclass(frozen=True)
class FeedForward:
    """down(activation(gate(x), up(x)))"""

    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Experts:
    """Stacked, `gate_up` has each expert's gate and then its up projection, unless their rows are `interleaved`."""

    router: Linear
    gate_up: tuple[Linear, ...]
    down: tuple[Linear, ...]
    interleaved: bool = False
    shared_gate: Linear | None = None  # weighs the layer's dense feed-forward


@dataclass(frozen=True)
class Layer:
    norms: tuple[Vector, ...]  # before the mixer, and before the feed-forward
    mixer: Attention | DeltaNet
    feed_forward: FeedForward | None
    experts: Experts | None = None
    post_norms: tuple[Vector, ...] = ()

    @property
    def kind(self) -> LayerKind:
        if isinstance(self.mixer, DeltaNet):
            return LayerKind.RECURRENT
        return LayerKind.WINDOWED if self.mixer.windowed else LayerKind.FULL


@dataclass(frozen=True)
class Fusion:
    """A multi-token head's input: linear(norm(the token's embedding), norm(the hidden state before it))."""

    linear: Linear
    norms: tuple[Vector, ...]


@dataclass(frozen=True)
class Description:
    """csrc/kernel/shape.h says what the sizes and the switches mean."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_context: int
    window: int | None
    norm_epsilon: float
    query_scale: float
    ropes: tuple[Rope, ...]  # a second one is the windowed layers'
    embedding: str
    layers: tuple[Layer, ...]
    final_norm: Vector
    head: Linear
    tied: bool  # one of the embedding and the head may stand in for the other

    gain_offset: float = 0  # added to the stored gains of every norm but a DeltaNet's
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1
    gate_slope: float = 1
    gate_limit: float = 0
    gelu: bool = False
    gated_attention: bool = False

    experts: int = 0
    picks: int = 0
    renormalises: bool = True

    delta_key_heads: int = 0
    delta_heads: int = 0
    delta_key_dim: int = 0
    delta_value_dim: int = 0

    ranks: int = 1  # among which the whole model is shared, if this is one's share
    lanes: int = 0  # of a model that was trained with Delayed Tensor Parallelism. Each is a rank
    delay: int = 0
    apart_early: bool = False
    apart_late: bool = False
    apart_scale: float = 1
    lane_head: LaneHead = LaneHead.OWN

    fusion: Fusion | None = None
    multi_token_head: "Description | None" = None  # it shares the embedding and the LM head
    skipped: tuple[str, ...] = ()  # prefixes of tensors that play no part in text

    def __post_init__(self) -> None:
        sizes = ("hidden", "heads", "kv_heads", "head_dim", "vocabulary", "max_context", "window")
        named = {"layers": len(self.layers)} | {name: getattr(self, name) for name in sizes}
        named |= {f"the size of {one.module}": min(one.outputs, one.inputs) for one in self.linears}
        for name, size in named.items():
            _require(size is None or size >= 1, f"config.json gives {name} as {size}; it must be positive")
        _require(
            self.heads % self.kv_heads == 0, f"{self.heads} query heads do not divide among {self.kv_heads} KV heads"
        )
        _require(
            self.head_dim % 2 == 0 and self.head_dim <= _core.MAX_HEAD_DIM,
            f"head_dim is {self.head_dim}; it must be even, up to {_core.MAX_HEAD_DIM}",
        )
        _require(
            not self.experts
            or (1 <= self.picks <= min(self.experts, _core.MAX_PICKS) and self.experts <= _core.MAX_EXPERTS),
            f"a token picks {self.picks} of {self.experts} experts; "
            f"the limits are 1 to {_core.MAX_PICKS} of {_core.MAX_EXPERTS}",
        )
        for mixer in {layer.mixer for layer in self.layers if isinstance(layer.mixer, DeltaNet)}:
            _require(
                min(self.delta_key_heads, self.delta_key_dim) >= 1 and self.delta_heads % self.delta_key_heads == 0,
                f"{self.delta_heads} linear value heads do not divide among {self.delta_key_heads} key heads",
            )
            _require(
                max(self.delta_key_dim, self.delta_value_dim) <= _core.MAX_DELTA_DIM,
                f"linear heads are {self.delta_key_dim} by {self.delta_value_dim}; the limit is {_core.MAX_DELTA_DIM}",
            )
            taps = mixer.convolution.shape[-1]
            _require(1 <= taps <= _core.TAPS, f"linear_conv_kernel_dim is {taps}; it must be 1 to {_core.TAPS}")

    def shape(self) -> _core.Shape:
        """The fields that depend on the device or on storage are left for load() to fill in."""
        first, kinds = self.layers[0], [layer.kind for layer in self.layers]
        attention = [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]
        shared = {field.name: getattr(self, field.name) for field in fields(self) if hasattr(_core.Shape, field.name)}
        shared["lane_head"] = self.lane_head.value
        return _core.Shape(
            **shared | {"layers": len(self.layers), "window": self.window if LayerKind.WINDOWED in kinds else 0},
            ffn=first.feed_forward.down.inputs if first.feed_forward else 0,
            expert_ffn=first.experts.down[0].inputs if first.experts else 0,
            recurrent_layers=kinds.count(LayerKind.RECURRENT),
            qk_norm=any(mixer.qk_norms for mixer in attention),
            local_rope=len(self.ropes) > 1,
            sinks=any(mixer.sinks for mixer in attention),
            post_norms=bool(first.post_norms),
            fuses=self.fusion is not None,
            biased=any(linear.biased for linear in self.linears),
        )

    @cached_property
    def linears(self) -> list[Linear]:
        """Every matrix that a pass multiplies by."""
        return [part for part in _parts((self.head, self.layers, self.fusion)) if isinstance(part, Linear)]

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {self.embedding: (self.vocabulary, self.hidden)}
        for part in _parts((self.layers, self.fusion, self.final_norm, self.head)):
            shapes |= part.tensor_shapes() if isinstance(part, Linear) else {part.name: part.shape}
        return shapes


def _parts(node: object) -> Iterator[Linear | Vector]:
    if isinstance(node, Linear | Vector):
        yield node
    elif isinstance(node, tuple) or is_dataclass(node):
        for child in node if isinstance(node, tuple) else vars(node).values():
            yield from _parts(child)


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise UnsupportedModelError(complaint)
