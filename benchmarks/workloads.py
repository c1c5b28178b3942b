"""Time flashkiln on the shapes that engines and models really bring, listed or drawn at random.

The method is the scoreboard's, with three rounds and rests of 30 ms. Each case gets two figures:
  ratio  The fastest peer's time over ours. PyTorch's backends run every case that has no cache, and
         FlashAttention 3 and FlashMLA run if they are installed. On an H100, a peer that is absent
         counts with its recorded time (workloads.peers.json), and is marked *. The listed cases and
         those of --draw 1 80 have such records.
  roof   Our share of what an H100 has been seen to do; see workload_cases.py. It needs no peer, so
         it can judge the cases of any seed.
A wrong or missing result scores zero.

The suites `serve` and `latent` call as an engine does: with packed queries, a shuffled paged cache,
a causal mask from the bottom right, and no hint about the lengths. `dense` and `train` have no cache.

A case's sequences are terms joined by +. Each is COUNT*QUERIESxKEYS, and keys written as LOW..HIGH
are spread geometrically. The options are causal, windowN, sinks, pageN (16 by default), e4m3 (the
cache's dtype), chosen (each sequence's keys are picked from one small pool, by `indices`) and rows (they
are picked from a context of 16 times as many, which two queries share, in DeepSeek V3.2's FP8 rows).
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from cases import make_inputs
from contenders import OURS, with_peer_alone
from engine_step import make_steps
from scoreboard import fastest, geometric_mean, make_parser, summarise
from timing import QUICK, capture, is_right, measure, prepare_gpu, replay_ms, report_failure, take_turns
from workload_cases import Workload, draw_workloads, read_workloads
from workload_contenders import Engine, cached_contenders, kinds_of, uncached_contenders

import flashkiln


def measure_cached(case: Workload, contenders: dict[str, Engine]) -> dict[str, float]:
    """Return the microseconds a call of each contender that runs and agrees with FP32."""
    steps = make_steps(case)
    graphs, kept = {}, []
    for name, prepare in contenders.items():
        try:
            calls = [prepare(step) for step in steps]
            graph, out = capture(calls)
            out.fill_(math.nan)
            replay_ms(graph, 1)
            # The peers multiply an FP8 cache in FP8, and flashkiln is held to 16 bits.
            if is_right(name, steps[-1].error(out), in_fp8=case.has("e4m3") and name != OURS):
                graphs[name] = graph
                kept.append((calls, out))  # the graph uses their tensors
        except Exception as error:  # a contender that cannot do a case loses only that case
            report_failure(name, error)
    return {name: taken / len(steps) for name, taken in take_turns(graphs, QUICK).items()}


def contenders_of(case: Workload, peer: str | None) -> dict[str, Any]:
    found: dict[str, Any] = cached_contenders(case) if case.cached else uncached_contenders(case)
    return with_peer_alone(found, peer)


def measure_case(case: Workload, peer: str | None) -> dict[str, float]:
    torch.manual_seed(0)
    if case.cached:
        return measure_cached(case, contenders_of(case, peer))
    dense = case.as_scoreboard_case()
    return measure(dense, make_inputs(dense), contenders_of(case, peer), QUICK)


def compile_kinds(cases: list[Workload]) -> None:
    """Compile on every core at once what the cases would otherwise compile one after another."""
    start = time.perf_counter()
    kinds = list(dict.fromkeys(kind for case in cases for kind in kinds_of(case)))
    try:
        flashkiln.precompile(kinds)
    except (NotImplementedError, RuntimeError) as error:
        report_failure("compiling ahead", error)  # each case now compiles its own kinds, or fails alone
    else:
        print(f"{len(kinds)} kinds were ready in {time.perf_counter() - start:.1f} s", flush=True)


def summary(title: str, rows: list[dict[str, Any]]) -> str:
    ratios, shares = [row["ratio"] for row in rows if row["ratio"] is not None], [row["roof"] for row in rows]
    against_peers = f"{summarise(ratios)}, {len(ratios)} cases" if ratios else "no peer"
    means = f"geometric mean {geometric_mean(shares):.1%}, arithmetic mean {statistics.fmean(shares):.1%}"
    return f"{title}: {against_peers}; of the roof, {means}, worst {min(shares):.1%}, {len(shares)} cases"


def report(rows: list[dict[str, Any]]) -> None:
    suites = list(dict.fromkeys(row["suite"] for row in rows))
    groups = {suite: [suite] for suite in suites} | {"serve and dense": ["serve", "dense"], "all": suites}
    for title, members in groups.items():
        if chosen := [row for row in rows if row["suite"] in members]:
            print(summary(title, chosen))


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__, Path(__file__).with_name("workloads.csv"))
    parser.add_argument("--draw", type=int, nargs=2, metavar=("SEED", "COUNT"), help="random cases, not the listed")
    return parser.parse_args()


def choose_cases(args: argparse.Namespace) -> list[Workload]:
    cases = draw_workloads(*args.draw) if args.draw else read_workloads(args.cases)
    cases = [case for case in cases if not args.suite or case.suite in args.suite.split(",")]
    return [case for case in cases if args.match in f"{case.shape} ({case.name})" and contenders_of(case, args.peer)]


def main() -> int:
    args = parse_arguments()
    cases = choose_cases(args)
    if not cases:
        sys.exit("no case fits --suite, --match and --peer")
    setup = prepare_gpu()
    record_path = args.cases.with_suffix(".peers.json")
    use_record = not args.peer and record_path.exists() and "H100" in torch.cuda.get_device_name()
    record = json.loads(record_path.read_text()) if use_record else {}
    print(f"{setup}; {QUICK.name}", flush=True)
    compile_kinds(cases)

    rows: list[dict[str, Any]] = []
    for case in cases:
        micros = measure_case(case, args.peer)
        micros |= {f"{name}*": taken for name, taken in record.get(case.shape, {}).items() if name not in micros}
        ours, peer = micros.get(OURS, math.inf), fastest(micros, OURS)
        ratio, share = peer / ours if peer else None, case.roof_micros() / ours
        cells = " | ".join(f"{name} {taken:.1f}us" for name, taken in micros.items())
        figures = ("" if ratio is None else f"{ratio:.2f}x, ") + f"{share:.0%} of the roof"
        figures += f", {case.flops() / ours / 1e6:.0f} TFLOP/s"
        print(f"{case.shape} ({case.name}): {cells} => {figures}", flush=True)
        rows.append({"suite": case.suite, "case": case.shape, "micros": micros, "ratio": ratio, "roof": share})
        if args.json:
            results = {"setup": setup, "method": QUICK.name, "draw": args.draw, "rows": rows}
            args.json.write_text(json.dumps(results, indent=1))
        torch.cuda.empty_cache()
    report(rows)
    return int(any(row["roof"] == 0 for row in rows))


if __name__ == "__main__":
    sys.exit(main())
