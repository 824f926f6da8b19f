"""The README's chart. Cases note their ratios in a file, so that they can be run one at a time."""

import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from launches import BUILD

RESULTS = BUILD.parent / "ratios.json"
COLOURS = {"MPI": "#0072b2", "Gloo": "#d55e00", "torch RPC, TensorFlow, Ray": "#009e73"}


def _noted() -> dict[str, Any]:
    return dict(json.loads(RESULTS.read_text())) if RESULTS.exists() else {}


def note(work: str, peer: str, ratios: list[float]) -> None:
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps({**_noted(), work: {"peer": peer, "ratios": ratios}}))


def draw(path: Path) -> None:
    """A row for each kind of work, with a dot for every one of its ratios."""
    import matplotlib
    from matplotlib.figure import Figure

    noted = _noted()
    rows = [
        (work, row)
        for peer in COLOURS
        for work, row in sorted(noted.items())
        if row["peer"] == peer
    ]
    if not rows:
        raise SystemExit("there is nothing to draw: no case with a peer has been run")
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="black", linewidth=0.8)
    marks = {}
    for place, (_, row) in enumerate(rows):
        ratios, colour = row["ratios"], COLOURS[row["peer"]]
        mean = geometric_mean(ratios)
        axes.plot(ratios, [place] * len(ratios), ".", color=colour, alpha=0.4)
        [marks[row["peer"]]] = axes.plot(mean, place, "D", color=colour)
        axes.annotate(f"{mean:.1f}", (max(ratios), place), (8, -3), textcoords="offset points")
    axes.set_yticks(range(len(rows)), [work for work, _ in rows])
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.margins(x=0.08)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("the peer's time over Plait's: each case, and their geometric mean")
    figure.legend(marks.values(), marks, loc="outside upper right", ncols=3, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "plait"}):
        figure.savefig(path, metadata={"Date": None})
