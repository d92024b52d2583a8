"""Fills in the kernel's argument for a job, and owns the memory that the workers share."""

import math

import numpy as np
import torch

from monokernel import _core
from monokernel.backends.base import Backend, Kernel
from monokernel.flight import Flight
from monokernel.job import Job
from monokernel.kv_cache import SequenceView
from monokernel.weights import Weights

# Below this, dividing by the temperature leaves float32 too few bits for the noise.
LOWEST_TEMPERATURE = 1e-5


class Launcher:
    def __init__(self, weights: Weights, kernel: Kernel, backend: Backend, choosable: int) -> None:
        self.max_rows = _core.MAX_ROWS
        self._weights, self._kernel, self._backend, self._choosable = weights, kernel, backend, choosable
        shape, device = weights.shape, backend.device
        self._outputs = shape.outputs(_core.Stage.HEAD)
        words = shape.mailbox_words + _core.BALLOT_WORDS * backend.workers
        self._boxes = torch.empty(words, dtype=torch.int32, device=device)
        self._partials = torch.empty(shape.partial_words, dtype=torch.int32, device=device)
        self._partials_are_empty = False
        self._scores = torch.empty(2 * self._outputs, dtype=torch.float32, device=device)
        self._residual = torch.empty(_core.MAX_ROWS, shape.stream_width, dtype=torch.float32, device=device)
        self._workspace = (self._boxes, self._partials, self._scores, self._residual)
        self.flights: list[Flight] = []  # the latest, if any

    def launch(self, job: Job, sequence: SequenceView, max_tokens: int, logits: torch.Tensor | None) -> Flight:
        """The latest flight must have finished."""
        backend, shape = self._backend, self._weights.shape
        self._boxes.fill_(-1)
        self._partials_are_empty &= all(flight.left_clean for flight in self.flights)
        if not self._partials_are_empty and len(job.tokens) + max_tokens > _core.PAGE_POSITIONS:
            self._partials.fill_(-1)
            self._partials_are_empty = True
        sampling, tables = self._sampling(job)
        flight = Flight(backend, max_tokens, sampling.reply_words)
        ids = torch.tensor([*job.stop_tokens, *job.tokens[job.computed :]], dtype=torch.int32, device=backend.device)
        request = _core.Request(
            prompt=ids[len(job.stop_tokens) :].data_ptr(),
            start=job.computed,
            max_tokens=max_tokens,
            stop_tokens=ids.data_ptr(),
            stop_count=len(job.stop_tokens),
            logits=0 if logits is None else logits.data_ptr(),
            **flight.request_fields(),
        )
        request.divide_prompt(len(job.tokens) - job.computed, self.max_rows)
        launch = _core.Launch(
            shape=shape,
            weights=self._weights.record(),
            workspace=_core.Workspace(
                mailboxes=self._boxes.data_ptr(),
                partials=self._partials.data_ptr(),
                ballots=self._boxes[shape.mailbox_words :].data_ptr(),
                scores=self._scores.data_ptr(),
                residual=self._residual.data_ptr(),
                **flight.workspace_fields(),
            ),
            sequence=sequence.record,
            sampling=sampling,
            request=request,
            workers=backend.workers,
            timeout_us=int(backend.timeout * 1e6),
        )
        self.flights[:] = [flight]
        flight.start(self._kernel, launch, memory=(self._weights, self._workspace, sequence, tables, ids, logits))
        return flight

    def _sampling(self, job: Job) -> tuple[_core.Sampling, dict[str, torch.Tensor]]:
        settings, arrays = job.settings, {}
        if (settings.repetition_penalty, settings.presence_penalty, settings.frequency_penalty) != (1, 0, 0):
            tokens = np.array(job.tokens)
            occurrences = np.bincount(tokens[job.prompt_length :], minlength=self._outputs).astype(np.uint32)
            occurrences[tokens[: job.prompt_length]] |= _core.IN_PROMPT
            arrays["occurrences"] = occurrences.view(np.int32)
        if settings.logit_bias:
            biases = np.zeros(self._outputs, np.float32)
            biases[list(settings.logit_bias)] = list(settings.logit_bias.values())
            arrays["biases"] = biases.view(np.int32)
        tables = {name: torch.tensor(array, device=self._backend.device) for name, array in arrays.items()}
        sampling = _core.Sampling(
            seed=settings.seed,
            temperature=settings.temperature if settings.temperature >= LOWEST_TEMPERATURE else 0,
            top_k=settings.top_k if settings.top_k < self._choosable else 0,
            top_p=settings.top_p,
            log_min_p=math.log(settings.min_p) if settings.min_p else -math.inf,
            repetition_penalty=settings.repetition_penalty,
            presence_penalty=settings.presence_penalty,
            frequency_penalty=settings.frequency_penalty,
            choosable=self._choosable,
            logprobs=-1 if settings.logprobs is None else min(settings.logprobs, self._choosable),
            **{name: table.data_ptr() for name, table in tables.items()},
        )
        return sampling, tables
