"""Draws the manual's plot of KL against size, from the results of `quantizer_quality --json`.

python -m benchmarks.size_plot RESULTS.json docs/kl-by-size.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.support.expert_methods import PEERS, name_for

_OURS = "#0b62c4"
_THEIRS = "#b3541e"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    rows = json.loads(options.results.read_text())["methods"]
    ours = [name for name in map(name_for, PEERS) if name in rows]
    theirs = [name for name in dict.fromkeys(peer for peer, _ in PEERS.values()) if name in rows]

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10}
    figure, axes = plt.subplots(figsize=(6.6, 3.9), layout="constrained")
    for names, label, colour in ((theirs, "llama.cpp, with an importance matrix", _THEIRS), (ours, "ling-edge", _OURS)):
        points = sorted((rows[name]["bits_per_weight"], rows[name]["kl"]) for name in names)
        axes.plot(*zip(*points, strict=True), "o-", label=label, color=colour)
    for name in theirs:
        point = rows[name]["bits_per_weight"], rows[name]["kl"]
        axes.annotate(name, point, xytext=(6, 4), textcoords="offset points", color=_THEIRS, fontsize=9)
    axes.set(yscale="log", xlabel="Bits for each weight of the experts", ylabel="KL divergence (lower is better)")
    axes.set_title("Granite 3.1 1B-A400M, a stand-in for Ling", fontsize=10)
    axes.yaxis.set_major_locator(plt.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.margins(x=0.09, y=0.09)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(options.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
