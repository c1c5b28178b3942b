"""What benchmarks/workloads.py does without a GPU: its cases, its roof, its check, and what it compiles ahead."""

import dataclasses
import json
import math
import sys
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, ROOT, needs_full, plain_attention

from flashkiln import _call, _kernels
from flashkiln import _library as c

BENCHMARKS = ROOT / "benchmarks"
sys.path.append(str(BENCHMARKS))

import chart  # noqa: E402
import workloads  # noqa: E402
from engine_step import EngineStep  # noqa: E402
from timing import step  # noqa: E402
from workload_cases import Workload, draw_workloads, read_workloads  # noqa: E402
from workload_contenders import flashkiln_call, kinds_of, uncached_contenders  # noqa: E402

LISTED, DRAWN = read_workloads(BENCHMARKS / "workloads.csv"), draw_workloads(1, 80)


def test_the_recorded_times_are_for_the_listed_cases_and_those_of_seed_1():
    record = json.loads((BENCHMARKS / "workloads.peers.json").read_text())
    has_peer = [case for case in LISTED + DRAWN if (case.cached or case.dim <= 256) and not case.has("rows")]
    assert record.keys() == {case.shape for case in has_peer}
    assert all(case.roof_micros() < min(record[case.shape].values()) for case in has_peer)


def test_the_listed_cases_parse():
    assert {case.suite for case in LISTED} == {"serve", "latent", "dense", "train"}
    assert all(case.heads % case.kv_heads == 0 for case in LISTED)
    assert all(len(set(case.lengths)) == 1 for case in LISTED if not case.cached)
    assert all(0 < queries <= keys for case in LISTED if case.causal for queries, keys in case.lengths)
    mixed = Workload("serve", "", "3*1x100..10000+2*7x50", 8, 8, 64, "")
    assert sorted(mixed.lengths) == [(1, 100), (1, 1000), (1, 10000), (7, 50), (7, 50)]


@pytest.mark.parametrize(
    ("fields", "micros"),
    [
        # These are bound by the bytes of K, V, Q and O.
        (("serve", "256*1x256", 32, 8, 128, ""), (256 * 256 * 8 * 512 + 256 * 32 * 512) / 3150e3),
        (("serve", "64*1x8192", 64, 4, 128, "e4m3"), (64 * 8192 * 4 * 256 + 64 * 64 * 512) / 3150e3),
        (("serve", "256*2x2048", 64, 8, 64, "window128"), (256 * 129 * 8 * 256 + 512 * 64 * 256) / 3150e3),
        (("latent", "128*1x4096", 16, 1, 576, "page64"), (128 * 4096 * 1152 + 128 * 16 * 2176) / 3150e3),
        # These are bound by the products.
        (("serve", "1*2048x8192", 32, 8, 128, ""), 32 * (2048 * 6144 + 2048 * 2049 / 2) * 512 / 850e6),
        (("serve", "1*8192x8192", 32, 8, 128, "window4096"), 32 * (4096 * 4097 / 2 + 4096 * 4096) * 512 / 850e6),
        (("latent", "1024*1x2048", 128, 1, 576, "page1 chosen"), 1024 * 2048 * 128 * 2176 / 850e6),
        (("train", "1*4096x4096", 8, 1, 128, "causal"), 3.5 * 8 * (4096 * 4097 / 2) * 512 / 850e6),
        # This is bound by the softmax.
        (("dense", "2*4096x1024", 8, 8, 64, ""), 2 * 8 * 4096 * 1024 / 2.7e6),
    ],
)
def test_the_roof(fields, micros):
    assert Workload(fields[0], "", *fields[1:]).roof_micros() == pytest.approx(4 + micros)


def test_the_check_of_a_step_passes_attention_and_fails_a_wrong_row():
    given = EngineStep(Workload("serve", "", "2*1x20..40+1*12x30", 4, 2, 16, "page4"))
    parts = []
    for q, pages, keys in zip(given.q.split(given.queries), given.table.long(), given.keys, strict=True):
        k, v = (pool[pages].flatten(0, 1)[None, :keys].float() for pool in (given.k, given.v))
        parts.append(plain_attention(q[None].float(), k, v, keys - len(q))[0][0])
    out = torch.cat(parts)
    assert given.error(out) < 1e-5
    out[0, 3] = 0
    assert given.error(out) > 0.25
    out[0, 3] = math.nan
    assert given.error(out) > 1e30


@needs_full
@pytest.mark.parametrize("option", ["chosen", "rows"])
def test_a_sparse_step_agrees_with_its_check(option):
    with torch.device(DEVICE):
        given = EngineStep(Workload("latent", "", "3*1x20", 4, 1, 576, f"page1 {option}"))
        assert given.error(flashkiln_call(given)()) < 0.02


def kind(problem):
    """The fields of an fk_problem that decide which kernels are compiled."""
    others = {"size", "heads", "kv_heads", "batch", "q_len", "kv_len", "exact_sizes"}
    return {name: getattr(problem, name) for name, _ in c.Problem._fields_ if name not in others}


def test_the_kinds_compiled_ahead_are_those_that_the_calls_plan(monkeypatch):
    planned = []

    def plan(problem):
        planned.append(kind(problem))
        return SimpleNamespace(handle=None, workspace_bytes=0, state_bytes=0)

    monkeypatch.setattr(c, "Plan", plan)
    monkeypatch.setattr(_call, "_run", lambda *_: 0)
    for full_size in LISTED + DRAWN:
        case = dataclasses.replace(
            full_size, sequences="2*1x3" if full_size.is_sparse else "2*3x3", heads=2, kv_heads=1
        )
        monkeypatch.setattr(_call, "_prepared", {})
        monkeypatch.setattr(_call, "repeats", {})
        planned.clear()
        with torch.device(DEVICE):
            if case.cached:
                flashkiln_call(EngineStep(case))()
            else:
                learns = case.suite == "train"
                tensors = torch.zeros(4 if learns else 3, 2, 3, 1, case.dim, dtype=torch.bfloat16)
                step(uncached_contenders(case)["flashkiln"], [x.clone().requires_grad_(learns) for x in tensors])
        assert planned == [kind(_kernels._to_c(problem)[0]) for problem in kinds_of(full_size)], full_size


ROWS = [
    {"suite": "serve", "case": "a", "ratio": 4.0, "roof": 0.8},
    {"suite": "serve", "case": "b", "ratio": None, "roof": 0.2},
    {"suite": "dense", "case": "c", "ratio": 0.5, "roof": 0.4},
    {"suite": "train", "case": "d", "ratio": 4.0, "roof": 0.1},
]


def test_the_summary_counts_a_case_without_a_peer_only_for_the_roof(capsys):
    workloads.report(ROWS)
    lines = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert lines["all"].startswith("geometric mean 2.000x, worst 0.500x, 3 cases;")
    assert lines["serve and dense"].endswith("geometric mean 40.0%, arithmetic mean 46.7%, worst 20.0%, 3 cases")


def test_the_chart_makes_one_suite_of_the_drawn_cases(tmp_path):
    for name, draw in (("listed", None), ("drawn", [1, 4])):
        (tmp_path / name).write_text(json.dumps({"draw": draw, "rows": ROWS}))
    suites = chart.read_results([tmp_path / "drawn", tmp_path / "listed"], chart.WORKLOAD_TITLES)
    assert [suite.mean for suite in suites] == ["4.000x", "0.500x", "4.000x", "2.000x"]
    assert (suites[-1].worst, len(suites[-1].ratios)) == ("0.500x", 3)
