"""Draws the README's chart: `monokernel bench MODEL... --json | python bench/chart.py FILE`. It needs matplotlib."""

import json
import sys

from matplotlib import pyplot

OURS = "monokernel, greedy"

report = json.load(sys.stdin)
pyplot.rcParams["svg.fonttype"] = "none"
figure, panels = pyplot.subplots(1, len(report["results"]), figsize=(9, 2.1), squeeze=False, layout="constrained")
for panel, result in zip(panels[0], report["results"], strict=True):
    rates = {row["engine"]: row["tokens_per_second"] for row in result["rows"]}
    peers = sorted((name for name in rates if not name.startswith("monokernel,")), key=rates.__getitem__)
    bars = panel.barh(
        [*peers, "monokernel"], [rates[name] for name in [*peers, OURS]], color=["#aaa"] * len(peers) + ["#009e73"]
    )
    panel.bar_label(bars, fmt="{:,.0f}", padding=3)
    panel.set_title(result["model"].rpartition("/")[2], loc="left", fontsize=10)
    panel.set_xticks([])
    panel.margins(x=0.12)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
figure.suptitle(f"Tokens/s of one request, with exact weights and no speculation ({report['hardware']})", fontsize=11)
figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None})
