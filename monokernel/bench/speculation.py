"""Measures speculation and shared steps. Every reply is compared with the plain one, and the ways take turns."""

import random
import statistics
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from monokernel._core import MAX_REQUESTS, MAX_ROWS
from monokernel.bench.timing import PLAIN
from monokernel.errors import KernelError
from monokernel.model import Model
from monokernel.options import Settings
from monokernel.outputs import Completion

# So hot that no reply repeats itself or its prompt, whatever the weights: only a prediction can then be right.
HOT = PLAIN | {"temperature": 10}
NATURAL = PLAIN | {"temperature": 0, "ignore_eos": False}
LOOP_LENGTH, LOOP_REPEATS = 8, 4


@dataclass(frozen=True)
class Speculation:
    workload: str
    drafter: str
    prompts: int
    tokens_per_step: float
    tokens_per_second: float | None  # None where only the steps were counted
    speed_up: float | None


def scripted(model: Model, vocabulary: int, length: int, tokens: int, repeats: int) -> list[Speculation]:
    """With drafts whose quality is known."""
    generator = random.Random(1)
    replies: dict[str, list[Completion]] = {}
    for seed in range(1 + repeats):
        prompt, *others = (generator.choices(range(vocabulary), k=length) for _ in range(1 + MAX_REQUESTS))
        options: Any = HOT | {"seed": seed, "max_tokens": tokens}
        plain = model.generate(prompt, **options)
        ids, guessing = plain.token_ids, options | {"speculate": True}
        spoilt = [(token + 1) % vocabulary if index % 10 == 9 else token for index, token in enumerate(ids)]
        ways = {"none": plain, "prediction, 1 in 10 replaced": model.generate(prompt, prediction=spoilt, **guessing)}
        # Each token of this one is in the reply, and is followed by a wrong one.
        ways["prediction, reversed"] = model.generate(prompt, prediction=ids[::-1], **guessing)
        _check(ways)
        with ThreadPoolExecutor(MAX_REQUESTS) as pool:
            futures = [pool.submit(model.generate, other, **options) for other in others]
        ways[f"none, slowest of {MAX_REQUESTS} at once"] = min((future.result() for future in futures), key=_rate)
        for name, reply in ways.items():
            replies.setdefault(name, []).extend([reply] * (seed > 0))  # the first round is a warm-up
    return [_row("random", name, these, replies["none"]) for name, these in replies.items()]


def natural(models: dict[str, Model], workload: str, prompts: Sequence[str], tokens: int) -> list[Speculation]:
    """On real text, greedily. Replies that loop would flatter lookup, and are left out."""
    model = models["lookup"]
    options: Any = NATURAL | {"max_tokens": tokens}
    replies: dict[str, list[Completion]] = {}
    baseline_steps = 0
    for prompt in prompts:
        ids = model.encode(model.as_prompt(prompt), Settings())[0]
        ways = {"none": model.generate(ids, **options)}
        if len(ways["none"].token_ids) < 2 or loops(ways["none"].token_ids):
            continue
        ways |= {name: drafting.generate(ids, **options | {"speculate": True}) for name, drafting in models.items()}
        with model.engine.launcher.free_rows():
            ways["lookup, if rows were free"] = model.generate(ids, **options | {"speculate": True})
        _check(ways)
        baseline_steps += longest_suffix_steps(ids, ways["none"].token_ids, ways["none"].finish_reason == "stop")
        for name, reply in ways.items():
            replies.setdefault(name, []).append(reply)
    if not replies:
        return []
    plain, free = replies["none"], replies.pop("lookup, if rows were free")
    count = sum(reply.stats.steps for reply in plain)
    steps = {
        "lookup, if rows were free": sum(reply.stats.steps for reply in free),
        "longest suffix, the same": baseline_steps,
    }
    return [_row(workload, name, these, plain) for name, these in replies.items()] + [
        Speculation(workload, name, len(plain), count / taken, None, None) for name, taken in steps.items()
    ]


def loops(reply: list[int]) -> bool:
    phrases = Counter(tuple(reply[at : at + LOOP_LENGTH]) for at in range(len(reply) - LOOP_LENGTH + 1))
    return max(phrases.values(), default=0) >= LOOP_REPEATS


def longest_suffix_steps(prompt: list[int], reply: list[int], stopped: bool) -> int:
    """The steps of the usual lookup, which fills every row with what followed the latest longest match."""
    text, length, steps = prompt + reply + [-1] * stopped, len(prompt) + 1, 1

    def common(first: int, second: int, step: int, most: int) -> int:
        return next((i for i in range(most) if text[first + step * i] != text[second + step * i]), most)

    while length < len(text):
        matched, source = max((common(at - 1, length - 1, -1, at), at) for at in range(1, length))
        length += 1 + (matched and common(source, length, 1, min(MAX_ROWS - 1, len(text) - length)))
        steps += 1
    return steps


def _rate(reply: Completion) -> float:
    return reply.stats.tokens_per_second


def _check(ways: dict[str, Completion]) -> None:
    for name, reply in ways.items():
        if reply.token_ids != ways["none"].token_ids:
            raise KernelError(f"the reply with {name} differs from the plain one")


def _row(workload: str, drafter: str, replies: list[Completion], plain: list[Completion]) -> Speculation:
    """Totals over the replies, so a long one counts for more."""

    def overall(these: list[Completion]) -> float:
        return statistics.harmonic_mean(map(_rate, these), [len(reply.token_ids) - 1 for reply in these])

    tokens_per_step = sum(reply.stats.steps for reply in plain) / sum(reply.stats.steps for reply in replies)
    return Speculation(
        workload, drafter, len(replies), tokens_per_step, overall(replies), overall(replies) / overall(plain)
    )
