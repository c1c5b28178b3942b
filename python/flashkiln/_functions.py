"""Adds a caller's mask_mod and score_mod to a call's options and extras."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._bands import Band, band_of
from ._closures import EagerWatch, Unstable, fingerprint
from ._options import Captured, Extras, Options
from ._trace import Graph, TracingMode

Function = Callable[..., Any]

# Beside these keywords a mask stays a function: they set or bend the built-in band, refuse one, or name a kernel.
_NEAR_THE_BAND = frozenset(
    {"causal", "window", "mask", "positions", "tree", "indices", "alibi_slopes", "variant", "tile", "warps"}
)


class TracedFunctions(NamedTuple):
    """A call's functions, as the text of their graph and its inputs."""

    text: str | None
    captured: Captured
    band: Band | None = None  # the mask, where it is a band and so is left out of the graph


class _Trace(NamedTuple):
    text: str | None
    places: list[int]  # of each of the graph's tensors, among those of the functions' fingerprint
    numbers: tuple[float, ...]
    band: Band | None


# For each pair of functions' code: their latest fingerprint, and its trace. That is None until the fingerprint comes a
# second time, and False if the functions must be traced on every call.
_latest: dict[tuple[Any, Any], tuple[Any, _Trace | Literal[False] | None]] = {}
_MOST_KEPT = 256


def _result_of(function: Function, arguments: list[Any]) -> Any:
    if not is_compiling():
        return function(*arguments)
    with TracingMode():
        return function(*arguments)


def _node_of(graph: Graph, name: str, function: Function, arguments: list[Any]) -> int:
    if not callable(function):
        raise TypeError(f"flashkiln: {name} is a {type(function).__name__}; it must be a function")
    return graph.node_of(_result_of(function, arguments))


def _as_traced(graph: Graph, results: list[str]) -> TracedFunctions:
    text = "; ".join(graph.statements + results) if results else None
    return TracedFunctions(text, Captured(tuple(graph.tensors), tuple(graph.numbers)))


def _trace(
    device: torch.device, mask_mod: Function | None, score_mod: Function | None, finds_band: bool = False
) -> TracedFunctions:
    graph, results = Graph(device), []
    score, *indices = [graph.add(argument) for argument in "sbhqk"]
    if score_mod is not None:
        results.append(f"score {_node_of(graph, 'score_mod', score_mod, [score, *indices])}")
        # A tensor that only the mask reads has no gradient.
        results += [f"learn t{i}" for i, x in enumerate(graph.tensors) if x.requires_grad]
    unmasked = _as_traced(graph, results)
    if mask_mod is None:
        return unmasked
    mask = _node_of(graph, "mask_mod", mask_mod, indices)
    if finds_band and (band := band_of(graph, mask)) is not None:
        # Beside a score function, a band with no left side takes one kernel if its right side is 0, and else another.
        is_fixed = band.left is not None or score_mod is None or len(graph.numbers) == len(unmasked.captured.numbers)
        if is_fixed:  # a new number must compile nothing
            return TracedFunctions(unmasked.text, unmasked.captured, band)
    return _as_traced(graph, [*results, f"mask {mask}"])


def _trace_or_recall(device: torch.device, mask_mod: Any, score_mod: Any, finds_band: bool = False) -> TracedFunctions:
    """Tracing takes as long as the rest of a call, so functions that have not changed are not traced again."""
    tensors: list[Tensor] = []
    try:
        found = device, finds_band, fingerprint((mask_mod, score_mod), tensors)
    except (Unstable, ValueError):  # a closure's cell may be empty
        return _trace(device, mask_mod, score_mod, finds_band)
    codes = getattr(mask_mod, "__code__", None), getattr(score_mod, "__code__", None)
    before, trace = _latest.get(codes, (None, None))
    if before != found:
        if len(_latest) >= _MOST_KEPT:
            _latest.clear()
        _latest[codes] = found, None
    elif trace:
        read = tuple(map(tensors.__getitem__, trace.places))
        return TracedFunctions(trace.text, Captured(read, trace.numbers), trace.band)
    elif trace is None:
        with EagerWatch() as watch:
            traced = _trace(device, mask_mod, score_mod, finds_band)
        places, (read, numbers) = {id(x): i for i, x in enumerate(tensors)}, traced.captured
        # A tensor on the host has become a number, and one that is not among `tensors` was computed.
        is_pure = all(x.device == device for x in tensors) and all(id(x) in places for x in read)
        keeps = is_pure and not watch.saw_eager
        _latest[codes] = found, keeps and _Trace(traced.text, [places[id(x)] for x in read], numbers, traced.band)
        return traced
    return _trace(device, mask_mod, score_mod, finds_band)


def trace_functions(q: Tensor, given: Mapping[str, Any]) -> TracedFunctions | None:
    """Trace the mask_mod and the score_mod among a call's keywords, if it has either."""
    mask_mod, score_mod = given.get("mask_mod"), given.get("score_mod")
    if mask_mod is None and score_mod is None:
        return None
    finds_band = _NEAR_THE_BAND.isdisjoint(given)
    return (_trace if is_compiling() else _trace_or_recall)(q.device, mask_mod, score_mod, finds_band)


def with_functions(options: Options, extras: Extras, traced: TracedFunctions | None) -> tuple[Options, Extras]:
    if traced is not None and traced.band is not None:
        options = options._replace(left=traced.band.left, right=traced.band.right)
    if traced is None or traced.text is None:
        return options, extras
    return options._replace(functions=traced.text), extras._replace(captured=traced.captured)
