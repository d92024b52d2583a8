"""The projection against the only GPU figures there are: those of the prototype kernel that this design comes from."""

import json
from dataclasses import astuple, replace
from functools import cache

import numpy as np
import pytest

from monokernel.bench.project_command import read_model
from monokernel.bench.projection import CARDS, COSTS, Costs, project
from monokernel.bench.shapes import SHAPES, shape_config
from monokernel.bench.step_work import Step, choose_formats
from monokernel.memory import Storage

WEIGHTS = ("bf16", "auto", "fp8", "int4")
# Tokens/s on one H100 80GB HBM3, at positions 32 to 158.
H100 = {
    "qwen3-0.6b": (1997, 2205, 2330, 2538),
    "llama-1b": (1176, 1529, 2125, 2568),
    "qwen3-1.7b": (829, 1070, 1347, 1725),
    "dense-2b": (672, 894, 1282, 1638),
    "llama-8b": (204, 269, 385, 566),
}
# No constant was fitted to these. The last is known only as "no faster than on the H100".
H200 = {("llama-1b", "bf16"): 1552, ("llama-1b", "auto"): 1896, ("dense-2b", "int4"): 1638}
TOLERANCE = 0.10
FITTED = 4  # the first fields of Costs


@cache
def step(shape, weights="auto", ranks=1, position=96):
    return Step(*read_model(shape, Storage(weights)), ranks, position)


def errors(shapes, costs):
    rates = [[project(step(one, kind), CARDS["h100"], costs).tokens_per_second for kind in WEIGHTS] for one in shapes]
    return (np.array(rates) / [H100[one] for one in shapes]).ravel() - 1


def fit(shapes):
    """Least squares of the logarithms, by Gauss-Newton, from round numbers."""

    def residuals(logs):
        return np.log1p(errors(shapes, Costs(*np.exp(logs))))

    logs = np.log([2, 50_000, 1, 3])
    for _ in range(5):
        here = residuals(logs)
        slopes = np.stack([(residuals(logs + 1e-4 * unit) - here) / 1e-4 for unit in np.eye(FITTED)], 1)
        logs -= np.linalg.lstsq(slopes, here, rcond=None)[0]
    return Costs(*np.exp(logs))


@pytest.fixture
def bench(run):
    return lambda *arguments: run("bench", *arguments)


@pytest.fixture
def report(bench):
    return lambda *arguments: json.loads(bench("--project", "--json", *arguments)[1])


def first_row(report):
    return report["results"][0]["rows"][0]


@pytest.mark.parametrize("weights", WEIGHTS)
def test_within_a_tenth_of_the_h100(report, weights):
    rates = [one["rows"][0]["tokens_per_second"] for one in report(*H100, "--weights", weights)["results"]]
    assert rates == pytest.approx([row[WEIGHTS.index(weights)] for row in H100.values()], rel=TOLERANCE)


@pytest.mark.parametrize(("shape", "weights"), H200)
def test_within_a_tenth_of_the_h200(report, shape, weights):
    rate = first_row(report(shape, "--weights", weights, "--card", "H200"))["tokens_per_second"]
    assert rate == pytest.approx(H200[shape, weights], rel=TOLERANCE)


def test_the_constants_are_the_fit():
    assert astuple(fit(H100)) == pytest.approx(astuple(COSTS), rel=0.01)


@pytest.mark.parametrize("shape", H100)
def test_a_shape_left_out_of_the_fit(shape):
    missed = errors([shape], fit([other for other in H100 if other != shape]))
    print(shape, *(f"{error:+.1%}" for error in missed))
    assert np.abs(missed).max() <= TOLERANCE


@pytest.mark.parametrize(("flags", "rate", "all_reduces"), [((), 3220, 30), (("--delayed",), 4230, 5)])
def test_the_published_figures_for_eight_cards(bench, report, flags, rate, all_reduces):
    arguments = ("dense-2b", "--card", "h200", "--tensor-parallel", 8, *flags)
    found = report(*arguments)
    assert found["projection"] is True
    assert first_row(found)["tokens_per_second"] == pytest.approx(rate, abs=5)
    assert first_row(found)["between_cards_us"] == (all_reduces + 1) * COSTS.all_reduce_us + COSTS.system_fence_us
    status, out, _ = bench("--project", *arguments)
    assert status == 0
    for words in ("Projection, not a measurement", "2,100", "Not measured"):
        assert words in out


def test_only_picked_experts_count_and_some_matrices_are_replicated():
    def expected(ranks, kv_heads):
        sharded = 2048 * (2 * 32 * 128 + 8 * 3 * 768)
        layer = sharded // ranks + 2048 * (128 + 2 * kv_heads * 128) + 96 * 2 * kv_heads * 128
        return 2 * (48 * layer + 151936 * 2048 // ranks)

    for ranks, kv_heads, padding in [(1, 4, 0), (4, 1, 0), (8, 1, 2 * 48 * 8 * 2048 * 32)]:
        found = project(step("qwen3-30b-a3b", "bf16", ranks), CARDS["h200"])
        assert found.bytes_per_card == expected(ranks, kv_heads) + padding


def test_a_long_prompt_adds_its_history_and_an_exchange():
    short, long = (project(step("llama-8b", position=position), CARDS["h100"]) for position in (96, 8288))
    assert long.bytes_per_card - short.bytes_per_card == 8192 * 32 * 2 * 8 * 128 * 2
    assert long.exchanges_us - short.exchanges_us == pytest.approx(32 * COSTS.exchange_us)
    assert long.step_us - short.step_us >= long.stream_us - short.stream_us


def test_the_ring_hides_only_a_short_all_reduce():
    card, split = CARDS["h100"], step("llama-8b", "bf16", 2)
    free, short, long = (project(split, card, replace(COSTS, all_reduce_us=us)).step_us for us in (0, 3, 13))
    assert short - free < 64 * 3 / 4
    assert long - short > 64 * 5


@pytest.mark.parametrize("shape", SHAPES)
def test_a_config_alone_is_enough(report, tmp_path, shape):
    shape_config(shape).save_pretrained(tmp_path)
    named, read = report(shape, tmp_path, "--tensor-parallel", 2, "--prompt-tokens", 32, 4096)["results"]
    assert named["rows"] == read["rows"]
    assert named["rows"][0]["tokens_per_second"] > named["rows"][1]["tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("weights", "quantization", "float16", "formats"),
    [
        ("auto", {}, True, "FLOAT16 FLOAT16 FLOAT16 FLOAT16"),
        ("int4", {}, False, "INT4 INT4 PACKED INT4"),
        ("auto", {"quant_method": "mxfp4"}, False, "PACKED FP4 PACKED PACKED"),
        ("bf16", {"quant_method": "awq", "group_size": 128}, False, "BF16 BF16 BF16 BF16"),
        ("auto", {"quant_method": "gptq", "group_size": 32}, False, "INT4_FINE INT4_FINE PACKED PACKED"),
        ("auto", {"quant_method": "fp8", "weight_block_size": [128, 128]}, False, "FP8_BLOCK FP8_BLOCK PACKED PACKED"),
        ("auto", {"config_groups": {"a": {"weights": {"num_bits": 8}}}}, False, "FP8 FP8 PACKED PACKED"),
    ],
)
def test_formats(weights, quantization, float16, formats):
    assert [one.name for one in choose_formats(Storage(weights), quantization, float16)] == formats.split()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("llama-1b --project --card tpu", "supported: h100, h200"),
        ("llama-1b --project --tensor-parallel 3", "1 or 2 or 4 or 8"),
        ("llama-1b --project --tensor-parallel 0", "1 or 2 or 4 or 8"),
        ("llama-1b --project --prompt-tokens 0", "at least 1 prompt token"),
        ("llama-1b --project --prompt-tokens 50000", "context of 40960"),
        ("llama-1b --project --delayed", "needs --tensor-parallel"),
        ("llama-1b --project --speculation", "for a measured benchmark"),
        ("llama-1b --card h200", "need --project"),
        ("gpt-oss-120b --project --weights bf16", "each card would hold"),
        ("EMPTY --project", "no config.json"),
        ("dense-2b UNEVEN --project --tensor-parallel 8", "it has 12 query heads"),
    ],
)
def test_bad_input_gets_one_line(bench, tmp_path, arguments, complaint):
    uneven = shape_config("dense-2b")
    uneven.num_attention_heads = 12
    uneven.save_pretrained(tmp_path / "uneven")
    folders = {"EMPTY": tmp_path, "UNEVEN": tmp_path / "uneven"}
    status, out, err = bench(*(folders.get(word, word) for word in arguments.split()))
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert complaint in err
