"""Turns the engine's tokens into chunks, and chunks into a completion."""

import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from monokernel.flight import Token
from monokernel.harmony import HarmonyParser
from monokernel.job import Job
from monokernel.outputs import Chunk, Completion, FinishReason, Logprob, Stats
from monokernel.parser import Parts, ReplyParser
from monokernel.text import ReplyText

Arrivals = Generator[list[Token], None, None]


def chunks(
    job: Job,
    arrivals: Arrivals,
    text: ReplyText | None,
    started: float,
    parser: ReplyParser | HarmonyParser | None = None,
) -> Generator[Chunk, None, None]:
    count, steps, first_count, first, last = 0, 0, 0, 0.0, 0.0

    def rate() -> float:
        """Tokens that reached the host together with the first were not made after it, and must not count."""
        if last > first:
            return (count - first_count) / (last - first)
        return count / (last - started) if count > 1 else 0.0

    def chunk(new_text: str, tokens: list[Token], finish_reason: FinishReason | None = None) -> Chunk:
        stats = Stats(
            prompt_tokens=job.prompt_length,
            cached_tokens=job.cached,
            generated_tokens=count,
            steps=steps,
            launches=job.launches,
            time_to_first_token=(first or time.perf_counter()) - started,
            tokens_per_second=rate(),
        )
        logprobs = None if job.settings.logprobs is None else list(map(_logprob, tokens))
        parts = parser.add(new_text, finish_reason) if parser else Parts(text=new_text)
        return Chunk(
            parts.text,
            [token.id for token in tokens],
            logprobs,
            stats,
            "tool_calls" if finish_reason == "stop" and parser and parser.has_calls else finish_reason,
            reasoning=parts.reasoning,
            tool_calls=parts.calls,
            stop_string=text.stop_string if text else None,
        )

    stopped = False
    with closing(arrivals):
        for tokens in arrivals:
            last = time.perf_counter()
            first = first or last
            new_text, taken = text.add_all([token.id for token in tokens]) if text else ("", len(tokens))
            count, steps = count + taken, steps + sum(token.opens_step for token in tokens[:taken])
            first_count = first_count or count
            if text and text.stopped:
                tokens = tokens[:taken]
                break
            yield chunk(new_text, tokens)
        else:
            new_text, tokens = text.flush() if text else "", []
            if job.reply:
                stopped, steps = job.reply.stopped, steps + job.reply.stop_took_a_step
    yield chunk(new_text, tokens, "stop" if stopped or (text and text.stopped) else "length")


def merge(parts: Sequence[Chunk]) -> Chunk:
    last = parts[-1]
    return replace(
        last,
        text="".join(part.text for part in parts),
        token_ids=[token for part in parts for token in part.token_ids],
        logprobs=None if last.logprobs is None else [entry for part in parts for entry in part.logprobs or ()],
        reasoning="".join(part.reasoning for part in parts),
        tool_calls=[call for part in parts for call in part.tool_calls],
    )


def collect(stream: Iterable[Chunk]) -> Completion:
    return Completion(**vars(merge(list(stream))))


def _logprob(token: Token) -> Logprob:
    chosen, *likeliest = np.array(token.logprob_words[::2], np.uint32).view(np.float32).tolist()
    return Logprob(token.id, chosen, dict(zip(token.logprob_words[1::2], likeliest, strict=True)))
