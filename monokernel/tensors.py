"""Reads a checkpoint's safetensors weights, mapped and not copied."""

from pathlib import PurePath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from monokernel.errors import CheckpointError, UnsupportedModelError, one_line
from monokernel.files import WEIGHTS_INDEX, Files

SINGLE_FILE = "model.safetensors"
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
FLOATS = tuple(DTYPES)


class Tensors:
    """Where there is an index, it alone says which file holds which tensor."""

    def __init__(self, files: Files, base_name: str = "model") -> None:
        """AutoGPTQ gives a single file another `base_name`, though people often rename it."""
        self._files, single = files, SINGLE_FILE
        index = self._read_index() if files.has(WEIGHTS_INDEX) else None
        names = [SINGLE_FILE] if index is None else sorted(set(index.values()))
        files.fetch(names)
        if index is None and not files.has(single):
            names = [single := PurePath(f"{base_name}.safetensors").name]
            files.fetch(names)
        if index is None and not files.has(single):
            raise CheckpointError(
                f"{files.name} has no {SINGLE_FILE} and no {WEIGHTS_INDEX}; pickle (.bin) and GGUF weights are not read"
            )
        self._shards = {name: self._open(name) for name in names}
        stored = {name: set(shard.keys()) for name, shard in self._shards.items()}
        self._homes = dict.fromkeys(stored[single], single) if index is None else index
        for tensor, home in self._homes.items():
            if tensor not in stored[home]:
                raise CheckpointError(f"{home} of {files.name} lacks {tensor}, which the index puts there")

    @property
    def names(self) -> set[str]:
        return set(self._homes)

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._shards[self._homes[name]].get_tensor(name)
        return tensor

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def kind(self, name: str) -> str:
        """The type, as safetensors names it."""
        return str(self._header(name).get_dtype())

    def dtype(self, name: str) -> torch.dtype:
        """Of a tensor that is not quantised."""
        return DTYPES[self.kind(name)]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._header(name).get_shape())

    def check(self, name: str, shape: tuple[int, ...], kinds: tuple[str, ...] = FLOATS) -> None:
        if (kind := self.kind(name)) not in kinds:
            raise UnsupportedModelError(f"{name} is stored as {kind}; supported: {', '.join(kinds)}")
        if (found := self.shape(name)) != shape:
            raise CheckpointError(f"{name} has shape {list(found)}, and config.json calls for {list(shape)}")

    def _header(self, name: str) -> Any:
        if name not in self._homes:
            raise CheckpointError(f"{self._files.name} has no tensor {name}")
        return self._shards[self._homes[name]].get_slice(name)

    def _read_index(self) -> dict[str, str]:
        index = self._files.read_json(WEIGHTS_INDEX).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(home, str) for home in index.values()):
            raise CheckpointError(f"{WEIGHTS_INDEX} of {self._files.name} has no weight_map of tensors to files")
        for home in set(index.values()):
            if PurePath(home).is_absolute() or ".." in PurePath(home).parts:
                raise CheckpointError(f"{WEIGHTS_INDEX} names {home}, which is outside the checkpoint")
        return index

    def _open(self, name: str) -> Any:
        if not self._files.has(name):
            raise CheckpointError(f"{self._files.name} is missing {name}")
        try:
            return safe_open(self._files.folder / name, framework="pt")
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{name} of {self._files.name} is cut off or damaged: {one_line(error)}") from error
