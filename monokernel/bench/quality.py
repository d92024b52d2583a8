"""What quantising costs a real model, against its own 16-bit weights."""

import configparser
import fractions
import inspect
import json
import math
import zipfile
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch

from monokernel.model import Model

POSITIONS = 384


@dataclass(frozen=True)
class Quality:
    text: str
    perplexity: float
    original_perplexity: float | None = None
    divergence: float | None = None  # mean KL(original || this), in nats
    agreement: float | None = None  # the share of positions with the same likeliest token


def texts() -> dict[str, list[str]]:
    """From this Python's standard library: its language reference, and its source."""
    return {
        "prose": [topics[name] for name in ("objects", "naming", "debugger")],
        "code": [
            inspect.getsource(item)
            for item in (
                json.JSONDecoder,
                zipfile.ZipInfo,
                configparser.RawConfigParser.read_dict,
                fractions.Fraction.limit_denominator,
            )
        ],
    }


def measure_quality(model: Model, original: Model | None) -> list[Quality]:
    return [_compare(kind, samples, model, original) for kind, samples in texts().items()]


def _compare(kind: str, samples: list[str], model: Model, original: Model | None) -> Quality:
    assert model.tokenizer is not None
    inputs = [model.tokenizer.encode(text, verbose=False)[: min(POSITIONS, model.max_context)] for text in samples]
    wanted = torch.tensor([token for ids in inputs for token in ids[1:]])[:, None]

    def predictions(of: Model) -> tuple[torch.Tensor, float]:
        logs = torch.cat([of.logits(ids[:-1]).cpu() for ids in inputs]).log_softmax(1)
        return logs, math.exp(-logs.gather(1, wanted).mean())

    logs, perplexity = predictions(model)
    if original is None:
        return Quality(kind, perplexity)
    exact, original_perplexity = predictions(original)
    divergence = float((exact.exp() * (exact - logs)).sum(1).mean())
    agreement = float((exact.argmax(1) == logs.argmax(1)).float().mean())
    return Quality(kind, perplexity, original_perplexity, divergence, agreement)
