"""Causal attention for prefill, arranged so that PyTorch can use its fused kernels."""

import torch
from torch.nn.functional import scaled_dot_product_attention

MASKED_QUERIES = 512  # at a time, which bounds the mask
GPU_LENGTH_STEP = 512


def padded_length(tokens: int, device: torch.device) -> int:
    """cuDNN builds a plan for each new length, so a GPU sees few. Causal attention ignores what is added."""
    return tokens if device.type == "cpu" else -(-tokens // GPU_LENGTH_STEP) * GPU_LENGTH_STEP


def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, window: int) -> torch.Tensor:
    """Each is [position][head][element], and the queries are those of the last positions. A window of 0 is none."""
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
    unwindowed = not 0 < window < len(keys)
    if unwindowed and len(queries) == len(keys):
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    elif unwindowed and queries.is_cuda:
        mixed = scaled_dot_product_attention(
            q, k, v, _lower_right(len(queries), len(keys)), scale=scale, enable_gqa=True
        )
    else:
        mixed = torch.cat(
            [_masked(q, k, v, first, scale, window) for first in range(0, len(queries), MASKED_QUERIES)], 2
        )
    return mixed[0].transpose(0, 1)


def _lower_right(queries: int, keys: int) -> torch.Tensor:
    from torch.nn.attention.bias import causal_lower_right  # this import takes a second

    # The constructor also reserves a tensor of the full size, which nothing reads.
    bias = causal_lower_right(1, 1)
    bias.seq_len_q, bias.seq_len_kv = queries, keys
    return bias


def _masked(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, first: int, scale: float, window: int) -> torch.Tensor:
    part = q[:, :, first : first + MASKED_QUERIES]
    start = k.shape[2] - q.shape[2] + first
    begin, end = max(start + 1 - window, 0) if window else 0, start + part.shape[2]
    age = torch.arange(start, end, device=q.device)[:, None] - torch.arange(begin, end, device=q.device)
    visible = (age >= 0) & (age < (window or end))
    # The kernels that take a mask take no grouped heads. They get copies: CUDA's misreads a broadcast head.
    k, v = (tensor[:, :, begin:end].repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    return scaled_dot_product_attention(part, k, v, visible, scale=scale)
