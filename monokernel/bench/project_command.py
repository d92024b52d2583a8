"""The output of `monokernel bench --project`. It reads configs and no weights, and touches no device."""

import argparse
import json
from dataclasses import asdict, dataclass, replace

import torch

from monokernel.bench.projection import CARDS, COSTS, Projection, project
from monokernel.bench.shapes import SHAPES, shape_config
from monokernel.bench.step_work import UNDELAYED_LAYERS, Formats, Step, choose_formats
from monokernel.checkpoint import describe, read_config
from monokernel.description import Description
from monokernel.files import Files
from monokernel.memory import Storage
from monokernel.quantisation_config import read_quantisation
from monokernel.sharding import check_ranks

DEFAULT_CARD = "h100"
MEASURING_FLAGS = ("peers", "original", "as_ampere", "in_flight", "speculation", "draft")
# dense-2b has the matrices of Kog's Laneformer 2B, cut into other heads.
LANEFORMER_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 96}
KOG_TOKENS_PER_SECOND = 2100


@dataclass(frozen=True)
class Result:
    model: str
    notes: list[str]
    rows: dict[int, Projection]  # by prompt length


def run(arguments: argparse.Namespace) -> None:
    card, ranks = (arguments.card or DEFAULT_CARD).lower(), arguments.tensor_parallel
    check_ranks(ranks)
    if card not in CARDS:
        raise ValueError(f"there are no figures for the card {arguments.card!r}; supported: {', '.join(CARDS)}")
    for flag in MEASURING_FLAGS:
        if getattr(arguments, flag):
            raise ValueError(f"--{flag.replace('_', '-')} is for a measured benchmark; leave it out with --project")
    if arguments.delayed and ranks == 1:
        raise ValueError("--delayed needs --tensor-parallel 2, 4 or 8")
    results = [_result(label, card, ranks, arguments) for label in arguments.models]
    assumptions = _assumptions(card, ranks, arguments.delayed)
    if not arguments.json:
        print(f"Projection, not a measurement: {ranks} x {card.upper()}, weights {arguments.weights}, one request")
        print(*map(_table, results), "\nAssumptions:", *(f"- {line}" for line in assumptions), sep="\n")
        return
    given = {name: getattr(arguments, name) for name in ("delayed", "weights", "kv_cache", "exact_head", "tokens")}
    report = {"projection": True, "card": card, "tensor_parallel": ranks, **given, "assumptions": assumptions}
    listed = [
        asdict(result) | {"rows": [{"prompt_tokens": length, **asdict(row)} for length, row in result.rows.items()]}
        for result in results
    ]
    print(json.dumps(report | {"constants": asdict(CARDS[card]) | asdict(COSTS), "results": listed}, indent=2))


def _result(label: str, card: str, ranks: int, arguments: argparse.Namespace) -> Result:
    model, chosen = read_model(label, Storage(arguments.weights, exact_head=arguments.exact_head))
    if max(arguments.prompt_tokens) + arguments.tokens > model.max_context:
        raise ValueError(f"the prompt and the reply need more than {label}'s context of {model.max_context}")
    notes = []
    if label == "dense-2b" and arguments.delayed:
        config = shape_config(label)
        config.update(LANEFORMER_HEADS)
        model = describe(config)
        notes.append("These are the same matrices as Laneformer's 32 / 16 heads of 96.")
    if (label, card, ranks) == ("dense-2b", "h200", 8):
        notes.append(f"Kog reports {KOG_TOKENS_PER_SECOND:,} tokens/s here, in float16 and with delayed all-reduces.")
    if model.experts or model.delta_heads:
        notes.append("No experts or recurrent layers were among the measured shapes.")
    step = Step(model, chosen, ranks, 0, arguments.kv_cache == "fp8", arguments.delayed)
    middles = {length: length + arguments.tokens // 2 for length in arguments.prompt_tokens}
    return Result(label, notes, {n: project(replace(step, position=at), CARDS[card]) for n, at in middles.items()})


def read_model(label: str, storage: Storage) -> tuple[Description, Formats]:
    if label in SHAPES:
        config, quantization = shape_config(label), SHAPES[label].get("quantization_config", {})
    else:
        files = Files(label)
        raw, config = read_config(files)
        quantization = read_quantisation(files, raw)
    return describe(config), choose_formats(storage, quantization, config.dtype == torch.float16)


def _assumptions(card: str, ranks: int, delayed: bool) -> list[str]:
    source = "measured" if card == "h100" else "the H100's, scaled by the data sheets"
    lines = [
        f"A card reads {CARDS[card].bandwidth / 1e9:,.0f} GB/s ({source}).",
        "There is no speculation, and no screen of the LM head.",
        f"An exchange takes {COSTS.exchange_us} us, and the stream gets {COSTS.stream_share:.1%} of the bandwidth.",
        "The constants were fitted to a prototype of the kernel on one H100, at positions below 160.",
    ]
    if ranks > 1:
        lines.append(
            f"Not measured: an all-reduce adds {COSTS.all_reduce_us:g} us, "
            f"and the vote across cards adds {COSTS.all_reduce_us + COSTS.system_fence_us:g} us."
        )
    if delayed:
        lines.append(f"Only {UNDELAYED_LAYERS} layers and the head wait for all-reduces. A model must be trained so.")
    return lines


def _table(result: Result) -> str:
    columns = ("tokens/s", "MB a card", "step us", "stream us", "exchanges us", "arithmetic us", "links us")
    lines = [f"\n{result.model}, projected", *result.notes, f"{'prompt':>7}" + "".join(f"{c:>14}" for c in columns)]
    for length, row in result.rows.items():
        cells = [row.tokens_per_second, row.bytes_per_card / 1e6, row.step_us, row.stream_us]
        cells += [row.exchanges_us, row.arithmetic_us, row.between_cards_us]
        lines.append(f"{length:>7,}" + "".join(f"{cell:>14,.0f}" for cell in cells))
    return "\n".join(lines)
