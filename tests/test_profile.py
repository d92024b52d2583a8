"""`monokernel profile`."""

import json
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
from checkpoints import random_ids, write_model

from monokernel._core import MAX_TRACKS, Errand, Shape
from monokernel.backends.cpu import CpuBackend
from monokernel.profiling.timeline import PARTS, read_stamps, record

LAYER = ["qkv", "attention", "output", "gate up", "down"]
PLAIN = {"speculate": False, "ignore_eos": True}
EVEN_HEADS = {"num_attention_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}


def test_every_worker_stamps_every_stage_and_no_token_changes(backend, load_on, case_folder):
    model, options = load_on(backend, case_folder("qwen3")), PLAIN | {"max_tokens": 3}
    reply, timeline = record(model, [1], options)
    assert reply.token_ids == model.generate([1], **options).token_ids
    assert (timeline.workers, len(timeline.steps)) == (backend.workers, 2)
    step = timeline.steps[0]
    order = [(span.activity, span.layer) for span in sorted(step, key=lambda span: span.start)]
    assert [one for one in dict.fromkeys(order) if one[1] is not None and one[0] == "down"] == [
        ("down", 0),
        ("down", 1),
    ]
    assert {one for one in order if one[1] is not None} == {(name, layer) for name in LAYER for layer in (0, 1)}
    assert {name for name, layer in order if layer is None} == {
        "planning",
        "embedding",
        "screen",
        "sampling",
        "rescoring",
        "vote",
    }
    for worker in range(timeline.workers):
        own = [span for span in step if span.worker == worker]
        assert [span.end for span in own[:-1]] == pytest.approx([span.start for span in own[1:]])
    means = timeline.means()
    assert means["vote"][0] > 0 == means["vote"][1] == means["attention"][1]
    assert sum(means.values())[1] > 0


def test_drafts_experts_recurrence_and_ranks(load_on, case_folder, tmp_path):
    model = load_on(
        CpuBackend(2).with_ranks(2, 1), write_model(tmp_path, "qwen3_5_moe", **EVEN_HEADS), case_folder("qwen3")
    )
    model.engine.launcher.assume_costs(row=0, draft_pass=0.01)
    _, timeline = record(model, random_ids(3), {"max_tokens": 12, "ignore_eos": True})
    assert timeline.workers == 2
    assert {
        "looking up",
        "draft embedding",
        "draft head",
        "recurrence",
        "router",
        "expert down",
    } <= timeline.means().keys()


def test_stamps_that_wrap_around_and_warps_that_wait_differently():
    """Each stamp is the place, the time, and the totals of waiting for weights and for activations."""
    planning, start = Errand.PLANNING.value, 2**32 - 2500
    words = np.full((1, MAX_TRACKS, 6, 4), -1, np.int32)
    for track, (weights, activations) in enumerate([(100, 200), (1000, 500)]):
        stamps = [
            (planning, 0, 0, 0),
            (0, 500, 0, 0),
            (planning, 1000, 0, 0),
            (0, 2000, 0, 0),
            (planning, 6000, weights, activations),
        ]
        words[0, track, :5] = np.add(stamps, [0, start, start, start]).astype(np.int32)
    (step,) = read_stamps(words, [Shape(layers=1, ffn=1)]).steps
    assert [span[1:] for span in step] == [("planning", None, 0, (0, 0, 1)), ("qkv", 0, 1, (0.5, 1, 2.5))]

    later = words.copy()
    later[0, :2, :5, 1] += 1_000_000
    (step,) = read_stamps(np.concatenate([words, later]), [Shape(layers=1, ffn=1)], devices=2).steps
    assert [(span.worker, span.start) for span in step] == [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_command(run, folder, tmp_path, device):
    awkward = folder.rename(tmp_path / "a <b> & c")
    flags = [
        "--device",
        device,
        "--output",
        tmp_path / "new/out",
        "--prompt",
        "hello",
        "--temperature",
        1,
        "--top-k",
        5,
    ]
    status, out, _ = run("profile", awkward, *flags)
    rows = {line[:22].strip(): line[22:].split() for line in out.splitlines()}
    assert status == 0
    assert all(part in out for part in PARTS)
    assert "screen" not in rows
    stages = [
        float(rows[name][3].replace(",", "")) for name in (*LAYER, "planning", "embedding", "head", "sampling", "vote")
    ]
    assert sum(stages) == pytest.approx(float(rows["step"][3].replace(",", "")), abs=0.6)

    svg = ElementTree.parse(tmp_path / "new/out/timeline.svg").getroot()
    assert any(str(awkward) in text for text in svg.itertext())
    depth, latest = Counter(), Counter()
    for event in json.loads((tmp_path / "new/out/trace.json").read_text())["traceEvents"]:
        if event["ph"] != "M":
            depth[event["tid"]] += 1 if event["ph"] == "B" else -1
            assert 0 <= depth[event["tid"]] <= 2
            assert event["ts"] >= latest[event["tid"]]
            latest[event["tid"]] = event["ts"]
    assert set(depth.values()) == {0}


def test_bad_flags(run, chat_folder, tmp_path):
    for flags, complaint in [
        (["--max-tokens", 1], "2 to 256"),
        (["--prompt-tokens", 9000], "context"),
        (["--in-flight", 32], "need a GPU"),
        (["--tensor-parallel", 3], "tensor_parallel"),
        (["--output", chat_folder / "config.json"], "must be a folder"),
    ]:
        status, out, err = run("profile", chat_folder, "--device", "cpu", "--output", tmp_path, *flags)
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert complaint in err
