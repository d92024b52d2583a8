"""monokernel.generate(), which keeps the model that it last loaded."""

import inspect
import os
import threading
from typing import Any

from monokernel.model import Model, load
from monokernel.options import check_options
from monokernel.outputs import Completion
from monokernel.prompts import Prompt

LOAD_DEFAULTS = {name: parameter.default for name, parameter in list(inspect.signature(load).parameters.items())[1:]}

_lock = threading.RLock()
_kept: tuple[dict[str, Any], Model] | None = None


def generate(model: str | os.PathLike[str] | Model, prompt: Prompt, **options: Any) -> Completion:
    """Takes the options of both load() and Model.generate()."""
    global _kept
    load_options = {name: options.pop(name) for name in LOAD_DEFAULTS if name in options}
    options = check_options(options)
    if isinstance(model, Model):
        if load_options:
            raise TypeError(f"{', '.join(load_options)} cannot be set for a model that is already loaded")
        return model.generate(prompt, **options)
    arguments = {"name_or_folder": os.fspath(model), **LOAD_DEFAULTS, **load_options}
    with _lock:
        if _kept is None or _kept[0] != arguments:
            unload()
            _kept = arguments, load(**arguments)
        return _kept[1].generate(prompt, **options)


def unload() -> None:
    """Frees the model that generate() keeps."""
    global _kept
    with _lock:
        if _kept is not None:
            _kept[1].close()
        _kept = None
