"""Tells whether functions would trace as they did before, by a fingerprint of all that they can read.

Only plain functions have a fingerprint, and only if they reach nothing but numbers, tensors, tuples, the modules torch
and math, and other such functions. Anything else might change unseen.
"""

import math
from dis import opmap
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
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


def fingerprint(x: Any, tensors: list[Tensor], depth: int = 0) -> Any:
    """Return a value that stands for x. A tensor is added to `tensors`, and its elements do not count."""
    kind = type(x)
    if kind is FunctionType and not x.__dict__ and depth < _DEEPEST:
        scope = x.__globals__
        reached = [scope[name] for name in _names_in(x.__code__) if name in scope]
        reached += [cell.cell_contents for cell in x.__closure__ or ()]
        if x.__defaults__ or x.__kwdefaults__:
            reached += (*(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values())
        return x.__code__, [fingerprint(y, tensors, depth + 1) for y in reached]
    if kind is Tensor or kind is torch.nn.Parameter:
        tensors.append(x)
        first = len(tensors) > 1 and [y is x for y in tensors].index(True)
        return first, x.dtype, x.device, x.shape, x.requires_grad
    if kind in _PLAIN or (kind is ModuleType and x in _MODULES) or (kind is BuiltinFunctionType and x.__self__ is math):
        return kind, x
    if kind is float:
        return x.hex()  # 0.0 equals -0.0
    if kind is tuple:
        return [fingerprint(y, tensors, depth + 1) for y in x]
    raise Unstable


class EagerWatch(TorchFunctionMode):
    """Notices whether a function asks PyTorch for anything that its fingerprint lacks, such as a random number."""

    saw_eager = False

    def __torch_function__(self, func: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self.saw_eager |= func.__name__ not in _LOOKS_AT_SHAPE and not traced_among(args, kwargs or {})
        return func(*args, **kwargs or {})
