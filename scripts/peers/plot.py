"""Draws the results of some runs with one user, each contender against `auto` in its own run.

.venv/bin/python scripts/peers/plot.py peers.png RESULTS.json ...
"""

import argparse
import json
from pathlib import Path

from figures import label
from matplotlib.figure import Figure

PANELS = {"decode_tokens_per_s": "Decoding", "prefill_tokens_per_s": "Reading the prompt"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    options = parser.parse_args()
    ratios: dict[str, dict[str, float]] = {}
    for path in options.results:
        if not (overall := (results := json.loads(path.read_bytes())).get("overall")):
            parser.error(f"{path} is not from a run with one user")
        for name, figures in overall.items():
            shares = {key: figures[key] / overall["auto"][key] for key in PANELS}
            ratios.setdefault(label(name, results["settings"]["model"]), shares)
    names = sorted(ratios, key=lambda name: ratios[name]["decode_tokens_per_s"])
    figure = Figure((9, 1 + 0.3 * len(names)), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), PANELS.items(), strict=True):
        colours = ["#0072b2" if name.startswith("specserve") else "#999999" for name in names]
        bars = axes.barh(names, [ratios[name][key] for name in names], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=2)
        axes.set(title=title, xlabel="speed over specserve auto's")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.image, dpi=90)
