"""The output of `monokernel bench`."""

import argparse
import gc
import json
import tempfile
from dataclasses import asdict, fields, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from transformers.utils import logging as transformers_logging

from monokernel.backends import choose_backend
from monokernel.bench import project_command
from monokernel.bench.bandwidth import read_bandwidth
from monokernel.bench.measure import Result, Setup, measure
from monokernel.bench.subject import Placement, opener_of
from monokernel.bench.timing import PEERS
from monokernel.memory import gigabytes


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
    placement = Placement.of(arguments)
    backend = choose_backend(placement.device)
    device, on_gpu = backend.device, backend.device.type != "cpu"
    peers = list(PEERS[: 1 + on_gpu]) if arguments.peers is None else arguments.peers
    if "llama.cpp" in peers and (on_gpu or not (find_spec("llama_cpp") and find_spec("gguf"))):
        raise ValueError("the llama.cpp peer needs --device cpu, and `pip install llama-cpp-python gguf`")
    given = {field.name: getattr(arguments, field.name) for field in fields(Setup)}
    setup = replace(Setup(**given), device=placement.device, peers=peers)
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
        with opener_of(label, placement) as opener, tempfile.TemporaryDirectory(prefix="monokernel-") as scratch:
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
