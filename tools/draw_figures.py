"""Draw docs/figures.svg from the README's table of figures. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent


def main() -> None:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.+) \| (.+) \| ([\d.]+) \|$", readme, re.MULTILINE)[::-1]
    labels, ratios = [f"{work}, against {rival}" for work, rival, _ in rows], [float(ratio) for *_, ratio in rows]
    figure = Figure(figsize=(9, 0.32 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    colors = ["#2b6cb0" if ratio >= 1 else "#c05621" for ratio in ratios]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colors)
    axes.bar_label(bars, [f"{ratio}x" for *_, ratio in rows], padding=3)
    axes.set(xscale="log", xlim=(0.4, 16), xlabel="wavesmith's speed over the other's, on an NVIDIA H100 or H200")
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "figures"}):
        figure.savefig(ROOT / "docs/figures.svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


if __name__ == "__main__":
    main()
