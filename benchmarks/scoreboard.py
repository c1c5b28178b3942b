"""Time flashkiln beside every attention peer that imports here, in one process on one GPU.

Method: random inputs, rotated through copies that together exceed the L2 cache; each contender
captured in a CUDA graph; contenders take turns; the median round counts. An H100 is limited by
power, so contenders timed back to back slow each other by up to 15%. Each round therefore starts
from a known state: after a 50 ms rest (repeats within 0.5%), or with --sustained after 400 ms of
its own work (within 2%).

After timing, each graph is replayed into poisoned outputs, and every row is compared with a peer's;
a wrong or missing result scores zero. A ratio is the fastest peer's time over flashkiln's: above 1
is ahead. Where FlashAttention 3 is not installed, on a Hopper GPU, it counts as "fa3*": its recorded
ratio to PyTorch's fastest backend (cases.fa3.json), times that backend's time in this run.
"""

from __future__ import annotations

import argparse
import importlib
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from cases import make_inputs, read_cases
from contenders import FA3, OURS, contenders_for, installed_fa3, with_peer_alone
from timing import RESTED, SUSTAINED, measure, prepare_gpu

FA3_NAMES = ("fa3", "fa3*")


def fastest(micros: dict[str, float], *left_out: str) -> float:
    return min((taken for name, taken in micros.items() if name not in left_out), default=0.0)


def ratio(micros: dict[str, float], *left_out: str) -> float:
    return fastest(micros, OURS, *left_out) / micros.get(OURS, math.inf)


def geometric_mean(values: list[float]) -> float:
    return statistics.geometric_mean(values) if min(values) > 0 else 0.0


def summarise(ratios: list[float]) -> str:
    return f"geometric mean {geometric_mean(ratios):.3f}x, worst {min(ratios):.3f}x"


def report(rows: list[dict[str, Any]]) -> None:
    """Cases that have no record of FlashAttention 3 compare only with a suite's figures without it."""
    for suite in dict.fromkeys(row["suite"] for row in rows):
        times = [row["micros"] for row in rows if row["suite"] == suite]
        line = f"{suite}: {summarise([ratio(micros) for micros in times])}, {len(times)} cases"
        if any(name in micros for micros in times for name in FA3_NAMES):
            print(f"{line}; without FlashAttention 3, {summarise([ratio(micros, *FA3_NAMES) for micros in times])}")
        else:
            print(f"{line}; FlashAttention 3 is not among the peers")


def make_parser(description: str | None, cases: Path) -> argparse.ArgumentParser:
    """Return a parser of the options that workloads.py has too."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", type=Path, default=cases)
    parser.add_argument("--suite", default="", help="comma-separated; default: all")
    parser.add_argument("--match", default="", help="only cases whose name holds this text")
    parser.add_argument("--peer", help="compare with this peer alone, such as fa2; skips cases that it lacks")
    parser.add_argument("--json", type=Path, help="write every time here")
    return parser


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__, Path(__file__).with_name("cases.csv"))
    parser.add_argument("--sustained", action="store_true", help="time at the power limit")
    parser.add_argument("--record", action="store_true", help="time the peers only, and store FA3's ratios")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    setup = prepare_gpu()
    ours = None if args.record else importlib.import_module(OURS)
    fa3 = importlib.import_module(FA3) if args.record else installed_fa3()
    method = SUSTAINED if args.sustained else RESTED
    record_path = args.cases.with_suffix(".fa3.json")
    record = json.loads(record_path.read_text()) if record_path.exists() else {}
    fa3_ratios = record.setdefault(method.name, {})
    use_record = not fa3 and not args.peer and torch.cuda.get_device_capability() == (9, 0)
    print(f"{setup}; {method.name}")

    rows: list[dict[str, Any]] = []
    for case in read_cases(args.cases):
        if (args.suite and case.suite not in args.suite.split(",")) or args.match not in case.name:
            continue
        torch.manual_seed(0)
        contenders = with_peer_alone(contenders_for(case, ours, fa3), args.peer)
        if not contenders:
            continue
        micros = measure(case, make_inputs(case), contenders, method)
        if args.record and "fa3" in micros:
            fa3_ratios[case.name] = round(micros["fa3"] / fastest(micros, "fa3"), 4)
            record_path.write_text(json.dumps(record, indent=1) + "\n")
        if use_record and case.name in fa3_ratios:
            micros["fa3*"] = fa3_ratios[case.name] * fastest(micros, OURS)
        cells = " | ".join(f"{name} {t:.1f}us {case.rate(t)}".strip() for name, t in micros.items())
        print(f"{case.name}: {cells}" + (f" => {ratio(micros):.2f}x" if ours else ""), flush=True)
        rows.append({"suite": case.suite, "case": case.name, "micros": micros, "ratio": ratio(micros)})
        if args.json:
            args.json.write_text(json.dumps({"setup": setup, "method": method.name, "rows": rows}, indent=1))
    if args.record:
        return 0
    report(rows)
    return int(not rows or any(row["ratio"] == 0 for row in rows))


if __name__ == "__main__":
    sys.exit(main())
