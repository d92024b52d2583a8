"""A request's options: their names, their checks and their defaults."""

import numbers
import reprlib
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from monokernel.errors import UnsupportedModelError
from monokernel.prompts import Array

MOST_LOGPROBS = 20


class Options(TypedDict, total=False):
    """None stands for the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    seed: int | None
    stop: str | Iterable[str] | None
    stop_token_ids: Iterable[int] | None
    ignore_eos: bool | None
    speculate: bool | None
    prediction: str | Sequence[int] | Array | None
    json_schema: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, Any] | None


@dataclass(frozen=True)
class Settings:
    """Options after checking, with every default filled in."""

    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    seed: int = field(default_factory=lambda: secrets.randbits(64))
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    speculate: bool = True
    prediction: str | Sequence[int] | Array = ()
    json_schema: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and -1e30 < value < 1e30  # type: ignore[operator]


def _is_bias(value: object) -> bool:
    return isinstance(value, Mapping) and all(is_integer(i) and i >= 0 and _is_number(b) for i, b in value.items())


def _listed(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


# For each option: what it must be, the test for that, and its type in Settings.
RULES: dict[str, tuple[str, Callable[[Any], bool], Callable[[Any], Any]]] = {
    "max_tokens": ("an integer, 1 or more", lambda v: is_integer(v) and v >= 1, int),
    "temperature": ("a number, 0 or more", lambda v: _is_number(v) and v >= 0, float),
    "top_k": ("an integer; 0 or -1 turns it off", lambda v: is_integer(v) and v >= -1, lambda v: max(int(v), 0)),
    "top_p": ("above 0, up to 1", lambda v: _is_number(v) and 0 < v <= 1, float),
    "min_p": ("from 0 to 1", lambda v: _is_number(v) and 0 <= v <= 1, float),
    "repetition_penalty": ("a number above 0", lambda v: _is_number(v) and v > 1e-30, float),
    "presence_penalty": ("from -2 to 2", lambda v: _is_number(v) and -2 <= v <= 2, float),
    "frequency_penalty": ("from -2 to 2", lambda v: _is_number(v) and -2 <= v <= 2, float),
    "logit_bias": ("a mapping of ids to finite numbers", _is_bias, lambda v: {int(i): float(b) for i, b in v.items()}),
    "logprobs": (f"an integer from 0 to {MOST_LOGPROBS}", lambda v: is_integer(v) and 0 <= v <= MOST_LOGPROBS, int),
    "seed": (
        "an integer that fits 64 bits",
        lambda v: is_integer(v) and -(2**63) <= v < 2**64,
        lambda v: int(v) % 2**64,
    ),
    "stop": ("a string or a list of them, none empty", lambda v: all(isinstance(s, str) and s for s in v), tuple),
    "stop_token_ids": (
        "a list of ids",
        lambda v: all(is_integer(i) and i >= 0 for i in v),
        lambda v: tuple(map(int, v)),
    ),
    "ignore_eos": ("True or False", lambda v: isinstance(v, bool), bool),
    "speculate": ("True or False", lambda v: isinstance(v, bool), bool),
    "prediction": (
        "text or token ids",
        lambda v: isinstance(v, str | list | tuple | range) or hasattr(v, "tolist"),
        lambda v: v,
    ),
    "json_schema": ("a mapping", lambda v: isinstance(v, Mapping), dict),
    "tools": (
        "a list of mappings",
        lambda v: isinstance(v, list | tuple) and all(isinstance(t, Mapping) for t in v),
        tuple,
    ),
    "tool_choice": (
        '"auto", "none", "required" or a mapping that names a function',
        lambda v: isinstance(v, Mapping) or (isinstance(v, str) and v in ("auto", "none", "required")),
        lambda v: v,
    ),
    "chat_template_kwargs": ("a mapping", lambda v: isinstance(v, Mapping), dict),
}
LISTS = ("stop", "stop_token_ids")
SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Fields of generation_config.json that would change the reply, with the value that does nothing.
UNIMPLEMENTED_DEFAULTS: dict[str, object] = {
    "num_beams": 1,
    "typical_p": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["penalty_alpha", "top_h", "exponential_decay_length_penalty", "watermarking_config"], 0),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id"]),
    **{name: [] for name in ["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"]},
}


def check_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those that are set, in the types of Settings."""
    if unknown := options.keys() - RULES.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(RULES)}")
    checked = {}
    for name, given in options.items():
        if given is None:
            continue
        wanted, valid, convert = RULES[name]
        value = _listed(given) if name in LISTS else given
        if not valid(value):
            raise ValueError(f"{name} must be {wanted}, not {reprlib.repr(given)}")
        checked[name] = convert(value)
    return checked


def read_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    for name, neutral in UNIMPLEMENTED_DEFAULTS.items():
        if generation_config.get(name) not in (None, neutral):
            raise UnsupportedModelError(
                f"{name}={generation_config[name]!r} in generation_config.json is not implemented"
            )
    given = {name: generation_config.get(name) for name in SAMPLING_DEFAULTS}
    try:
        defaults = check_options(given | {"stop": generation_config.get("stop_strings")})
    except ValueError as error:
        raise UnsupportedModelError(f"in generation_config.json, {error}") from error
    return defaults | {"temperature": defaults.get("temperature", 1.0) if generation_config.get("do_sample") else 0.0}
