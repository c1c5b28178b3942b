"""Adds a caller's mask_mod and score_mod to a call's options and extras."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ._options import Captured, Extras, Options
from ._trace import Graph, TracingMode

Function = Callable[..., Any]


def _result_of(function: Function, arguments: list[Any]) -> Any:
    if not is_compiling():
        return function(*arguments)
    with TracingMode():
        return function(*arguments)


def with_functions(
    q: Tensor, options: Options, extras: Extras, mask_mod: Function | None, score_mod: Function | None
) -> tuple[Options, Extras]:
    """Trace the functions. That is done on every call, since what they capture may have changed."""
    if mask_mod is None and score_mod is None:
        return options, extras
    graph, results = Graph(q.device), []
    score, *indices = [graph.add(argument) for argument in "sbhqk"]
    for role, function, arguments in (("score", score_mod, [score, *indices]), ("mask", mask_mod, indices)):
        if function is not None and not callable(function):
            raise TypeError(f"flashkiln: {role}_mod is a {type(function).__name__}; it must be a function")
        if function is not None:
            results.append(f"{role} {graph.node_of(_result_of(function, arguments))}")
        if role == "score":  # a tensor that only the mask reads has no gradient
            results += [f"learn t{i}" for i, x in enumerate(graph.tensors) if x.requires_grad]
    options = options._replace(functions="; ".join(graph.statements + results))
    return options, extras._replace(captured=Captured(tuple(graph.tensors), tuple(graph.numbers)))
