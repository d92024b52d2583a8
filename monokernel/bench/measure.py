"""Benchmarks one checkpoint: logits first, then every engine in turn."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from monokernel.bench import transformers_peer
from monokernel.bench.accuracy import PROMISED_RATIO, Reference, load_reference, relative_error
from monokernel.bench.compiled_peer import CompiledDecoder
from monokernel.bench.timing import Decoder, Timing
from monokernel.checkpoint import Checkpoint, open_checkpoint
from monokernel.errors import KernelError
from monokernel.model import Model, load

PEERS = ("transformers", "torch.compile", "llama.cpp")
SAMPLERS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature 1": {"temperature": 1},
    "top-k 20, top-p 0.95": {"temperature": 1, "top_k": 20, "top_p": 0.95},
}
# Overrides a checkpoint's generation_config.json.
PLAIN: dict[str, Any] = {
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "stop": (),
    "ignore_eos": True,
    "speculate": False,
}
CHECKED_TOKENS = 64
# A peer whose last logits are this far from float32 is computing something else.
PEER_ERROR = 0.25


@dataclass(frozen=True)
class Setup:
    device: str
    weights: Any
    prompt_tokens: int
    tokens: int
    repeats: int
    peers: list[str]


@dataclass(frozen=True)
class Row:
    engine: str
    tokens_per_second: float
    time_to_first_token: float | None
    bytes_per_token: int


@dataclass(frozen=True)
class Result:
    model: str
    load_seconds: float
    weight_bytes: int
    peak_load_bytes: int | None  # on a GPU
    logit_error: float
    bf16_logit_error: float
    rows: list[Row]


def measure(label: str, name: str, setup: Setup, scratch: Path) -> Result:
    checkpoint = open_checkpoint(name)  # any download happens here, untimed
    on_gpu = setup.device != "cpu"
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(setup.device)
    start = time.perf_counter()
    with load(name, setup.device, setup.weights) as model:
        load_seconds = time.perf_counter() - start
        peak = torch.cuda.max_memory_reserved(setup.device) if on_gpu else None
        if setup.prompt_tokens + setup.tokens > model.max_context:
            raise ValueError(f"the prompt and the reply need more than {label}'s context of {model.max_context}")
        generator = random.Random(0)

        def new_prompt(length: int) -> list[int]:
            return generator.choices(range(checkpoint.description.vocabulary), k=length)

        ids = new_prompt(min(CHECKED_TOKENS, setup.prompt_tokens + setup.tokens))
        bf16, reference = _reference(checkpoint, model.device, ids)
        ratio = reference.ratio(model.logits(ids))
        if not ratio <= PROMISED_RATIO:
            raise KernelError(f"{label}'s logits have {ratio:.2f} times the error of transformers in bfloat16")

        weights, plain_bytes = model.engine.weights, _plain_bytes(checkpoint)
        engines = {f"monokernel, {how}": _decoder(model, options) for how, options in SAMPLERS.items()}
        if "transformers" in setup.peers:
            engines["transformers"] = transformers_peer.decoder(bf16)
        del bf16
        engines |= _other_peers(checkpoint, model.device, setup, scratch, ids, reference)
        rows = [
            Row(engine, *timing, plain_bytes if engine in PEERS else weights.bytes_per_token)
            for engine, timing in _time(engines, setup, new_prompt).items()
        ]
        error = ratio * reference.bf16_error
        return Result(label, load_seconds, weights.nbytes, peak, error, reference.bf16_error, rows)


def _reference(checkpoint: Checkpoint, device: torch.device, ids: list[int]) -> tuple[Any, Reference]:
    folder, dtype = checkpoint.files.folder, checkpoint.tensors.dtype(checkpoint.description.embedding)
    bf16 = load_reference(folder, torch.bfloat16, device)
    return bf16, Reference.of(bf16 if dtype == torch.bfloat16 else load_reference(folder, dtype, device), bf16, ids)


def _plain_bytes(checkpoint: Checkpoint) -> int:
    return sum(2 * outputs * inputs for outputs, inputs in checkpoint.description.linears().values())


def _decoder(model: Model, options: dict[str, Any]) -> Decoder:
    def decode(prompt: list[int], tokens: int) -> Timing:
        stats = model.generate(prompt, max_tokens=tokens, **PLAIN | options).stats
        return Timing(stats.tokens_per_second, stats.time_to_first_token)

    return decode


def _other_peers(
    checkpoint: Checkpoint, device: torch.device, setup: Setup, scratch: Path, ids: list[int], reference: Reference
) -> dict[str, Any]:
    peers: dict[str, Any] = {}
    positions = setup.prompt_tokens + setup.tokens
    if "torch.compile" in setup.peers:
        peers["torch.compile"] = CompiledDecoder(checkpoint, device, positions)
    if "llama.cpp" in setup.peers:
        from monokernel.bench.llama_cpp_peer import LlamaCppDecoder

        peers["llama.cpp"] = LlamaCppDecoder(checkpoint, scratch, positions)
    for name, peer in peers.items():
        if not (error := relative_error(peer.feed(ids), reference.exact[-1])) <= PEER_ERROR:
            raise ValueError(f"the {name} peer's logits are {error:.0%} from float32, so it is not timed")
    return peers


def _time(
    engines: dict[str, Decoder], setup: Setup, new_prompt: Callable[[int], list[int]]
) -> dict[str, tuple[float, float | None]]:
    """Medians. The engines take turns, so a machine whose speed drifts is fair to all. No prompt is used twice."""
    for decode in engines.values():
        decode(new_prompt(setup.prompt_tokens), min(setup.tokens, 8))
    runs: dict[str, list[Timing]] = {engine: [] for engine in engines}
    for _ in range(setup.repeats):
        for engine, decode in engines.items():
            runs[engine].append(decode(new_prompt(setup.prompt_tokens), setup.tokens))

    def medians(timings: list[Timing]) -> tuple[float, float | None]:
        firsts = [timing.time_to_first_token for timing in timings if timing.time_to_first_token is not None]
        rate = statistics.median(timing.tokens_per_second for timing in timings)
        return rate, statistics.median(firsts) if firsts else None

    return {engine: medians(timings) for engine, timings in runs.items()}
