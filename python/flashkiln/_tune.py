"""Tunes an application's problems from inside it. The search is that of `flashkiln tune`, in a child process."""

import math
import operator
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from . import _library as c
from ._command import run_for_json
from ._kernels import Problem, _to_c, load_tuning

_DTYPES = "same", "fp16", "bf16", "fp32", "e4m3", "e5m2", "mxfp8", "nvfp4", "int8", "int4"
# A table gives these fields by name, and the others as numbers.
_VALUE_NAMES = {
    "pass_": ("forward", "backward", "decode"),
    "mask": ("none", "causal", "window", "custom", "custom_causal"),
    "diagonal": tuple(c.DIAGONALS),
    **dict.fromkeys(("dtype", "out_dtype", "k_dtype", "v_dtype", "precision", "v_precision"), _DTYPES),
}
_COLUMNS = [name for name, *_ in c.Problem._fields_ if name not in ("size", "variant", "device")]


class Tuned(NamedTuple):
    """The result of `tune` for one problem."""

    problem: str  # such as "bf16, head size 128/128, mask causal, batch 2, 3000 queries, 3000 keys, heads 16/16"
    variant: str  # the name of the fastest kernel
    gain: float | None  # the default variant's time divided by the winner's, or None if the default was not timed
    finished: bool  # false if the budget ended this problem's search early


def _size(problem: Problem, name: str) -> int:
    size = problem.heads if name == "kv_heads" and problem.kv_heads is None else getattr(problem, name)
    if size is None or not 0 < operator.index(size) < 2**63:
        raise ValueError(f"flashkiln: {name} is {size}; tune needs a positive batch, heads, q_len and kv_len")
    return operator.index(size)


def _to_tune(problem: Problem) -> c.Problem:
    """Return the problem with its sizes, and as a decode problem if a call would run a decode kernel alone."""
    if problem.variant or problem.tile or problem.warps:
        raise ValueError("flashkiln: a problem that forces its variant, tile or warps leaves nothing to tune")
    if problem.diagonal not in c.DIAGONALS:
        raise ValueError(f"flashkiln: diagonal is {problem.diagonal!r}; it must be 'top_left' or 'bottom_right'")
    sized = _to_c(problem)[0]
    for name in ("batch", "heads", "kv_heads", "q_len", "kv_len"):
        setattr(sized, name, _size(problem, name))
    sized.diagonal, sized.deterministic = c.DIAGONALS[problem.diagonal], problem.deterministic
    if c.Plan(sized).variant.startswith("dec-"):
        sized.pass_ = c.DECODE
    return sized


def _table(problems: list[c.Problem]) -> str:
    def cell(problem: c.Problem, column: str) -> str:
        value = getattr(problem, column)
        return _VALUE_NAMES[column][value] if column in _VALUE_NAMES else str(value)

    rows = [[name.rstrip("_") for name in _COLUMNS], *([cell(p, name) for name in _COLUMNS] for p in problems)]
    return "".join("\t".join(row) + "\n" for row in rows)


def _tune_on(device: int, problems: list[c.Problem], flags: list[object]) -> list[Tuned]:
    if c.DEVICE_TYPE == "cuda":
        torch.cuda.synchronize(device)  # so that this process's queued work does not disturb the times
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "problems.tsv")
        path.write_text(_table(problems))
        report = run_for_json("tune", path, "--device", device, *flags, quiet=True)
    for line in report["warnings"]:
        c.logger.info("%s", line)
    if "output" in report:  # the winners count even if another problem failed
        load_tuning(report["output"])
        c.check(c.library.fk_jit_precompile(c.runtime, (c.Problem * len(problems))(*problems), len(problems)))
    results = report.get("results", [])
    if "error" in report:
        reasons = "".join(f"; {result['problem']}: {result['error']}" for result in results if "error" in result)
        raise RuntimeError(f"flashkiln: {report['error']}{reasons}")
    if not report["finished"]:
        c.logger.warning("the budget ended the search early; the same call of tune goes on from there")
    return [Tuned(result["problem"], result["winner"], result.get("gain"), result["finished"]) for result in results]


def tune(
    problems: Iterable[Problem], *, output: str | os.PathLike[str] | None = None, budget: float | None = None
) -> list[Tuned]:
    """Find each problem's fastest kernel on its GPU, and use it from now on, in this process and in later ones.

    Each problem needs `batch`, `heads`, `q_len` and `kv_len`. The candidates are checked and timed in a child process,
    on tensors of its own, so one that faults or hangs cannot harm this process. Measurements are kept in the disk
    cache, which makes tuning the same problems again quick.

    Args:
        output: the tuning table to add the winners to. By default it is the one that new processes read.
        budget: the seconds that the search may take on each GPU. The default is 50 for each problem.

    Returns:
        A result for each distinct problem that the budget reached, in the order of the table's rows.
    """
    if budget is not None and not 0 < budget < 1e9:
        raise ValueError(f"flashkiln: budget is {budget}; it must be a positive number of seconds")
    flags: list[object] = [] if budget is None else ["--budget", math.ceil(budget)]
    flags += [] if output is None else ["--output", os.fspath(output)]
    sized = [_to_tune(problem) for problem in problems]
    devices = sorted({problem.device for problem in sized})
    return [result for i in devices for result in _tune_on(i, [p for p in sized if p.device == i], flags)]
