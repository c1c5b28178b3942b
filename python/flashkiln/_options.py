"""What a call asks for, beside its q, k and v."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _library as c

_FAR = 2**61  # beyond every length
DTYPES = {torch.float16: c.FP16, torch.bfloat16: c.BF16, torch.float32: c.FP32}


class Options(NamedTuple):
    """What a plan depends on, beside the tensors' shapes."""

    heads_first: bool = False  # [batch, head, token, channel] rather than [batch, token, head, channel]
    diagonal: str = "top_left"
    left: int | None = None  # keys that a query sees before its position, or None for all
    right: int | None = None  # and after it; 0 is causal
    scale: float | None = None
    lse: bool = False
    causal_offset: int = 0
    variant: str | None = None  # a name, or tags
    wide: bool = False  # the results are FP32
    batch_invariant: bool = False
    spare_sms: int = 0
    soft_cap: float = 0.0
    dropout: float = 0.0
    sequences: int | None = None  # of a packed batch, whose tensors have a batch of 1
    capacity: int | None = None  # of each sequence in a cache
    features: frozenset[str] = frozenset()  # the other switches of fk_problem that are on, and "custom"
    backward: bool = False
    accumulate: bool = False

    def with_on(self, **switches: bool) -> "Options":
        return self._replace(features=self.features | {name for name, is_on in switches.items() if is_on})


class Cache(NamedTuple):
    """Sequence b has the keys from left_pads[b] to before lengths[b] + added."""

    lengths: Tensor | None = None
    added: int = 0
    left_pads: Tensor | None = None
    page_table: Tensor | None = None


class Cells(NamedTuple):
    """A mask as the kernels read it."""

    data: Tensor
    batch: int
    heads: int


class Extras(NamedTuple):
    """The features' tensors, as the kernels read them."""

    q_starts: Tensor | None = None
    kv_starts: Tensor | None = None
    slopes: Tensor | None = None  # [batch, head]
    sinks: Tensor | None = None
    seed: Tensor | None = None
    valid_keys: Tensor | None = None  # [batch, word]
    positions: Tensor | None = None  # [batch, key]
    tree: Tensor | None = None  # [batch, query]
    bias: Tensor | None = None  # [batch, head, query, key], of which the first three may be 1
    cache: Cache | None = None
    cells: Cells | None = None


TENSOR_EXTRAS = Extras._fields.index("cache")


def dtype_code(dtype: torch.dtype) -> int:
    if dtype not in (torch.float16, torch.bfloat16):
        raise NotImplementedError(f"flashkiln: the dtype is {dtype}; it must be torch.float16 or torch.bfloat16")
    return DTYPES[dtype]


def axes(values: tuple[int, ...], options: Options) -> tuple[int, int, int, int]:
    """Sizes or strides, as batch, token, head and channel."""
    batch, second, third, channel = values
    return (batch, third, second, channel) if options.heads_first else (batch, second, third, channel)


def _bounded(offset: int | None) -> int:
    return _FAR if offset is None else max(-_FAR, min(offset, _FAR))


def _mask_fields(options: Options) -> dict[str, int]:
    left, right, offset = options.left, options.right, options.causal_offset
    is_custom = "custom" in options.features
    if left is None and right is None:
        return {"mask": c.MASK_CUSTOM if is_custom else c.MASK_NONE, "causal_offset": _bounded(offset)}
    if left is None and right is not None and not (right and options.features & {"alibi", "positions", "tree"}):
        return {"mask": c.MASK_CUSTOM_CAUSAL if is_custom else c.MASK_CAUSAL, "causal_offset": _bounded(offset + right)}
    if is_custom:
        raise NotImplementedError("flashkiln: a window is not supported beside a mask; put the window into the mask")
    sides = {"window_left": _bounded(left), "window_right": _bounded(right)}
    return {"mask": c.MASK_WINDOW, "causal_offset": _bounded(offset)} | sides


def _pass_of(options: Options) -> int:
    if options.backward:
        return c.BACKWARD
    return c.DECODE if options.variant and {"dec", "decode"} & set(options.variant.split("-")) else c.FORWARD


def problem_for(dtype: torch.dtype, options: Options, **fields: int) -> c.Problem:
    return c.Problem(
        variant=options.variant.encode() if options.variant else None,
        pass_=_pass_of(options),
        dtype=dtype_code(dtype),
        out_dtype=c.FP32 if options.wide else 0,
        diagonal=c.DIAGONALS[options.diagonal],
        batch_invariant=options.batch_invariant,
        spare_sms=options.spare_sms,
        packed=options.sequences is not None,
        cached=options.capacity is not None,
        soft_cap=bool(options.soft_cap),
        dropout=bool(options.dropout),
        accumulate=options.accumulate,
        **dict.fromkeys(options.features - {"custom"}, 1) | _mask_fields(options) | fields,
    )
