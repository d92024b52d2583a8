"""Checkpoints with random weights, in the shapes of real models."""

import json
import zlib
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from monokernel.checkpoint import describe
from monokernel.description import Linear, Stack
from monokernel.files import WEIGHTS_INDEX
from monokernel.quantised import FINEST_GROUP
from monokernel.tensors import DTYPES, Tensors

TENSORS_PER_SHARD = 32
DEVIATION = 0.02
GROUP = 128
# With random codes, these give about that deviation.
FP4_EXPONENTS, INT4_SCALES, FP8_SCALES = (119, 121), (0.002, 0.004), (0.01, 0.03)
ANY_WORD = (-(2**31), 2**31)
KINDS = DTYPES | {"U8": torch.uint8, "I32": torch.int32}


class Header(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    between: tuple[Any, Any] | None = None  # if the values are uniform

    def get_dtype(self) -> str:
        return self.kind

    def get_shape(self) -> tuple[int, ...]:
        return self.shape


class RandomTensors(Tensors):
    """Each is made when it is read, so a large shape needs no disk."""

    def __init__(self, config: PreTrainedConfig, device: torch.device, stored: Collection[str] = ()) -> None:
        """`stored` has names that make the family choose a layout or an optional part."""
        self._model, self._device = describe(config, stored), device
        kind, head = "F16" if config.dtype == torch.float16 else "BF16", self._model.multi_token_head
        shapes = self._model.tensor_shapes() | (head.tensor_shapes() if head else {})
        self._headers = {name: Header(kind, shape) for name, shape in shapes.items()}
        if self._model.tied:
            del self._headers[self._model.head.weight]
        method = getattr(config, "quantization_config", {}).get("quant_method")
        for linear in self._model.linears[1:]:  # the first is the head
            if headers := _quantised_headers(method, linear):
                del self._headers[linear.weight]
                self._headers |= headers
        self._homes = dict.fromkeys(self._headers, "")

    def __getitem__(self, name: str) -> torch.Tensor:
        header, generator = self._headers[name], torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(header.shape, dtype=KINDS.get(header.kind, torch.bfloat16), device=self._device)
        if name.endswith(".g_idx"):
            # Matrices with one input have one order.
            return torch.randperm(len(tensor), generator=torch.Generator().manual_seed(0)).int() // GROUP
        if header.between:
            fill = tensor.uniform_ if tensor.is_floating_point() else tensor.random_
            return fill(*header.between, generator=generator).cpu()
        if header.kind == "F8_E4M3":
            return tensor.normal_(generator=generator).cpu().to(torch.float8_e4m3fn)
        return tensor.normal_(*self._spread(name), generator=generator).cpu()

    def _header(self, name: str) -> Header:
        return self._headers[name]

    def _spread(self, name: str) -> tuple[float, float]:
        if name.endswith("norm.weight"):
            return 1 - self._model.gain_offset * ("linear_attn" not in name), 0.1
        if name.endswith("conv1d.weight"):
            return 0, 0.5
        # A token must outweigh what the layers add, or every token would be routed alike.
        return 0, 4 if name == self._model.embedding and self._model.experts else DEVIATION


def _quantised_headers(method: str | None, linear: Linear) -> dict[str, Header]:
    """Empty if the method leaves the matrix as it is. GPTQ has desc_act."""
    at, outputs, inputs, groups = linear.module, linear.outputs, linear.inputs, linear.inputs // GROUP
    if method == "mxfp4" and isinstance(linear, Stack):
        blocks = (linear.experts, outputs // linear.experts, inputs // FINEST_GROUP)
        return {
            f"{at}_blocks": Header("U8", (*blocks, FINEST_GROUP // 2), (0, 256)),
            f"{at}_scales": Header("U8", blocks, FP4_EXPONENTS),
        }
    if method == "fp8":
        scales = Header("F32", (outputs // GROUP, groups), FP8_SCALES)
        return {linear.weight: Header("F8_E4M3", (outputs, inputs)), f"{at}.weight_scale_inv": scales}
    if method not in ("awq", "gptq"):
        return {}
    return {
        f"{at}.qweight": Header("I32", (inputs, outputs // 8) if method == "awq" else (inputs // 8, outputs), ANY_WORD),
        f"{at}.qzeros": Header("I32", (groups, outputs // 8), ANY_WORD),
        f"{at}.scales": Header("F16", (groups, outputs), INT4_SCALES),
    } | ({f"{at}.g_idx": Header("I32", (inputs,))} if method == "gptq" else {})


def write_checkpoint(config: PreTrainedConfig, folder: Path, tensors: RandomTensors | None) -> None:
    """With no tensors, only the config and a tokenizer."""
    config.save_pretrained(folder)
    words = Tokenizer(WordLevel({f"w{token}": token for token in range(config.vocab_size)}, unk_token="w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    if tensors is None:
        return
    names, homes = iter(sorted(tensors.names)), dict[str, str]()
    while shard := {name: tensors[name] for name in islice(names, TENSORS_PER_SHARD)}:
        file = f"model-{len(homes):05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        homes |= dict.fromkeys(shard, file)
    (folder / WEIGHTS_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}))
