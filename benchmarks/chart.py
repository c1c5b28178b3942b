"""Draw docs/scoreboard.svg from the tables of docs/performance.md. Needs matplotlib, and no GPU."""

import argparse
import importlib
import sys
from pathlib import Path
from typing import Any, NamedTuple

DOCS = Path(__file__).resolve().parents[1] / "docs"
TITLES = {
    "forward": "Forward",
    "sharp": "Forward, peaked rows",
    "train": "Training",
    "small": "Training, small problems",
    "decode": "Decode",
    "masked": "Other masks",
    "fp8": "FP8 forward",
}
AHEAD, BEHIND = "#0072b2", "#d55e00"


class Suite(NamedTuple):
    title: str
    mean: str  # as it is written, such as "1.144x"
    worst: str
    ratios: list[float]


def read_suites(page: Path) -> list[Suite]:
    """A suite has one row of three cells, its summary, and a longer row for each case, which ends in its ratio."""
    section = page.read_text().partition("## The scoreboard")[2].partition("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("| ")]
    suites = []
    for name, mean, worst in (row for row in rows if len(row) == 3 and row[0] != "Suite"):
        ratios = [float(row[-1].removesuffix("x")) for row in rows if row[0] == name and len(row) > 3]
        if not ratios:
            raise ValueError(f"{page} lists no case of the suite {name}")
        suites.append(Suite(TITLES.get(name, name), mean, worst, ratios))
    if not suites:
        raise ValueError(f"{page} has no table of suites under 'The scoreboard'")
    return suites


def color_of(ratio: float) -> str:
    return BEHIND if ratio < 1 else AHEAD if ratio > 1 else "gray"


def draw_suite(axes: Any, row: int, suite: Suite) -> None:
    for i, ratio in enumerate(suite.ratios):
        # Equal ratios are stacked, so that each case can be seen.
        offset = 0.17 * (suite.ratios[:i].count(ratio) - (suite.ratios.count(ratio) - 1) / 2)
        axes.plot(ratio, row + offset, "o", markersize=4.5, color=color_of(ratio))
    axes.vlines(float(suite.mean.removesuffix("x")), row - 0.38, row + 0.38, color="black", linewidth=1.5)
    for x, figure in ((1.08, suite.mean), (1.2, suite.worst)):
        color = color_of(float(figure.removesuffix("x")))
        axes.text(x, row, figure, color=color, ha="center", va="center", transform=axes.get_yaxis_transform())


def draw(pyplot: Any, suites: list[Suite], path: Path) -> None:
    # Text stays text, and the same figures give the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "flashkiln", "font.size": 10})
    figure, axes = pyplot.subplots(figsize=(9, 3.9), layout="constrained")
    least = min(min(suite.ratios) for suite in suites)
    axes.axvspan(0, 1, color=BEHIND, alpha=0.08, linewidth=0)
    axes.axvline(1, color="gray", linewidth=0.8)
    for row, suite in enumerate(suites):
        draw_suite(axes, row, suite)
    headings = {"y": -0.85, "va": "center", "transform": axes.get_yaxis_transform()}
    axes.text(1.08, s="mean", ha="center", **headings)
    axes.text(1.2, s="worst", ha="center", **headings)
    axes.text(0.99, -0.85, "slower", color=BEHIND, ha="right", va="center")
    axes.text(1.01, -0.85, "faster", color=AHEAD, ha="left", va="center")
    axes.set_xlim(least - 0.06, max(max(suite.ratios) for suite in suites) + 0.03)
    axes.set_ylim(len(suites) - 0.4, -1.2)
    axes.set_yticks(range(len(suites)), [suite.title for suite in suites])
    axes.xaxis.set_major_formatter("{x:.1f}x")
    axes.set_xlabel("A dot is one shape; a bar is the geometric mean")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    figure.suptitle("Speed on an H100, against the fastest peer on each shape")
    unstamped = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
    figure.savefig(path, bbox_inches="tight", pad_inches=0.2, metadata=unstamped)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=DOCS / "scoreboard.svg")
    output = parser.parse_args().output
    try:
        pyplot = importlib.import_module("matplotlib.pyplot")
    except ImportError:
        sys.exit("the chart needs matplotlib: pip install matplotlib")
    draw(pyplot, read_suites(DOCS / "performance.md"), output)


if __name__ == "__main__":
    main()
