"""Checkpoints with random weights, in the shapes of real models."""

import json
import zlib
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from monokernel.checkpoint import describe
from monokernel.description import Stack
from monokernel.files import WEIGHTS_INDEX
from monokernel.quantised import FINEST_GROUP
from monokernel.tensors import Tensors

TENSORS_PER_SHARD = 32
DEVIATION = 0.02
# With random codes, these give about that deviation.
FP4_EXPONENTS = (119, 121)


class Header(NamedTuple):
    kind: str
    shape: tuple[int, ...]

    def get_dtype(self) -> str:
        return self.kind

    def get_shape(self) -> tuple[int, ...]:
        return self.shape


class RandomTensors(Tensors):
    """Each is made when it is read, so a large shape needs no disk."""

    def __init__(self, config: PreTrainedConfig, device: torch.device) -> None:
        self._model, self._device = describe(config), device
        self._headers = {name: Header("BF16", shape) for name, shape in self._model.tensor_shapes().items()}
        if self._model.tied:
            del self._headers[self._model.head.weight]
        for stack in self._model.linears if hasattr(config, "quantization_config") else ():
            if isinstance(stack, Stack):
                groups = (stack.experts, stack.outputs // stack.experts, stack.inputs // FINEST_GROUP)
                del self._headers[stack.weight]
                self._headers[f"{stack.module}_blocks"] = Header("U8", (*groups, FINEST_GROUP // 2))
                self._headers[f"{stack.module}_scales"] = Header("U8", groups)
        self._homes = dict.fromkeys(self._headers, "")

    def __getitem__(self, name: str) -> torch.Tensor:
        header, generator = self._headers[name], torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        if header.kind == "U8":
            low, high = FP4_EXPONENTS if name.endswith("_scales") else (0, 256)
            return (
                torch.empty(header.shape, dtype=torch.uint8, device=self._device)
                .random_(low, high, generator=generator)
                .cpu()
            )
        tensor = torch.empty(header.shape, dtype=torch.bfloat16, device=self._device)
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
