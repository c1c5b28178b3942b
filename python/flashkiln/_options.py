"""The records that hold what a call asks for besides q, k and v, and their translation to an fk_problem."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _library as c
from ._rows import RowLayout

_FAR = 2**61  # an offset beyond every sequence length
DTYPES = {torch.float16: c.FP16, torch.bfloat16: c.BF16, torch.float32: c.FP32}
BLOCKS = {c.MXFP8: 32, c.NVFP4: 16}  # the number of elements that share one scale byte
_STORED = {
    **{torch.float16: c.FP16, torch.bfloat16: c.BF16, torch.float8_e4m3fn: c.E4M3, torch.float8_e5m2: c.E5M2},
    **{torch.int8: c.INT8, torch.uint8: c.NVFP4, getattr(torch, "float4_e2m1fn_x2", torch.uint8): c.NVFP4},
}
# A call has a custom mask; and its layout came from `prepare_mask`, so that it may run as a custom mask instead.
_NO_SWITCHES = {"custom", "may_pack"}
_LAYOUT_FIELDS = ("block_queries", "block_keys", "layout_heads", "list_length")


class Options(NamedTuple):
    """Everything that a plan depends on, besides the tensors' shapes."""

    heads_first: bool = False  # [batch, head, token, channel] rather than [batch, token, head, channel]
    diagonal: str = "top_left"
    left: int | None = None  # keys that a query sees before its position, or None for all
    right: int | None = None  # keys that it sees after its position, or None for all; 0 is causal
    scale: float | None = None
    lse: bool = False
    causal_offset: int = 0
    variant: str | None = None  # a forced variant, by name or by tags
    wide: bool = False  # the results are FP32
    batch_invariant: bool = False
    spare_sms: int = 0
    soft_cap: float = 0.0
    dropout: float = 0.0
    sequences: int | None = None  # the number of sequences in a varlen batch, whose tensors have a batch of 1
    capacity: int | None = None  # the keys that each sequence of a KV cache has room for
    features: frozenset[str] = frozenset()  # the other switches of fk_problem that are on, and those of _NO_SWITCHES
    backward: bool = False
    accumulate: bool = False
    precision: tuple[int, int] | None = None  # the fk_dtypes to quantise Q and K to, and V to; 0 for none
    scaled: tuple[bool, ...] = (False, False, False)  # whether q, k and v have block scales
    half: torch.dtype | None = None  # the result's 16-bit dtype, where neither q nor v has 16 bits
    row_layout: RowLayout | None = None  # k and v are the bytes of scaled rows
    functions: str | None = None  # the text of the graph of a mask_mod and a score_mod
    layout: tuple[int, ...] | None = None  # the _LAYOUT_FIELDS of a block-sparse call

    def with_on(self, **switches: bool) -> "Options":
        return self._replace(features=self.features | {name for name, is_on in switches.items() if is_on})

    def for_gradients(self) -> "Options":
        """Return the options for autograd's backward. A forced variant and an FP32 result apply to the forward only."""
        return self._replace(variant=None, wide=False)


class Cache(NamedTuple):
    """Where a KV cache's keys are. Sequence b has the keys left_pads[b] : lengths[b] + added."""

    lengths: Tensor | None = None
    added: int = 0
    left_pads: Tensor | None = None
    page_table: Tensor | None = None


class Cells(NamedTuple):
    """A prepared mask as the kernels read it, in cells of 128 x 128 scores.

    A traced call cannot know the packed size, and a block-sparse layout needs no packing. There `data` is still the
    booleans, and `block` is the side of the square that each stands for. `block` is 0 once the mask is packed.
    """

    data: Tensor
    batch: int
    heads: int
    block: int = 0


class Scales(NamedTuple):
    """Dequantisation factors. Descales are [batch, KV head], and block scales are [batch, token, head, ...]."""

    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    q_scales: Tensor | None = None
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None
    tiled: bool = False


class Captured(NamedTuple):
    """The inputs of a mask_mod and a score_mod. Their graph names them t0, t1, ... and n0, n1, ..."""

    tensors: tuple[Tensor, ...] = ()
    numbers: tuple[float, ...] = ()


MAX_CAPTURED_TENSORS = 8


class Extras(NamedTuple):
    """The features' tensors, as the kernels read them."""

    q_starts: Tensor | None = None
    kv_starts: Tensor | None = None
    slopes: Tensor | None = None  # the ALiBi slopes, [batch, head]
    sinks: Tensor | None = None
    seed: Tensor | None = None
    valid_keys: Tensor | None = None  # [batch, word], one bit for each key
    positions: Tensor | None = None  # [batch, key]
    tree: Tensor | None = None  # [batch, query]
    bias: Tensor | None = None  # [batch, head, query, key], of which the first three may be 1
    q_v: Tensor | None = None  # the channels of each query that meet v
    indices: Tensor | None = None  # [batch, entry], where each query is an entry of the batch
    layout: Tensor | None = None  # [batch, head, block of queries, flag or entry], of which the first two may be 1
    layout_counts: Tensor | None = None  # [batch, head, block of queries]
    block_lengths: Tensor | None = None  # [batch, block of keys]
    cache: Cache | None = None
    cells: Cells | None = None
    scales: Scales | None = None
    captured: Captured | None = None

    def tensors(self) -> tuple[Tensor | None, ...]:
        """Return every tensor here, including those of the cache, the prepared mask, the scales and the functions."""
        cache = () if self.cache is None else (self.cache.lengths, self.cache.left_pads, self.cache.page_table)
        cells = () if self.cells is None else (self.cells.data,)
        own: Any = self[:TENSOR_EXTRAS]
        return *own, *cache, *cells, *(() if self.scales is None else self.scales[:6]), *self.captured_tensors()

    def captured_tensors(self) -> tuple[Tensor, ...]:
        return () if self.captured is None else self.captured.tensors


TENSOR_EXTRAS = Extras._fields.index("cache")


def stored_dtype(dtype: torch.dtype, has_scales: bool = False) -> int:
    """Return the fk_dtype of a Q, K or V tensor."""
    if dtype not in _STORED:
        known = (
            "torch.float16 or torch.bfloat16, or for low precision float8_e4m3fn, float8_e5m2, float4_e2m1fn_x2 or int8"
        )
        raise NotImplementedError(f"flashkiln: the dtype is {dtype}; it must be {known}")
    return c.MXFP8 if has_scales and _STORED[dtype] == c.E4M3 else _STORED[dtype]


def half_dtype(q: torch.dtype, v: torch.dtype, options: Options) -> torch.dtype:
    """Return the 16-bit dtype of the result and the bias."""
    return q if q.itemsize == 2 else v if v.itemsize == 2 else options.half or torch.bfloat16


def channel_steps(dtypes: tuple[torch.dtype, ...], options: Options) -> tuple[int, ...]:
    """Return the numbers that the head size of Q and K, and that of V, must be multiples of."""
    stored = map(stored_dtype, dtypes[1:], options.scaled[1:])
    multiplied = (max(pair) for pair in zip(stored, options.precision or (0, 0), strict=True))
    return tuple(32 if dtype in (*BLOCKS, c.INT4) else 16 if dtype >= c.E4M3 else 8 for dtype in multiplied)


def axes(values: tuple[int, ...], options: Options) -> tuple[int, int, int, int]:
    """Reorder a tensor's sizes or strides to (batch, token, head, channel)."""
    batch, second, third, channel = values
    return (batch, third, second, channel) if options.heads_first else (batch, second, third, channel)


def may_be_latent(head_dim: int, v_head_dim: int) -> bool:
    """Return whether there are kernels for a V that is the start of K, at these head sizes."""
    return head_dim > 256 and 0 < v_head_dim <= head_dim and v_head_dim % 128 == 0


def _bounded(offset: int | None) -> int:
    return _FAR if offset is None else max(-_FAR, min(offset, _FAR))


def _mask_fields(options: Options) -> dict[str, int]:
    left, right, offset = options.left, options.right, options.causal_offset
    is_custom = "custom" in options.features
    if left is None and right is None:
        return {"mask": c.MASK_CUSTOM if is_custom else c.MASK_NONE, "causal_offset": _bounded(offset)}
    reads_position = options.functions is not None or options.features & {"alibi", "positions", "tree"}
    if left is None and right is not None and not (right and reads_position):
        return {"mask": c.MASK_CUSTOM_CAUSAL if is_custom else c.MASK_CAUSAL, "causal_offset": _bounded(offset + right)}
    if is_custom:
        raise NotImplementedError("flashkiln: a window is not supported beside a mask; put the window into the mask")
    sides = {"window_left": _bounded(left), "window_right": _bounded(right)}
    return {"mask": c.MASK_WINDOW, "causal_offset": _bounded(offset)} | sides


def _pass_of(options: Options) -> int:
    if options.backward:
        return c.BACKWARD
    return c.DECODE if options.variant and {"dec", "decode"} & set(options.variant.split("-")) else c.FORWARD


def problem_for(dtypes: tuple[torch.dtype, ...], options: Options, **fields: int) -> c.Problem:
    q, k, v = map(stored_dtype, dtypes, options.scaled)
    precision, v_precision = (part or q for part in options.precision or (0, 0))
    return c.Problem(
        variant=options.variant.encode() if options.variant else None,
        pass_=_pass_of(options),
        dtype=q,
        k_dtype=k,
        v_dtype=v,
        precision=precision,
        v_precision=v_precision,
        out_dtype=c.FP32 if options.wide else DTYPES[half_dtype(dtypes[0], dtypes[2], options)],
        diagonal=c.DIAGONALS[options.diagonal],
        batch_invariant=options.batch_invariant,
        spare_sms=options.spare_sms,
        packed=options.sequences is not None,
        cached=options.capacity is not None,
        scaled_rows=options.row_layout is not None,
        soft_cap=bool(options.soft_cap),
        dropout=bool(options.dropout),
        accumulate=options.accumulate,
        functions=0 if options.functions is None else c.define_functions(options.functions),
        **dict(zip(_LAYOUT_FIELDS, options.layout or (), strict=False)),
        **dict.fromkeys(options.features - _NO_SWITCHES, 1) | _mask_fields(options) | fields,
    )
