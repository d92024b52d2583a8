"""What a model is, in terms of the kernel's stages. A file in models/ makes one from a config."""

from dataclasses import dataclass

from monokernel import _core
from monokernel.errors import UnsupportedModelError
from monokernel.rope import Rope


@dataclass(frozen=True)
class Linear:
    module: str
    biased: bool = False

    @property
    def weight(self) -> str:
        return f"{self.module}.weight"

    @property
    def bias(self) -> str:
        return f"{self.module}.bias"


@dataclass(frozen=True)
class Attention:
    norm: str
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    qk_norms: tuple[str, str] | None = None
    windowed: bool = False


@dataclass(frozen=True)
class FeedForward:
    """down(silu(gate(x)) * up(x))"""

    norm: str
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Layer:
    mixer: Attention
    feed_forward: FeedForward


@dataclass(frozen=True)
class Description:
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_context: int
    window: int | None
    norm_epsilon: float
    rope: Rope
    embedding: str
    layers: tuple[Layer, ...]
    final_norm: str
    head: Linear
    tied: bool  # one of the embedding and the head may stand in for the other

    def __post_init__(self) -> None:
        sizes = ("hidden", "ffn", "heads", "kv_heads", "head_dim", "vocabulary", "max_context", "window")
        for name, size in [("layers", len(self.layers)), *((name, getattr(self, name)) for name in sizes)]:
            if size is not None and size < 1:
                raise UnsupportedModelError(f"config.json gives {name} as {size}; it must be positive")
        if self.heads % self.kv_heads:
            raise UnsupportedModelError(f"{self.heads} query heads do not divide among {self.kv_heads} KV heads")
        if self.head_dim % 2 or self.head_dim > _core.MAX_HEAD_DIM:
            raise UnsupportedModelError(f"head_dim is {self.head_dim}; it must be even, up to {_core.MAX_HEAD_DIM}")

    def shape(self) -> _core.Shape:
        """The fields that depend on the device or on storage are left for load() to fill in."""
        return _core.Shape(
            layers=len(self.layers),
            hidden=self.hidden,
            ffn=self.ffn,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            vocabulary=self.vocabulary,
            window=self.window if any(layer.mixer.windowed for layer in self.layers) else 0,
            norm_epsilon=self.norm_epsilon,
            query_scale=self.head_dim**-0.5,
            qk_norm=self.layers[0].mixer.qk_norms is not None,
            biased=any(linear.biased for linear in self.linears()),
        )

    def linears(self) -> dict[Linear, tuple[int, int]]:
        """Every matrix that a pass multiplies by, with its outputs and inputs."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        sizes = {self.head: (self.vocabulary, self.hidden)}
        for layer in self.layers:
            mixer, ffn = layer.mixer, layer.feed_forward
            sizes |= {mixer.query: (queries, self.hidden), mixer.output: (self.hidden, queries)}
            sizes |= {mixer.key: (keys, self.hidden), mixer.value: (keys, self.hidden)}
            sizes |= {ffn.gate: (self.ffn, self.hidden), ffn.up: (self.ffn, self.hidden)}
            sizes |= {ffn.down: (self.hidden, self.ffn)}
        return sizes

    def norms(self) -> list[str]:
        """The norms of the residual stream, in the order they run."""
        return [name for layer in self.layers for name in (layer.mixer.norm, layer.feed_forward.norm)] + [
            self.final_norm
        ]

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {self.embedding: (self.vocabulary, self.hidden)}
        shapes |= dict.fromkeys(self.norms(), (self.hidden,))
        shapes |= {name: (self.head_dim,) for layer in self.layers for name in layer.mixer.qk_norms or ()}
        for linear, size in self.linears().items():
            shapes[linear.weight] = size
            if linear.biased:
                shapes[linear.bias] = size[:1]
        return shapes
