"""Decides, before any weight is read, whether a model fits and with how long a context."""

from monokernel._core import PAGE_POSITIONS
from monokernel.description import Description
from monokernel.errors import NotEnoughMemoryError
from monokernel.kv_cache import page_bytes, pages_for

# For the RoPE table, the allocator's rounding and the compiled kernel.
MARGIN = 0.01


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.3g} GB"


def fit_context(description: Description, weight_bytes: int, available: int, wanted: int | None) -> int:
    shape, limit = description.shape(), description.max_context
    if wanted is not None and wanted > limit:
        raise ValueError(f"max_context={wanted} is more than this model's limit of {limit}")
    fixed = weight_bytes + 4 * shape.mailbox_words
    pages = int(available * (1 - MARGIN) - fixed) // page_bytes(shape)
    if pages < 1:
        raise NotEnoughMemoryError(
            f"the model needs {gigabytes((fixed + page_bytes(shape)) / (1 - MARGIN))}, of which "
            f"{gigabytes(weight_bytes)} is weights, and {gigabytes(available)} is available"
        )
    fits = pages * PAGE_POSITIONS
    if wanted is not None and wanted > fits:
        raise NotEnoughMemoryError(
            f"max_context={wanted} needs {gigabytes(pages_for(wanted) * page_bytes(shape))} of KV cache beside "
            f"{gigabytes(weight_bytes)} of weights, and {gigabytes(available)} is available; max_context={fits} fits"
        )
    return wanted or min(limit, fits)
