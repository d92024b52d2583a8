"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from monokernel.errors import CheckpointError, one_line

WEIGHTS_INDEX = "model.safetensors.index.json"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "quantize_config.json",
    "quant_config.json",
    WEIGHTS_INDEX,
]


class _PatientBar(tqdm):
    """Shows only once there is something to wait for, so a model that is already downloaded loads quietly."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 0.5})  # type: ignore[no-untyped-call]


class Files:
    """A checkpoint's folder. From the Hub, the small files come at once and the others when they are asked for."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.fspath(name)
        # Unlike Path's methods, these take any text without raising.
        local = Path(os.path.expanduser(self.name))  # noqa: PTH111
        if os.path.isfile(local):  # noqa: PTH113
            raise CheckpointError(f"{self.name} is a file; name a folder that has config.json and safetensors weights")
        self._on_hub = not os.path.isdir(local)  # noqa: PTH112
        if not self._on_hub and revision is not None:
            raise ValueError(f"revision={revision!r} needs a Hub model, and {self.name} is a folder")
        self.folder = self._download(SMALL_FILES, revision) if self._on_hub else local

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads those of the files that the Hub has and the folder lacks."""
        missing = [name for name in names if not self.has(name)]
        if missing and self._on_hub:
            self._download(missing, revision=self.folder.name)  # a snapshot is named after its commit

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {name} of {self.name}: {one_line(error)}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{name} of {self.name} is not a JSON object")
        return content

    def _download(self, names: list[str], revision: str | None) -> Path:
        try:
            return Path(snapshot_download(self.name, revision=revision, allow_patterns=names, tqdm_class=_PatientBar))
        except GatedRepoError as error:
            raise CheckpointError(
                f"{self.name} is gated: accept its licence at https://huggingface.co/{self.name}, "
                "then run `hf auth login`"
            ) from error
        except RevisionNotFoundError as error:
            raise CheckpointError(f"{self.name} has no revision {revision!r}") from error
        except HFValidationError as error:
            raise CheckpointError(f"there is no folder {self.name!r}, and that is not a Hub model name") from error
        except RepositoryNotFoundError as error:
            raise CheckpointError(
                f"{self.name!r} is neither a folder nor a model on the Hub; for a private one, run `hf auth login`"
            ) from error
        except Exception as error:  # the HTTP library's errors share no narrower base with the Hub's
            raise CheckpointError(
                f"{self.name!r} is not a folder, and could not be fetched from the Hub: {one_line(error)}"
            ) from error
