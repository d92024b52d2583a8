"""The bytes that a decode step moves, which set its limit."""

from monokernel._core import Shape
from monokernel.engine import Engine
from monokernel.options import Settings


def history_size(shape: Shape, windows: list[int], position: int) -> tuple[int, int]:
    """The elements of KV entries, and the bytes of recurrent state, which is read and written in float32."""
    entries = 2 * shape.kv_heads * shape.head_dim * sum(min(window or position, position) for window in windows)
    return entries, 8 * shape.recurrent_layers * shape.delta_heads * shape.delta_key_dim * shape.delta_value_dim


def bytes_per_token(engine: Engine, position: int, settings: Settings) -> int:
    """Of one device, with no guesses. A screen is taken not to rest."""
    screened = not engine.launcher.sampling(settings, {}).filters
    weights = engine.target.weights
    entries, state = history_size(weights.shape, weights.windows, position)
    history = entries * (1 if weights.shape.fp8_cache else 2) + state
    return (weights.bytes_per_token(screened) + history) * engine.backend.local_ranks
