"""Draw docs/scoreboard.svg from the --json files of scoreboard.py and workloads.py. Needs matplotlib, and no GPU."""

import argparse
import importlib
import json
import math
import statistics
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
WORKLOAD_TITLES = {
    "serve": "Serving steps",
    "latent": "Latent attention (MLA)",
    "dense": "Forward, irregular shapes",
    "train": "Training, irregular shapes",
    "drawn": "Drawn at random",
}
TICKS = (0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1, 1.2, 1.5, 2, 3, 5, 7, 10, 20, 50)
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


def summarised(title: str, rows: list[dict[str, Any]]) -> Suite:
    if failed := [row["case"] for row in rows if row["ratio"] == 0]:
        sys.exit(f"the case '{failed[0]}' has no right result, so it cannot be drawn")
    ratios = [row["ratio"] for row in rows]
    return Suite(title, f"{statistics.geometric_mean(ratios):.3f}x", f"{min(ratios):.3f}x", ratios)


def read_results(paths: list[Path], titles: dict[str, str]) -> list[Suite]:
    """Read what --json wrote. Drawn cases make one suite, a case's last result counts, and it must have a peer."""
    found: dict[str, dict[str, Any]] = {name: {} for name in titles}
    for path in paths:
        results = json.loads(path.read_text())
        for row in results["rows"]:
            name = "drawn" if results.get("draw") else row["suite"]
            if row["ratio"] is not None:
                found.setdefault(name, {})[row["case"]] = row
    if not any(found.values()):
        sys.exit(f"no case in {', '.join(map(str, paths))} has a peer")
    return [summarised(titles.get(name, name), list(rows.values())) for name, rows in found.items() if rows]


def color_of(ratio: float) -> str:
    return BEHIND if ratio < 1 else AHEAD if ratio > 1 else "gray"


def draw_suite(axes: Any, row: int, suite: Suite, dot_width: float) -> None:
    """`dot_width` is about how much of the logarithmic axis one dot covers."""
    columns = [round(math.log(ratio) / dot_width) for ratio in suite.ratios]
    for i, (ratio, column) in enumerate(zip(suite.ratios, columns, strict=True)):
        # Dots that would hide each other are stacked, within their row.
        count = columns.count(column)
        offset = min(0.17, 0.8 / count) * (columns[:i].count(column) - (count - 1) / 2)
        axes.plot(ratio, row + offset, "o", markersize=4, color=color_of(ratio))
    axes.vlines(float(suite.mean.removesuffix("x")), row - 0.38, row + 0.38, color="black", linewidth=1.5, zorder=3)
    for x, figure in ((1.08, suite.mean), (1.2, suite.worst)):
        color = color_of(float(figure.removesuffix("x")))
        axes.text(x, row, figure, color=color, ha="center", va="center", transform=axes.get_yaxis_transform())


def draw_benchmark(axes: Any, title: str, suites: list[Suite], limits: tuple[float, float]) -> None:
    low, high = limits
    axes.set_xscale("log")
    axes.axvspan(low, 1, color=BEHIND, alpha=0.08, linewidth=0)
    axes.axvline(1, color="gray", linewidth=0.8)
    for row, suite in enumerate(suites):
        draw_suite(axes, row, suite, math.log(high / low) / 100)
    headings = {"y": -0.85, "va": "center", "transform": axes.get_yaxis_transform()}
    axes.text(-0.015, s=title, ha="right", weight="bold", **headings)
    axes.text(1.08, s="mean", ha="center", **headings)
    axes.text(1.2, s="worst", ha="center", **headings)
    axes.text(0.99, -0.85, "slower", color=BEHIND, ha="right", va="center")
    axes.text(1.01, -0.85, "faster", color=AHEAD, ha="left", va="center")
    axes.set_xticks([tick for tick in TICKS if low <= tick <= high])
    axes.minorticks_off()
    axes.set_xlim(low, high)
    axes.set_ylim(len(suites) - 0.4, -1.3)
    axes.set_yticks(range(len(suites)), [suite.title for suite in suites])
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)


def draw(pyplot: Any, benchmarks: dict[str, list[Suite]], path: Path) -> None:
    # Text stays text, and the same figures give the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "flashkiln", "font.size": 10})
    heights = [len(suites) + 1 for suites in benchmarks.values()]
    size = 9, 0.9 + 0.38 * sum(heights)
    figure, panels = pyplot.subplots(
        len(heights), figsize=size, height_ratios=heights, layout="constrained", squeeze=False
    )
    ratios = [1, *(ratio for suites in benchmarks.values() for suite in suites for ratio in suite.ratios)]
    span = max(ratios) / min(ratios) * 1.1
    limits = min(min(ratios) / span**0.03, span**-0.13), max(max(ratios) * span**0.03, span**0.13)  # the words fit
    for axes, (title, suites) in zip(panels[:, 0], benchmarks.items(), strict=True):
        draw_benchmark(axes, title, suites, limits)
    panels[-1, 0].set_xlabel("A dot is one shape; a bar is the geometric mean")
    figure.suptitle("Speed on an H100, against the fastest peer on each shape")
    unstamped = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
    figure.savefig(path, bbox_inches="tight", pad_inches=0.2, metadata=unstamped)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    files: dict[str, Any] = {"type": Path, "nargs": "+", "metavar": "JSON"}
    parser.add_argument("--scoreboard", **files, help="from scoreboard.py; default: the tables of docs/performance.md")
    parser.add_argument("--workloads", **files, help="from workloads.py, listed or drawn; default: leave them out")
    parser.add_argument("-o", "--output", type=Path, default=DOCS / "scoreboard.svg")
    args = parser.parse_args()
    try:
        pyplot = importlib.import_module("matplotlib.pyplot")
    except ImportError:
        sys.exit("the chart needs matplotlib: pip install matplotlib")
    scoreboard = read_results(args.scoreboard, TITLES) if args.scoreboard else read_suites(DOCS / "performance.md")
    benchmarks = {"The usual benchmarks": scoreboard}
    if args.workloads:
        benchmarks["Engines and models"] = read_results(args.workloads, WORKLOAD_TITLES)
    draw(pyplot, benchmarks, args.output)


if __name__ == "__main__":
    main()
