"""Times contenders against each other, by the method that scoreboard.py states."""

from __future__ import annotations

import argparse
import math
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from cases import Case
from contenders import Attention
from torch import Tensor

Result = TypeVar("Result")


@dataclass(frozen=True)
class Method:
    name: str
    rounds: int
    rest_ms: float
    warm_ms: float
    timed_ms: float


RESTED = Method("rested", rounds=5, rest_ms=50, warm_ms=0, timed_ms=4)
QUICK = Method("quick", rounds=3, rest_ms=30, warm_ms=0, timed_ms=3)
SUSTAINED = Method("sustained", rounds=3, rest_ms=0, warm_ms=400, timed_ms=200)


def prepare_gpu() -> str:
    """Make a side stream of the GPU current, as capture needs, and describe the set-up."""
    warnings.simplefilter("ignore")
    torch.set_default_device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def run_parts(description: str | None, parts: Mapping[str, Callable[[], None]]) -> None:
    """Run a benchmark's parts, or the one that --only names."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(prepare_gpu())
    for name in [only] if only else parts:
        torch.manual_seed(0)
        print(f"{name}:")
        parts[name]()


def step(attend: Attention, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    out = attend(*tensors[:3])
    if len(tensors) == 3:
        return (out,)
    return (out.detach(), *torch.autograd.grad(out, tensors[:3], tensors[3]))


def capture(calls: Sequence[Callable[[], Result]]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Make the calls eagerly, and then again in one graph. Return the graph, and where its last call's result goes."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for call in calls:
            result = call()
    return graph, result


def replay_ms(graph: torch.cuda.CUDAGraph, times: int, warm: int = 0) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(1 + warm):  # one at least, so that the first launch's latency is not timed
        graph.replay()
    start.record()
    for _ in range(times):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / times


def take_turns(graphs: dict[str, torch.cuda.CUDAGraph], method: Method) -> dict[str, float]:
    """Return the microseconds of each graph's median round."""
    once = {name: replay_ms(graph, 1) for name, graph in graphs.items()}
    rounds: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(method.rounds):
        for name, graph in graphs.items():
            time.sleep(method.rest_ms / 1e3)
            taken = replay_ms(graph, math.ceil(method.timed_ms / once[name]), int(method.warm_ms / once[name]))
            rounds[name].append(taken * 1e3)
    return {name: statistics.median(times) for name, times in rounds.items()}


def time_calls(**calls: Callable[[], object]) -> dict[str, float]:
    """For calls whose results are not to be compared."""
    return take_turns({name: capture([call])[0] for name, call in calls.items()}, RESTED)


def worst_row_error(got: Tensor, expected: Tensor) -> float:
    sizes = expected.float().norm(dim=-1)
    errors = (got.float() - expected.float()).norm(dim=-1) / sizes.clamp(min=sizes.median())
    return float(errors.nan_to_num(math.inf).max())


def is_right(name: str, row_error: float, in_fp8: bool) -> bool:
    """Judge a contender by its worst row, and say so if it is wrong."""
    if row_error < (0.25 if in_fp8 else 0.05):
        return True
    print(f"  {name}: wrong result: a row is off by {row_error:.0%}", flush=True)
    return False


def report_failure(name: str, error: Exception) -> None:
    print(f"  {name}: {type(error).__name__}: {str(error)[:300]}", flush=True)


def measure(
    case: Case, inputs: list[list[Tensor]], contenders: dict[str, Attention], method: Method
) -> dict[str, float]:
    """Return the microseconds a call of each contender that runs and is right."""
    graphs, results = {}, {}
    for name, attend in contenders.items():
        try:
            graph, results[name] = capture([partial(step, attend, tensors) for tensors in inputs])
            replay_ms(graph, 1)
            graphs[name] = graph
        except Exception as error:  # a contender that cannot do a case loses only that case
            report_failure(name, error)

    times, micros = take_turns(graphs, method), {}
    for name, graph in graphs.items():  # the first is one of PyTorch's backends
        for result in results[name]:
            result.fill_(math.nan)
        graph.replay()
        worst = max(map(worst_row_error, results[name], results[next(iter(graphs))]))
        if is_right(name, worst, in_fp8=case.dtype == "e4m3"):
            micros[name] = times[name] / len(inputs)
    return micros
