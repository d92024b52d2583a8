"""The exceptions that monokernel raises, besides TypeError and ValueError for bad arguments."""


class MonokernelError(Exception):
    """The base of all the others."""


class CheckpointError(MonokernelError, OSError):
    """The model cannot be found, or one of its files is missing or damaged."""


class UnsupportedModelError(MonokernelError, ValueError):
    """The checkpoint needs something that is not implemented."""


class PromptError(MonokernelError, ValueError):
    """The prompt is empty, too long, or not something this model can read."""


class ContextError(PromptError):
    """The prompt is longer than the context."""

    def __init__(self, message: str, length: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.length, self.limit = length, limit


class DeviceError(MonokernelError, RuntimeError):
    """The device is absent or unsupported, or its compiler or driver failed."""


class NotEnoughMemoryError(MonokernelError, MemoryError):
    """The weights or the context do not fit."""


class QueueFullError(MonokernelError, RuntimeError):
    """Too many requests are waiting. A later one may get in."""


class KernelError(MonokernelError, RuntimeError):
    """A request ended in a stall or a NaN. The model stays usable."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
