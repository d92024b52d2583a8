"""Every family, format, context, sampler and drafter, through Python, the command line and HTTP.

`python bench/matrix.py [PATTERN]` prints a Markdown table. It needs the server extra. Each interface runs in a new
process, and is timed from outside it where a user would be.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from common import PeakMemory, print_row, text_ids
from matrix_cases import SMALL, Case, cases

import monokernel
from monokernel.backends import choose_backend
from monokernel.bench.bandwidth import read_bandwidth
from monokernel.bench.random_weights import RandomTensors, write_checkpoint
from monokernel.bench.shapes import config_of
from monokernel.bench.timing import PLAIN
from monokernel.bench.traffic import bytes_per_token
from monokernel.checkpoint import open_checkpoint
from monokernel.options import Settings

COLUMNS = (
    "Case", "Python, tokens/s", "Of bandwidth", "Command line", "HTTP", "First token", "Over HTTP", "Load",
    "Command's first token", "Peak memory",
)  # fmt: skip
LONG_PROMPT = 500  # is run once, and a shorter one three times


class Request(NamedTuple):
    prompt: str
    options: dict[str, Any]


class Timing(NamedTuple):
    rate: float
    first_token: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run only the cases whose names match it")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--hidden", type=int, default=1024, help="of random weights: a multiple of 1,024")
    parser.add_argument("--layers", type=int, default=12, help="of random weights")
    arguments = parser.parse_args()
    device = choose_backend(arguments.device).device
    print_row(*COLUMNS, heading=True)
    for case in cases(arguments.hidden, arguments.layers):
        if re.search(arguments.pattern, case.name):
            with checkpoint_of(case, device) as folder:
                print_row(case.name, *measure(case, folder, device, arguments.tokens))


@contextmanager
def checkpoint_of(case: Case, device: torch.device) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(case.model, dict):
            config = config_of(case.model)
            write_checkpoint(config, Path(folder), RandomTensors(config, device, case.stored))
            tokenizer = open_checkpoint(SMALL).tokenizer
            assert tokenizer is not None
            tokenizer.save_pretrained(folder)
        yield folder if isinstance(case.model, dict) else str(open_checkpoint(case.model).files.folder)


def measure(case: Case, folder: str, device: torch.device, tokens: int) -> list[str]:
    load, requests = case.load | {"device": str(device)}, make_requests(case, folder, device, tokens)
    with started(device, [__file__, "--in-python"]) as (child, memory):
        assert child.stdin and child.stderr
        with child.stdin:
            child.stdin.write(json.dumps([folder, load, requests]).encode())
        python = json.loads(await_line(child.stderr, r'\{"load".*')[0])
    bandwidth = None if case.options.get("speculate") else read_bandwidth(device)
    command, command_memory = through_command(folder, load, requests[len(requests) // 2], device)
    http, http_memory = through_http(folder, load, requests, device)
    return [
        f"{python['rate']:,.1f}",
        f"{python['rate'] * python['bytes'] / bandwidth:.0%}" if bandwidth else "",
        f"{command.rate:,.1f}",
        f"{http.rate:,.1f}",
        *(f"{1000 * seconds:,.0f} ms" for seconds in (python["first_token"], http.first_token)),
        *(f"{seconds:.1f} s" for seconds in (python["load"], command.first_token)),
        f"{max(memory.growth, command_memory, http_memory) / 1e6:,.0f} MB",
    ]


def make_requests(case: Case, folder: str, device: torch.device, tokens: int) -> list[Request]:
    tokenizer, options = open_checkpoint(folder).tokenizer, {"temperature": 0, "seed": 0, "max_tokens": tokens}
    assert tokenizer is not None
    options = {name: value for name, value in PLAIN.items() if name != "stop"} | options | case.options
    seeds = range(1 if case.prompt_tokens > LONG_PROMPT else 3)
    requests = [
        Request(str(tokenizer.decode(text_ids(tokenizer, case.prompt_tokens, seed))), {**options}) for seed in seeds
    ]
    for request in requests if case.predicts else ():
        reply = monokernel.generate(folder, request.prompt, device=device, **options).token_ids
        spoilt = [token + 1 if index % 10 == 9 else token for index, token in enumerate(reply)]
        request.options["prediction"] = tokenizer.decode(spoilt)
    monokernel.unload()
    return requests


def in_python() -> None:
    folder, load, requests = json.load(sys.stdin)
    start = time.perf_counter()
    model = monokernel.load(folder, **load)
    loaded = time.perf_counter() - start
    stats = [model.generate(prompt, **options).stats for prompt, options in requests]
    timing = median([Timing(one.tokens_per_second, one.time_to_first_token) for one in stats])
    size = bytes_per_token(
        model.engine, stats[0].prompt_tokens + stats[0].generated_tokens // 2, Settings(**requests[0][1])
    )
    print(json.dumps({"load": loaded, "bytes": size, **timing._asdict()}), file=sys.stderr)


def through_command(folder: str, load: dict[str, Any], request: Request, device: torch.device) -> tuple[Timing, int]:
    """The first token's time is from the start of the process."""
    start, command = time.perf_counter(), ["-m", "monokernel", "generate", folder, "-", "--raw"]
    with started(device, command + flags(load | request.options)) as (child, memory):
        assert child.stdin and child.stdout and child.stderr
        with child.stdin:
            child.stdin.write(request.prompt.encode())
        arrivals = [time.perf_counter() for _ in iter(child.stdout.read1, b"")]  # type: ignore[attr-defined]
        tokens = int(await_line(child.stderr, r"\[(\d+) tokens")[1])
    return Timing((tokens - 1) / (arrivals[-1] - arrivals[0]), arrivals[0] - start), memory.growth


def through_http(
    folder: str, load: dict[str, Any], requests: list[Request], device: torch.device
) -> tuple[Timing, int]:
    def time_request(port: int, request: Request) -> Timing:
        body = request.options | {"prompt": request.prompt, "stream": True}
        if "prediction" in body:
            body["prediction"] = {"type": "content", "content": body["prediction"]}
        connection, start = HTTPConnection("127.0.0.1", port), time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(body))
        arrivals = [time.perf_counter() for line in connection.getresponse() if line.startswith(b"data: {")]
        return Timing((body["max_tokens"] - 1) / (arrivals[-1] - arrivals[0]), arrivals[0] - start)

    with started(device, ["-m", "monokernel", "serve", folder, "--port", "0", *flags(load)]) as (child, memory):
        assert child.stderr
        port = int(await_line(child.stderr, r"http://127.0.0.1:(\d+)")[1])
        health = HTTPConnection("127.0.0.1", port)
        health.request("GET", "/health")
        health.getresponse().read()
        return median([time_request(port, request) for request in requests]), memory.growth


@contextmanager
def started(device: torch.device, arguments: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], PeakMemory]]:
    torch.cuda.empty_cache()
    pipes: dict[str, Any] = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, *arguments], **pipes) as child, PeakMemory(device, child.pid) as memory:
        try:
            yield child, memory
        finally:
            child.kill()


def await_line(stream: IO[bytes], pattern: str) -> re.Match[str]:
    seen = ""
    for line in stream:
        if found := re.search(pattern, seen := seen + line.decode()):
            return found
    raise SystemExit(seen)


def flags(options: dict[str, Any]) -> list[str]:
    named = {name.replace("_", "-"): value for name, value in options.items()}
    return [
        f"--{'no-' * (not value)}{name}" if isinstance(value, bool) else f"--{name}={value}"
        for name, value in named.items()
    ]


def median(timings: list[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*timings, strict=True)))


if __name__ == "__main__":
    in_python() if sys.argv[1:] == ["--in-python"] else main()
