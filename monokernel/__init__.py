"""The fastest way to get one request's tokens out of a GPU."""

from pkgutil import extend_path

# In a checkout's root this folder hides the installed package, which alone has the compiled module and the models.
__path__ = extend_path(__path__, __name__)

import torch  # noqa: F401  (it brings the OpenMP runtime that the compiled module shares)

from monokernel.errors import (
    CheckpointError,
    DeviceError,
    KernelError,
    MonokernelError,
    NotEnoughMemoryError,
    PromptError,
    QueueFullError,
    UnsupportedModelError,
)
from monokernel.model import Model, load
from monokernel.outputs import Chunk, Completion, Logprob, Stats, ToolCall
from monokernel.shortcut import generate, unload

__all__ = [
    "CheckpointError",
    "Chunk",
    "Completion",
    "DeviceError",
    "KernelError",
    "Logprob",
    "Model",
    "MonokernelError",
    "NotEnoughMemoryError",
    "PromptError",
    "QueueFullError",
    "Stats",
    "ToolCall",
    "UnsupportedModelError",
    "generate",
    "load",
    "unload",
]
