"""Draws the ratios to the fastest peer, in colours that read on a white or a dark page."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.measure import Row

INK, AHEAD, BEHIND = "#7d8590", "#3b82d6", "#d9822b"


def draw(rows: Sequence[Row], path: Path) -> None:
    style = dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK)
    with matplotlib.rc_context(style | {"svg.fonttype": "none", "svg.hashsalt": "halfpipe"}):
        figure = Figure(figsize=(8, 0.9 + 0.26 * len(rows)), layout="constrained")
        axes = figure.subplots()
        names, ratios = [row.name.replace("`", "") for row in rows], [row.figure for row in rows]
        bars = axes.barh(names, ratios, 0.68, color=[AHEAD if r >= 1 else BEHIND for r in ratios])
        for bar, ratio in zip(bars, ratios, strict=True):
            place = max(ratio, 1), bar.get_center()[1]
            axes.annotate(f"{ratio:.2f}", place, (4, 0), textcoords="offset points", va="center")
        axes.axvline(1, color=INK, linewidth=1, linestyle="--")
        axes.set_xlabel("The fastest peer's time over Halfpipe's; above 1, Halfpipe is faster")
        axes.margins(x=0.08, y=0.01)
        axes.invert_yaxis()
        axes.tick_params(axis="y", length=0)
        axes.spines[:].set_visible(False)
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
