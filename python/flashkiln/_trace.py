"""Traces a mask_mod or score_mod, as people write them for FlexAttention, to the statements of a graph.

The function is called on `Traced` values, whose operators add statements. runtime/graph.h gives the operators their
types and meaning, so nothing here knows a value's type.
"""

import math
import struct
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._library import INPUT_AXES
from ._options import MAX_CAPTURED_TENSORS

MAX_NODES, _MAX_NUMBERS = 512, 48
_DTYPES = {
    **{torch.bool: "bool", torch.uint8: "uint8", torch.int32: "int32", torch.int64: "int64"},
    **{torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"},
}


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"flashkiln: cannot trace {what}")


def _float_bits(x: float) -> int:
    """Return the bits of the FP32 that is nearest to x."""
    overflows = abs(x) >= 2.0**128 - 2.0**103  # struct.pack would raise
    bits: int = struct.unpack("I", struct.pack("f", math.copysign(math.inf, x) if overflows else x))[0]
    return bits


class Graph:
    """The statements so far, and the tensors and numbers that they read."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.statements: list[str] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[float] = []

    def add(self, statement: str) -> "Traced":
        if len(self.statements) == MAX_NODES:
            _refuse(f"functions of over {MAX_NODES} operations")
        self.statements.append(statement)
        return Traced(self, len(self.statements) - 1)

    def node_of(self, x: Any, is_compiled_in: bool = False) -> int:
        """Return an operand's node. A number is an input, so that its next value compiles nothing."""
        if isinstance(x, Traced):
            return x.node if x.graph is self else _refuse("a value that was kept from an earlier call")
        if isinstance(x, bool):
            return self.add(f"bool {int(x)}").node
        if isinstance(x, Tensor):
            return self._only_element(x)
        if isinstance(x, Indexed):
            _refuse(f"a tensor of shape {tuple(x.tensor.shape)} with {len(x.indices)} indices; each axis needs one")
        is_int = hasattr(x, "__index__")
        if not (is_int or hasattr(x, "__float__")):
            _refuse(f"a {type(x).__name__} where a number is needed")
        if is_int and not -(2**31) <= x < 2**31:
            _refuse(f"{x}, since integers in a function have 32 bits")
        if is_compiled_in or len(self.numbers) == _MAX_NUMBERS:
            return self.add(f"int {int(x)}" if is_int else f"float {_float_bits(float(x))}").node
        self.numbers.append(x)
        return self.add(f"scalar n{len(self.numbers) - 1} {'int32' if is_int else 'fp32'}").node

    def _only_element(self, x: Tensor) -> int:
        if x.numel() != 1:
            _refuse(f"a tensor of shape {tuple(x.shape)} as a number; index it first")
        if x.device != self.device and x.device.type == "cpu":  # as in PyTorch, it may stay on the host
            x = x.to(self.device) if x.requires_grad else x.item()  # type: ignore[assignment]
        return self.load(x, (0,) * x.dim()).node if isinstance(x, Tensor) else self.node_of(x)

    def apply(self, op: str, *operands: Any) -> "Traced":
        for x in operands:
            op += f" {self.node_of(x)}"
        return self.add(op)

    def load(self, tensor: Tensor, indices: tuple[Any, ...]) -> Any:
        if len(indices) < tensor.dim():
            return Indexed(self, tensor, indices)
        if len(indices) > tensor.dim() or tensor.dim() > INPUT_AXES or not tensor.numel():
            _refuse(f"{len(indices)} indices of shape {tuple(tensor.shape)}; a tensor has 1 to 4 axes, none empty")
        if tensor.device != self.device:
            raise ValueError(f"flashkiln: a function reads a tensor on {tensor.device}, but q is on {self.device}")
        if tensor.dtype not in _DTYPES:
            tensor = tensor.to(torch.float32 if tensor.is_floating_point() else torch.int32)
        places = [i for i, known in enumerate(self.tensors) if known is tensor]
        if not places and len(self.tensors) == MAX_CAPTURED_TENSORS:
            _refuse(f"functions that read over {MAX_CAPTURED_TENSORS} tensors")
        if not places:
            self.tensors.append(tensor)
        return self.apply(f"load t{places[0] if places else len(self.tensors) - 1} {_DTYPES[tensor.dtype]}", *indices)


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


class Indexed:
    """A tensor with some of its indices, such as document[b]."""

    def __init__(self, graph: Graph, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.graph, self.tensor, self.indices = graph, tensor, indices

    def __getitem__(self, index: Any) -> Any:
        return self.graph.load(self.tensor, self.indices + _as_tuple(index))

    def __iter__(self) -> NoReturn:
        _refuse("a loop over a tensor that a traced value indexes")


# ---- PyTorch's functions. Each takes the graph, and then PyTorch's arguments.


def _by_constant(op: str) -> Callable[..., "Traced"]:
    """A divisor that is a number is compiled in, since dividing by it is then many times quicker."""
    return lambda g, a, b: g.add(f"{op} {g.node_of(a)} {g.node_of(b, True)}")


def _constant(g: Graph, number: float) -> "Traced":
    return Traced(g, g.node_of(number, True))


def _to(g: Graph, x: Any, *targets: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    for target in targets:
        dtype = target if isinstance(target, torch.dtype) else getattr(target, "dtype", dtype)
    if dtype in (torch.uint8, torch.int8, torch.int16):
        _refuse(f"a conversion to {dtype}, since integers in a function have 32 bits")
    op = "to_bool" if dtype == torch.bool else "to_float" if dtype and dtype.is_floating_point else "to_int"
    return x if dtype is None else g.apply(op, x)


def _divide(g: Graph, a: Any, b: Any, *, rounding_mode: str | None = None) -> "Traced":
    if rounding_mode == "trunc":
        _refuse("div with rounding_mode='trunc'")
    return _by_constant("floor_div")(g, a, b) if rounding_mode == "floor" else g.apply("div", a, b)


def _power(g: Graph, base: Any, exponent: Any) -> Any:
    if type(exponent) is not int or not 1 <= exponent <= 8:
        return g.apply("pow", base, exponent)
    return base if exponent == 1 else g.apply("mul", _power(g, base, exponent - 1), base)


def _clamp(g: Graph, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else g.apply("max", x, min)
    return x if max is None else g.apply("min", x, max)


def _filled(g: Graph, like: Any, fill_value: float, dtype: torch.dtype | None = None, **_: Any) -> Any:
    """Selecting between the value and `like` gives it the type of `like`."""
    return _to(g, fill_value, dtype) if dtype else g.apply("select", True, fill_value, like)


def _logical(op: str) -> Callable[..., "Traced"]:
    return lambda g, *operands: g.apply(op, *[g.apply("to_bool", x) for x in operands])


def _plain(op: str, count: int) -> Callable[..., "Traced"]:
    return lambda g, *xs: g.apply(op, *xs) if len(xs) == count else _refuse(f"{op} with {len(xs)} arguments")


_RULES: dict[str, Callable[..., Any]] = {
    **{op: _plain(op, 2) for op in ("add", "sub", "mul", "lt", "le", "eq", "and", "or", "xor", "min", "max")},
    **{op: _plain(op, 1) for op in ("abs", "floor", "exp", "log", "tanh", "sqrt")},
    **{f"bitwise_{op}": _plain(op, 2) for op in ("and", "or", "xor")},
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor", "not")},
    **dict.fromkeys(("invert", "bitwise_not"), _plain("not", 1)),
    **dict.fromkeys(("div", "truediv", "true_divide"), _divide),
    **dict.fromkeys(("floordiv", "floor_divide"), _by_constant("floor_div")),
    **dict.fromkeys(("mod", "remainder"), _by_constant("mod")),
    **dict.fromkeys(("lshift", "bitwise_left_shift"), _by_constant("shift_left")),
    **dict.fromkeys(("rshift", "bitwise_right_shift"), _by_constant("shift_right")),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **dict.fromkeys(("to", "type", "type_as"), _to),
    **dict.fromkeys(("float", "double", "half", "bfloat16"), _plain("to_float", 1)),
    **dict.fromkeys(("int", "long"), _plain("to_int", 1)),
    **dict.fromkeys(("pos", "clone", "contiguous"), lambda _, x: x),
    "bool": _plain("to_bool", 1),
    "minimum": _plain("min", 2),
    "maximum": _plain("max", 2),
    "clamp_max": lambda g, x, most: g.apply("min", x, most),
    "where": _plain("select", 3),
    "where_method": lambda g, x, condition, other: g.apply("select", condition, x, other),
    "masked_fill": lambda g, x, hidden, value: g.apply("select", hidden, value, x),
    "gt": lambda g, a, b: g.apply("lt", b, a),
    "ge": lambda g, a, b: g.apply("le", b, a),
    "ne": lambda g, a, b: g.apply("not", g.apply("eq", a, b)),
    "neg": lambda g, x: g.apply("mul", x, _constant(g, -1)),
    "pow": _power,
    "square": lambda g, x: g.apply("mul", x, x),
    "ceil": lambda g, x: -g.apply("floor", -x),
    "sign": lambda g, x: g.apply("sub", g.apply("lt", _constant(g, 0), x), g.apply("lt", x, _constant(g, 0))),
    "relu": lambda g, x, inplace=False: g.apply("max", x, _constant(g, 0)),
    "reciprocal": lambda g, x: g.apply("div", _constant(g, 1), x),
    "rsqrt": lambda g, x: g.apply("div", _constant(g, 1), g.apply("sqrt", x)),
    "exp2": lambda g, x: g.apply("pow", _constant(g, 2), x),
    "log2": lambda g, x: g.apply("div", g.apply("log", x), _constant(g, math.log(2))),
    "sigmoid": lambda g, x: g.apply("div", _constant(g, 1), g.apply("add", g.apply("exp", -x), _constant(g, 1))),
    "full_like": _filled,
    "zeros_like": lambda g, x, **options: _filled(g, x, False, **options),
    "ones_like": lambda g, x, **options: _filled(g, x, True, **options),
    "new_zeros": lambda g, x, size=(), **options: _filled(g, x, False, **options),
    "new_ones": lambda g, x, size=(), **options: _filled(g, x, True, **options),
    "getitem": lambda g, tensor, index: g.load(tensor, _as_tuple(index)),
}


def _call(graph: Graph, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    word = name[2:-2] if name.startswith("__") else name
    if word not in _RULES and word[0] == "r" and word[1:] in _RULES:  # as in __rsub__
        word, arguments = word[1:], arguments[::-1]
    if word not in _RULES:
        _refuse(f"the operator {name}; docs/functions.md lists those that a function can use")
    return _RULES[word](graph, *arguments, **options)


def traced_among(arguments: tuple[Any, ...], options: dict[str, Any]) -> list["Traced"]:
    return [x for argument in (*arguments, *options.values()) for x in _as_tuple(argument) if isinstance(x, Traced)]


def _call_torch(graph: Graph, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return _call(graph, "where_method" if function is Tensor.where else function.__name__, arguments, options)


class TracingMode(TorchFunctionMode):
    """torch.compile does not offer a tensor's indexing or operators to a `Traced` operand, but it does to a mode."""

    def __torch_function__(self, func: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        traced = traced_among(args, kwargs or {})
        return _call_torch(traced[0].graph, func, args, kwargs or {}) if traced else func(*args, **kwargs or {})


class Traced:
    """One value of a function. It acts as a tensor of no axes."""

    __slots__ = ("graph", "node")
    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # so that a NumPy number leaves an operation to this class
    shape = torch.Size()

    def __init__(self, graph: Graph, node: int) -> None:
        self.graph, self.node = graph, node

    @property
    def device(self) -> torch.device:
        return self.graph.device

    @property
    def dtype(self) -> torch.dtype:
        statement = self.graph.statements[self.node]
        if statement not in ("s", "b", "h", "q", "k"):
            _refuse("the dtype of a computed value; name a dtype, or take that of an argument")
        return torch.float32 if statement == "s" else torch.int32

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        traced = traced_among(args, kwargs or {}) or _refuse(f"{func.__name__} of a list of traced values")
        return _call_torch(traced[0].graph, func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        name = "where_method" if name == "where" else name  # the method has another order than the function
        return lambda *arguments, **options: _call(self.graph, name, (self, *arguments), options)

    def __neg__(self) -> Any:
        return _RULES["neg"](self.graph, self)

    def __bool__(self) -> NoReturn:
        _refuse("`if`, `while`, `and`, `or`, `not`, `min` or `max` on a traced value; use torch.where, &, | and ~")

    def __index__(self) -> NoReturn:
        _refuse("a traced value as a Python number, as in range(q) or in a list's index; use a tensor")

    __float__ = __index__


def _method(word: str, is_reflected: bool) -> Callable[..., Any]:
    rule = _RULES[word]
    return (lambda b, a: rule(b.graph, a, b)) if is_reflected else (lambda a, *others: rule(a.graph, a, *others))


for _word in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(Traced, f"__{_word}__", _method(_word, False))
    setattr(Traced, f"__r{_word}__", _method(_word, True))
for _word in ("lt", "le", "gt", "ge", "eq", "ne", "abs", "invert", "pos"):
    setattr(Traced, f"__{_word}__", _method(_word, False))
