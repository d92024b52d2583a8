"""transformers' own generate()."""

import time

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation.streamers import BaseStreamer

from monokernel.bench.timing import Decoder, Timing


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def decoder(model: PreTrainedModel) -> Decoder:
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)  # with no end-of-sequence id

    def decode(prompt: list[int], tokens: int) -> Timing:
        clock, start = _Clock(), time.perf_counter()
        ids = torch.tensor([prompt], device=model.device)
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, streamer=clock)  # type: ignore[operator]
        return Timing.of(start, clock.times[1:])  # the first is the prompt

    return decode
