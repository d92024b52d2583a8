"""The arguments and the output of `monokernel bench`."""

import argparse
import gc
import json
import sys
import tempfile
from dataclasses import asdict, fields, replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from transformers.utils import logging as transformers_logging

from monokernel.backends import choose_backend
from monokernel.bench import project_command
from monokernel.bench.bandwidth import read_bandwidth
from monokernel.bench.measure import PEERS, Result, Setup, measure
from monokernel.bench.projection import CARDS
from monokernel.bench.random_weights import RandomTensors, write_checkpoint
from monokernel.bench.shapes import SHAPES, UNWRITTEN, shape_config
from monokernel.checkpoint import open_checkpoint
from monokernel.memory import gigabytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shapes = ", ".join(SHAPES)
    parser.add_argument(
        "models", nargs="+", metavar="model", help=f"a checkpoint, or a shape with random weights: {shapes}"
    )
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[32], help="one or more lengths; default: 32")
    parser.add_argument("--tokens", type=int, default=128, help="in the reply; default: 128")
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many is shown; default: 3")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: transformers, and torch.compile on a GPU")
    parser.add_argument("--exact-head", action="store_true", help="leave the LM head out of --weights fp8 or int4")
    parser.add_argument("--original", help="a quantised checkpoint's 16-bit model, to compare its predictions with")
    parser.add_argument("--one-card", action="store_true", help="make the ranks shares of one GPU's multiprocessors")
    parser.add_argument("--as-ampere", action="store_true", help="use no bulk copies and 99 KB of shared memory")
    parser.add_argument(
        "--speculation", action="store_true", help="also time drafts and shared steps; --draft implies it"
    )
    parser.add_argument("--project", action="store_true", help="run nothing, and work out the rate to expect")
    parser.add_argument("--card", help=f"to project for: {', '.join(CARDS)}; default: {project_command.DEFAULT_CARD}")
    parser.add_argument("--delayed", action="store_true", help="project Delayed Tensor Parallelism, as in Laneformer")
    parser.add_argument("--json", action="store_true", help="print JSON and no table")


def run(arguments: argparse.Namespace) -> None:
    if min(arguments.prompt_tokens) < 1 or arguments.tokens < 2 or arguments.repeats < 1:
        raise ValueError("a benchmark needs at least 1 prompt token, 2 reply tokens and 1 repeat")
    if arguments.project:
        project_command.run(arguments)
    elif arguments.card is not None or arguments.delayed:
        raise ValueError("--card and --delayed need --project")
    else:
        _run_measured(arguments)


def _run_measured(arguments: argparse.Namespace) -> None:
    backend = choose_backend(arguments.device)
    device, on_gpu = backend.device, backend.device.type != "cpu"
    peers = list(PEERS[: 1 + on_gpu]) if arguments.peers is None else arguments.peers
    if "llama.cpp" in peers and (on_gpu or not (find_spec("llama_cpp") and find_spec("gguf"))):
        raise ValueError("the llama.cpp peer needs --device cpu, and `pip install llama-cpp-python gguf`")
    if arguments.as_ampere and not on_gpu:
        raise ValueError("--as-ampere needs a GPU")
    given = {field.name: getattr(arguments, field.name) for field in fields(Setup)}
    setup = replace(Setup(**given), device=str(device), peers=peers, tensor_parallel=arguments.tensor_parallel or 1)
    transformers_logging.disable_progress_bar()

    bandwidth = read_bandwidth(device)
    if not arguments.json:
        ceiling = (
            f"reads {bandwidth / 1e9:,.1f} GB/s" if bandwidth else "install monokernel[bench] to see its bandwidth"
        )
        print(f"{backend.describe()}; {ceiling}")
        ranks = f", on {setup.tensor_parallel} ranks" if setup.tensor_parallel > 1 else ""
        print(f"Replies of {setup.tokens} tokens, median of {setup.repeats}{ranks}", flush=True)
    results = []
    for label in arguments.models:
        with tempfile.TemporaryDirectory(prefix="monokernel-bench-") as scratch:
            opener = partial(open_checkpoint, label)
            if label in SHAPES:
                print(f"Making random weights for {label}", file=sys.stderr)
                tensors, written = RandomTensors(shape_config(label), device), label not in UNWRITTEN
                write_checkpoint(shape_config(label), Path(scratch), tensors if written else None)
                opener = partial(open_checkpoint, scratch, tensors=None if written else tensors)
            results.append(measure(label, opener, setup, bandwidth, Path(scratch)))
        gc.collect()  # the peers' weights sit in reference cycles
        if not arguments.json:
            print(_table(results[-1]), flush=True)
    if arguments.json:
        versions = {name: version(name) for name in ("monokernel", "torch", "transformers")}
        report = {"hardware": backend.describe(), "versions": versions, "read_bandwidth": bandwidth, **asdict(setup)}
        print(json.dumps(report | {"results": list(map(asdict, results))}, indent=2))


def _table(result: Result) -> str:
    peak = f", peaking at {gigabytes(result.peak_load_bytes)}" if result.peak_load_bytes else ""
    bf16_error = result.bf16_logit_error
    beside = (
        f", against {bf16_error:.2%} for transformers in bfloat16"
        if bf16_error
        else " from float32 products of the same weights"
    )
    lines = [
        f"\n{result.model}: {gigabytes(result.weight_bytes)} loaded in {result.load_seconds:.1f} s{peak}",
        f"logit error {result.logit_error:.2%}{beside}",
        *(
            [f"routing as spread as an even choice among {result.experts_in_use:.0f} experts"]
            if result.experts_in_use
            else []
        ),
        f"{'prompt':>7}  {'':34}{'tokens/s':>10}{'of bandwidth':>14}{'first token':>14}{'when cached':>14}",
    ]
    for row in result.rows:
        firsts = (row.time_to_first_token, row.cached_time_to_first_token)
        cells = ["-" if row.bandwidth_share is None else f"{row.bandwidth_share:.0%}"]
        cells += ["-" if seconds is None else f"{1000 * seconds:,.1f} ms" for seconds in firsts]
        start = f"{row.prompt_tokens:>7,}  {row.engine:34}{row.tokens_per_second:>10,.1f}"
        lines.append(start + "".join(f"{cell:>14}" for cell in cells))
    for text in result.quality:
        lines.append(f"{text.text}: perplexity {text.perplexity:.2f}")
        if text.divergence is not None:
            lines[-1] += (
                f", against {text.original_perplexity:.2f} in 16 bits; KL divergence {text.divergence:.4f} nats; "
                f"the same likeliest token at {text.agreement:.1%} of positions"
            )
    if result.speculation:
        lines.append(f"\n{'replies':>7}  {'text':12}{'drafts':34}{'tokens/step':>12}{'tokens/s':>10}{'speed-up':>10}")
    for way in result.speculation:
        timed = f"{way.tokens_per_second:>10,.1f}{way.speed_up:>10.3f}" if way.speed_up else ""
        lines.append(f"{way.prompts:>7}  {way.workload:12}{way.drafter:34}{way.tokens_per_step:>12.2f}{timed}")
    return "\n".join(lines)
