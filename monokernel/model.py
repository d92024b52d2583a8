"""The public interface: load() and Model."""

import logging
import os
import time
from collections.abc import Generator
from contextlib import closing
from typing import Literal, Self, Unpack

import torch
from transformers import PreTrainedTokenizerBase

from monokernel._core import Format
from monokernel.backends import choose_backend
from monokernel.backends.base import Backend
from monokernel.checkpoint import Checkpoint, open_checkpoint
from monokernel.engine import Engine, Job
from monokernel.errors import PromptError
from monokernel.memory import fit_context
from monokernel.options import Options, Settings, check_options, is_integer, read_defaults
from monokernel.outputs import Chunk, Completion, FinishReason, Stats
from monokernel.prompts import Prompt, check_ids, encode
from monokernel.text import Detokenizer, ReplyText, special_ids
from monokernel.weights import Weights, stored_bytes

logger = logging.getLogger("monokernel")

WEIGHTS = ("auto", "bf16")


def load(
    name_or_folder: str | os.PathLike[str],
    device: str | torch.device = "auto",
    weights: Literal["auto", "bf16"] = "auto",
    max_context: int | None = None,
    *,
    revision: str | None = None,
    max_memory: int | None = None,
) -> "Model":
    """Loads a Hugging Face checkpoint, from the Hub or from a folder, and readies the kernel for it."""
    if weights not in WEIGHTS:
        raise ValueError(f"weights must be one of {', '.join(map(repr, WEIGHTS))}, not {weights!r}")
    for name, value in {"max_context": max_context, "max_memory": max_memory}.items():
        if value is not None and not (is_integer(value) and value >= 1):
            raise ValueError(f"{name} must be a positive integer or None, not {value!r}")
    backend = choose_backend(device)
    checkpoint = open_checkpoint(name_or_folder, revision)
    return Model(checkpoint, backend, packed=weights == "auto", max_context=max_context, max_memory=max_memory)


class Model:
    """A model on a device, as load() returns it. Any thread may use it; requests take turns."""

    name: str
    device: torch.device
    tokenizer: PreTrainedTokenizerBase | None
    max_context: int

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        packed: bool = True,
        max_context: int | None = None,
        max_memory: int | None = None,
    ) -> None:
        description = checkpoint.description
        self.name, self.device, self.tokenizer = checkpoint.files.name, backend.device, checkpoint.tokenizer
        self._defaults = read_defaults(checkpoint.generation_config)
        self._vocabulary, self._eos = description.vocabulary, checkpoint.eos_token_ids
        choosable = self._vocabulary
        if self.tokenizer is not None:
            self._special = special_ids(self.tokenizer)
            choosable = min(choosable, max(self.tokenizer.get_vocab().values()) + 1)

        available = min(backend.free_memory(), max_memory or 2**63)
        packs = packed and checkpoint.tensors.dtype(description.head.weight) != torch.float16
        fit_context(
            description, stored_bytes(description, Format.PACKED if packs else Format.BF16), available, max_context
        )
        weights = Weights(checkpoint, backend, packed)
        self.max_context = fit_context(description, weights.nbytes, available, max_context)
        if max_context is None and self.max_context < description.max_context:
            logger.warning("max_context is %d, the most that fits, of %d", self.max_context, description.max_context)
        self._engine: Engine | None = Engine(weights, backend, description.rope, choosable)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Completion:
        """Continues a string or token ids, or answers chat messages."""
        with closing(self.stream(prompt, **options)) as stream:
            chunks = list(stream)
        text = "".join(chunk.text for chunk in chunks)
        token_ids = [token for chunk in chunks for token in chunk.token_ids]
        assert chunks[-1].finish_reason is not None
        return Completion(text, token_ids, chunks[-1].stats, chunks[-1].finish_reason)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Chunk, None, None]:
        """Like generate(), in chunks as the tokens arrive. Leaving the loop cancels the request."""
        started, engine = time.perf_counter(), self.engine
        settings = Settings(**self._defaults | check_options(options))
        if settings.stop and self.tokenizer is None:
            raise ValueError("stop strings need a tokenizer, and this checkpoint has none")
        if max(settings.stop_token_ids, default=0) >= self._vocabulary:
            raise ValueError(f"stop_token_ids has an id outside the vocabulary of {self._vocabulary}")
        ids = check_ids(encode(prompt, self.tokenizer, settings.chat_template_kwargs), self._vocabulary)
        self._check_length(ids, room=1)
        return self._chunks(engine, ids, settings, started)

    def logits(self, token_ids: Prompt) -> torch.Tensor:
        """float32 [len(token_ids), vocabulary] on the model's device, from the decode kernel."""
        ids = check_ids(token_ids, self._vocabulary)
        self._check_length(ids, room=0)
        return self.engine.logits(ids)

    def close(self) -> None:
        """Cancels any request and frees the weights."""
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def engine(self) -> Engine:
        """For benchmarks and tests; not part of the stable interface."""
        if self._engine is None:
            raise ValueError("the model is closed")
        return self._engine

    def _check_length(self, ids: list[int], room: int) -> None:
        if len(ids) + room > self.max_context:
            reply = ", the reply included" if room else ""
            raise PromptError(f"the prompt has {len(ids)} tokens, and the context holds {self.max_context}{reply}")

    def _chunks(
        self, engine: Engine, ids: list[int], settings: Settings, started: float
    ) -> Generator[Chunk, None, None]:
        room = self.max_context - len(ids)
        stops = {token for token in self._eos if 0 <= token < self._vocabulary and not settings.ignore_eos}
        text = None
        if self.tokenizer is not None:
            text = ReplyText(Detokenizer(self.tokenizer, self._special, ids), settings.stop)
        job, count, first, last = Job(list(ids)), 0, 0.0, 0.0

        def chunk(new_text: str, tokens: list[int], finish_reason: FinishReason | None = None) -> Chunk:
            stats = Stats(
                prompt_tokens=len(ids),
                cached_tokens=0,
                generated_tokens=count,
                steps=count + job.stopped,
                launches=job.launches,
                time_to_first_token=(first or time.perf_counter()) - started,
                tokens_per_second=(count - 1) / (last - first) if last > first else 0.0,
            )
            return Chunk(new_text, tokens, stats, finish_reason)

        arrivals = engine.generate(
            job, settings, min(settings.max_tokens or room, room), stops | {*settings.stop_token_ids}
        )
        with closing(arrivals):
            for tokens in arrivals:
                last = time.perf_counter()
                first = first or last
                pieces = []
                for token in tokens:
                    pieces.append(text.add(token) if text else "")
                    if text and text.stopped:
                        break
                count += len(pieces)
                if text and text.stopped:
                    break
                yield chunk("".join(pieces), tokens)
            else:
                pieces, tokens = [text.flush() if text else ""], []
        stopped = job.stopped or (text and text.stopped)
        yield chunk("".join(pieces), tokens[: len(pieces)], "stop" if stopped else "length")
