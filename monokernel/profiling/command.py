"""The output of `monokernel profile`."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

from monokernel.bench.subject import Placement, opener_of
from monokernel.bench.timing import PLAIN
from monokernel.checkpoint import open_draft
from monokernel.options import Settings
from monokernel.profiling import perfetto, picture
from monokernel.profiling.timeline import PARTS, Timeline, record

DEFAULTS = PLAIN | {"max_tokens": 32, "temperature": 0, "seed": 0}
MOST_TOKENS = 256


def run(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    options = DEFAULTS | {"speculate": bool(arguments.draft or arguments.prediction)} | options
    placement = Placement.of(arguments)
    if arguments.prompt_tokens < 1 or not 2 <= options["max_tokens"] <= MOST_TOKENS:
        raise ValueError(f"a profile needs at least 1 prompt token, and 2 to {MOST_TOKENS} reply tokens")
    folder = Path(arguments.output)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"--output must be a folder that can be written: {error}") from error
    with opener_of(arguments.model, placement) as opener:
        checkpoint = opener()
        with placement.load(checkpoint, open_draft(placement.draft, checkpoint) if placement.draft else None) as model:
            prompt = random.Random(0).choices(range(checkpoint.description.vocabulary), k=arguments.prompt_tokens)
            if arguments.prompt is not None:
                prompt = model.encode(model.as_prompt(arguments.prompt), Settings())[0]
            model.generate(prompt, **options)  # a warm-up, which also leaves the prompt in the cache
            plain, (reply, timeline) = model.generate(prompt, **options), record(model, prompt, options)
            title = f"{arguments.model}; {model.engine.backend.describe()}"
    (folder / "timeline.svg").write_text(picture.draw(timeline, title), encoding="utf-8")
    (folder / "trace.json").write_text(json.dumps(perfetto.trace(timeline, title)), encoding="utf-8")
    print(
        title,
        f"{len(prompt):,} tokens in; the mean of {len(timeline.steps)} steps and {timeline.workers} workers",
        sep="\n",
    )
    print(f"\n{table(timeline)}\n")
    print(f"{reply.stats.tokens_per_second:,.1f} tokens/s, and {plain.stats.tokens_per_second:,.1f} with no profile")
    print(f"Wrote {folder / 'timeline.svg'}, and {folder / 'trace.json'} for https://ui.perfetto.dev")


def table(timeline: Timeline) -> str:
    means = timeline.means()
    whole = sum(means.values(), start=0 * means["planning"])
    lines = [
        f"{'microseconds a step':22}" + "".join(f"{name:>{len(name) + 3}}" for name in (*PARTS, "  in all", "share"))
    ]
    for name, parts in (means | {"step": whole}).items():
        cells = "".join(f"{value:>{len(part) + 3},.1f}" for part, value in zip(PARTS, parts, strict=True))
        lines.append(f"{name:22}{cells}{parts.sum():>11,.1f}{parts.sum() / whole.sum():>8.1%}")
    return "\n".join(lines)
