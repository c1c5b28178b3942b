"""Times contenders against each other, by the method that scoreboard.py states."""

from __future__ import annotations

import math
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from cases import Case
from contenders import Attention
from torch import Tensor


@dataclass(frozen=True)
class Method:
    name: str
    rounds: int
    rest_ms: float
    warm_ms: float
    timed_ms: float


RESTED = Method("rested", rounds=5, rest_ms=50, warm_ms=0, timed_ms=4)
SUSTAINED = Method("sustained", rounds=3, rest_ms=0, warm_ms=400, timed_ms=200)


def prepare_gpu() -> str:
    """Make a side stream of the GPU current, as capture needs, and describe the set-up."""
    warnings.simplefilter("ignore")
    torch.set_default_device("cuda")
    torch.cuda.set_stream(torch.cuda.Stream())
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def step(attend: Attention, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    out = attend(*tensors[:3])
    if len(tensors) == 3:
        return (out,)
    return (out.detach(), *torch.autograd.grad(out, tensors[:3], tensors[3]))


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
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    for name, call in calls.items():
        call()
        with torch.cuda.graph(graphs[name], stream=torch.cuda.current_stream()):
            call()
    return take_turns(graphs, RESTED)


def worst_row_error(got: Tensor, expected: Tensor) -> float:
    sizes = expected.float().norm(dim=-1)
    errors = (got.float() - expected.float()).norm(dim=-1) / sizes.clamp(min=sizes.median())
    return float(errors.nan_to_num(math.inf).max())


def measure(
    case: Case, inputs: list[list[Tensor]], contenders: dict[str, Attention], method: Method
) -> dict[str, float]:
    """Return the microseconds a call of each contender that runs and is right."""
    graphs, results = {}, {}
    for name, attend in contenders.items():
        try:
            for tensors in inputs:
                step(attend, tensors)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                for tensors in inputs:
                    results[name] = step(attend, tensors)
            replay_ms(graph, 1)
            graphs[name] = graph
        except Exception as error:  # a contender that cannot do a case loses only that case
            print(f"  {name}: {type(error).__name__}: {str(error)[:100]}")

    times, micros = take_turns(graphs, method), {}
    for name, graph in graphs.items():  # the first is one of PyTorch's backends
        for result in results[name]:
            result.fill_(math.nan)
        graph.replay()
        worst = max(map(worst_row_error, results[name], results[next(iter(graphs))]))
        if worst < (0.25 if case.dtype == "e4m3" else 0.05):
            micros[name] = times[name] / len(inputs)
        else:
            print(f"  {name}: wrong result: a row is off by {worst:.0%}")
    return micros
