"""What ten times the prompt, the reply and the number of requests cost: `python bench/scaling.py MODEL`.

It prints a Markdown table. The work is counted in multiplications, so attention's share grows with the length.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from typing import Any

from common import PeakMemory, print_row, text_ids

import monokernel
from monokernel.bench.timing import PLAIN
from monokernel.checkpoint import open_checkpoint
from monokernel.description import Description
from monokernel.kv_cache import pages_for


def multiplications(model: Description, prompt: int, reply: int) -> float:
    """Of a dense model with no window."""
    head, positions = model.head.outputs * model.head.inputs, prompt + reply - 1
    layers = sum(linear.outputs * linear.inputs for linear in model.linears) - head
    return positions * layers + reply * head + len(model.layers) * model.heads * model.head_dim * positions**2


def measure(name: str, device: str, prompt: int, reply: int, requests: int) -> tuple[float, int, int]:
    """Returns the seconds, the growth of memory, and the bytes of the KV entries that were made."""
    options: dict[str, Any] = PLAIN | {"temperature": 1, "seed": 0, "max_tokens": reply}
    with monokernel.load(name, device) as model:
        assert model.tokenizer is not None
        prompts = [text_ids(model.tokenizer, prompt, seed) for seed in range(requests)]
        model.generate([1] * 200, max_tokens=2)
        with PeakMemory(model.device) as memory, ThreadPoolExecutor(requests) as pool:
            start = time.perf_counter()
            list(pool.map(lambda ids: model.generate(ids, **options), prompts))
            seconds = time.perf_counter() - start
        entries = requests * pages_for(prompt + reply) * model.engine.target.shape.page_bytes
        return seconds, memory.growth, entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--usual", type=int, nargs=3, default=[800, 200, 8], metavar=("PROMPT", "REPLY", "REQUESTS"))
    arguments = parser.parse_args()
    description, (prompt, reply, requests) = open_checkpoint(arguments.model).description, arguments.usual
    print_row("In; out; requests", "Time", "Times the time", "Times the work", "Memory", "Its KV pages", heading=True)
    for axis, usual in enumerate([(prompt, 1, 1), (32, reply, 1), (32, 32, requests)]):
        first = None
        for factor in (1, 10):
            size = [count * factor if index == axis else count for index, count in enumerate(usual)]
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                seconds, memory, entries = fresh.submit(measure, arguments.model, arguments.device, *size).result()
            work = size[2] * multiplications(description, *size[:2])
            ratios = [f"{seconds / first[0]:.1f}", f"{work / first[1]:.1f}"] if first else ["", ""]
            sizes = (f"{count / 1e6:,.0f} MB" for count in (memory, entries))
            print_row("; ".join(f"{count:,}" for count in size), f"{seconds:.2f} s", *ratios, *sizes)
            first = seconds, work


if __name__ == "__main__":
    main()
