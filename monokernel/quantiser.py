"""Quantises a 16-bit matrix at load, with no calibration data.

FP8 is plain rounding, with a scale for each output. Int4 fits a scale and a zero to each 64 weights by least squares,
after multiplying the columns by factors that the input's producer divides out again.
"""

import torch

from monokernel import _core
from monokernel._core import UNIT_COLUMNS, Format
from monokernel.quantised import WHOLE_ROW, Code, Quantised

SAMPLED_OUTPUTS = 512
STRENGTH = 0.75
LARGEST_FACTOR = 8


def quantise(weights: torch.Tensor, format: Format, factors: torch.Tensor) -> Quantised:
    bits = weights.bfloat16().contiguous().view(torch.uint16).numpy()
    codes, scales, zeros = map(
        torch.from_numpy, _core.quantise(bits, factors.contiguous().numpy(), format, torch.get_num_threads())
    )
    if format == Format.FP8:
        return Quantised(Code.FP8, codes, WHOLE_ROW, scales)
    return Quantised(Code.INT4, codes, UNIT_COLUMNS, scales, zeros)


def balancing_factors(parts: list[torch.Tensor]) -> torch.Tensor:
    """A column of large weights coarsens its whole group, so the columns are brought most of the way to one size.

    Sizes are mean magnitudes. A few huge weights must not shrink a column: such columns matter most.
    """
    sample = torch.cat([part[:: len(part) // SAMPLED_OUTPUTS | 1] for part in parts]).float().abs()
    return _around_one(torch.nn.functional.normalize(sample, p=1, dim=1).sum(0) ** -STRENGTH)


def head_factors(gains: torch.Tensor) -> torch.Tensor:
    """Most of the head's error comes from the few inputs that the last norm amplifies, so those get finer steps."""
    return _around_one(gains.float().abs() ** STRENGTH)


def _around_one(factors: torch.Tensor) -> torch.Tensor:
    return (factors / factors.median()).nan_to_num(1).clamp(1 / LARGEST_FACTOR, LARGEST_FACTOR)
