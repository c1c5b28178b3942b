"""Adds a caller's mask_mod and score_mod to a call's options and extras."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._closures import EagerWatch, Unstable, fingerprint
from ._options import Captured, Extras, Options
from ._trace import Graph, TracingMode

Function = Callable[..., Any]


class TracedFunctions(NamedTuple):
    """A call's functions, as the text of their graph and its inputs."""

    text: str
    captured: Captured


class _Trace(NamedTuple):
    text: str
    places: list[int]  # of each of the graph's tensors, among those of the functions' fingerprint
    numbers: tuple[float, ...]


# For each pair of functions' code: their latest fingerprint, and its trace. That is None until the fingerprint comes a
# second time, and False if the functions must be traced on every call.
_latest: dict[tuple[Any, Any], tuple[Any, _Trace | Literal[False] | None]] = {}
_MOST_KEPT = 256


def _result_of(function: Function, arguments: list[Any]) -> Any:
    if not is_compiling():
        return function(*arguments)
    with TracingMode():
        return function(*arguments)


def _trace(device: torch.device, mask_mod: Function | None, score_mod: Function | None) -> TracedFunctions:
    graph, results = Graph(device), []
    score, *indices = [graph.add(argument) for argument in "sbhqk"]
    for role, function, arguments in (("score", score_mod, [score, *indices]), ("mask", mask_mod, indices)):
        if function is not None and not callable(function):
            raise TypeError(f"flashkiln: {role}_mod is a {type(function).__name__}; it must be a function")
        if function is not None:
            results.append(f"{role} {graph.node_of(_result_of(function, arguments))}")
        if role == "score":  # a tensor that only the mask reads has no gradient
            results += [f"learn t{i}" for i, x in enumerate(graph.tensors) if x.requires_grad]
    return TracedFunctions("; ".join(graph.statements + results), Captured(tuple(graph.tensors), tuple(graph.numbers)))


def _trace_or_recall(device: torch.device, *functions: Any) -> TracedFunctions:
    """Tracing takes as long as the rest of a call, so functions that have not changed are not traced again."""
    tensors: list[Tensor] = []
    try:
        found = device, fingerprint(functions[0], tensors), fingerprint(functions[1], tensors)
    except (Unstable, ValueError):  # a closure's cell may be empty
        return _trace(device, *functions)
    codes = getattr(functions[0], "__code__", None), getattr(functions[1], "__code__", None)
    before, trace = _latest.get(codes, (None, None))
    if before != found:
        if len(_latest) >= _MOST_KEPT:
            _latest.clear()
        _latest[codes] = found, None
    elif trace:
        return TracedFunctions(trace.text, Captured(tuple([tensors[i] for i in trace.places]), trace.numbers))
    elif trace is None:
        with EagerWatch() as watch:
            text, captured = _trace(device, *functions)
        places = {id(x): i for i, x in enumerate(tensors)}
        # A tensor on the host has become a number, and one that is not among `tensors` was computed.
        is_pure = all(x.device == device for x in tensors) and all(id(x) in places for x in captured.tensors)
        keeps = is_pure and not watch.saw_eager
        _latest[codes] = found, keeps and _Trace(text, [places[id(x)] for x in captured.tensors], captured.numbers)
        return TracedFunctions(text, captured)
    return _trace(device, *functions)


def trace_functions(q: Tensor, mask_mod: Function | None, score_mod: Function | None) -> TracedFunctions | None:
    if mask_mod is None and score_mod is None:
        return None
    return (_trace if is_compiling() else _trace_or_recall)(q.device, mask_mod, score_mod)


def with_functions(options: Options, extras: Extras, traced: TracedFunctions | None) -> tuple[Options, Extras]:
    if traced is None:
        return options, extras
    return options._replace(functions=traced.text), extras._replace(captured=traced.captured)
