"""Tells whether functions would trace as they did before, by a fingerprint of all that they can read.

Only plain functions have a fingerprint, and only if they reach nothing but numbers, tensors, tuples, the modules torch
and math, and other such functions. Anything else might change unseen.
"""

import math
from collections.abc import Iterable
from dis import opmap
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from ._trace import traced_among

_PLAIN = {int, bool, str, type(None), torch.dtype, torch.device}
_MODULES = (torch, torch.nn.functional, math)
_LOOKS_AT_SHAPE = {"__get__", "__len__", "dim", "numel", "size"}
_DEEPEST = 12  # a function may reach itself


class Unstable(Exception):
    """A function reads something that has no fingerprint."""


@lru_cache(maxsize=256)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """Return the names that the code and its inner functions may look up among the globals."""
    if opmap["IMPORT_NAME"] in code.co_code[::2]:
        raise Unstable
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _names_in(x)]
    return (*code.co_names, *inner)


def _reached_by(function: FunctionType) -> list[Any]:
    scope, reached = function.__globals__, []
    for name in _names_in(function.__code__):
        if name in scope:
            reached.append(scope[name])
    for cell in function.__closure__ or ():
        reached.append(cell.cell_contents)
    if function.__defaults__ or function.__kwdefaults__:
        reached += (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return reached


def _first_place(x: Tensor, tensors: list[Tensor]) -> int:
    return [y is x for y in tensors].index(True)


def fingerprint(values: Iterable[Any], tensors: list[Tensor], depth: int = 0) -> list[Any]:
    """Return what stands for these values. A tensor is added to `tensors`, and its elements do not count.

    This runs in every call, so it has loops where comprehensions would take twice as long.
    """
    parts: list[Any] = []
    for x in values:
        kind = type(x)
        if kind is FunctionType and not x.__dict__ and depth < _DEEPEST:
            parts.append((x.__code__, fingerprint(_reached_by(x), tensors, depth + 1)))
        elif kind is Tensor or kind is Parameter:
            tensors.append(x)
            parts.append((len(tensors) > 1 and _first_place(x, tensors), x.dtype, x.device, x.shape, x.requires_grad))
        elif kind in _PLAIN or (kind is ModuleType and x in _MODULES):
            parts.append((kind, x))
        elif kind is BuiltinFunctionType and x.__self__ is math:
            parts.append(x)
        elif kind is float:
            parts.append(x.hex())  # 0.0 equals -0.0
        elif kind is tuple:
            parts.append(fingerprint(x, tensors, depth + 1))
        else:
            raise Unstable
    return parts


class EagerWatch(TorchFunctionMode):
    """Notices whether a function asks PyTorch for anything that its fingerprint lacks, such as a random number."""

    saw_eager = False

    def __torch_function__(self, func: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self.saw_eager |= func.__name__ not in _LOOKS_AT_SHAPE and not traced_among(args, kwargs or {})
        return func(*args, **kwargs or {})
