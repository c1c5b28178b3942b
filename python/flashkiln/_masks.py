"""Packs boolean masks into the bits that the kernels read."""

import operator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from . import _library as c
from ._dispatch import is_watched
from ._helpers import adjacent, check_devices, check_tensors, helper_plan, rows_of, run_helper
from ._options import Cells, Extras, Options, axes


def is_causal_bias(mask: object) -> bool:
    """Whether `mask` is a torch.nn.attention.bias.CausalBias. That module is too slow to import just for this test."""
    return type(mask) is not Tensor and hasattr(mask, "seq_len_kv") and hasattr(mask, "variant")


def check_mask_type(name: str, mask: object) -> None:
    if is_causal_bias(mask):  # a CausalBias is a tensor whose elements mean nothing
        raise NotImplementedError(f"flashkiln: {name} is a CausalBias; pass causal=True and a diagonal instead")
    if not isinstance(mask, Tensor) and (callable(mask) or hasattr(mask, "mask_mod")):
        kind, taker = ("a function", "mask_mod or score_mod") if callable(mask) else ("a BlockMask", "flex_attention")
        raise NotImplementedError(f"flashkiln: {name} is {kind}; it must be a tensor, so pass it to {taker}")
    check_tensors(**{name: mask})


def pack_bits(flags: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    """Pack the last axis of a boolean tensor into words of `dtype`, the lowest bit first."""
    check_tensors(flags=flags)
    if flags.dtype != torch.bool or not flags.dim() or dtype not in (torch.int32, torch.int64):
        given = f"{tuple(flags.shape)}, {flags.dtype} into {dtype}"
        raise ValueError(f"flashkiln: cannot pack {given}; it takes booleans, into int32 or int64")
    width = 8 * dtype.itemsize
    groups = pad(flags, (0, -flags.size(-1) % width)).unflatten(-1, ((flags.size(-1) + width - 1) // width, width))
    return (groups.to(dtype) << torch.arange(width, dtype=dtype, device=flags.device)).sum(-1, dtype=dtype)


def packed_cells(cells: Cells, q_len: int, kv_len: int) -> Cells:
    source, block = cells.data, cells.block
    if not block:
        return cells
    batch, heads = source.shape[:2]
    source = adjacent(source.expand(-1, -1, -(-q_len // block), -(-kv_len // block)))
    sizes = {"batch": batch, "q_len": q_len, "kv_len": kv_len}
    plan = helper_plan(source.device, pass_=c.PREPARE_MASK, heads=heads or 1, mask_block=block, **sizes)
    data = source.new_empty(plan.workspace_bytes, dtype=torch.uint8)
    if heads:
        buffers = {"mask_source": rows_of(source.transpose(1, 2)), "workspace": data.data_ptr()}
        run_helper(plan, source.device, workspace_bytes=data.numel(), **buffers, **sizes)
    return Cells(data, batch, heads or 1)


def as_custom_mask(q: Tensor, k: Tensor, options: Options, extras: Extras) -> tuple[Options, Extras]:
    """Pack a layout from `prepare_mask`, for a program that has only the kernels of custom masks."""
    assert options.layout is not None
    assert extras.layout is not None
    source = Cells(extras.layout, extras.layout.size(0), extras.layout.size(1), options.layout[0])
    cells = packed_cells(source, axes(q.shape, options)[1], axes(k.shape, options)[1])
    options = options._replace(features=options.features - {"block_sparse", "may_pack"}, layout=None)
    return options.with_on(custom=True), extras._replace(layout=None, cells=cells)


def _prepare_cells(source: Tensor, block: int, q_len: int, kv_len: int) -> Cells:
    """Pack the mask now, or keep a private copy of the booleans.

    The block-sparse kernels read a layout's booleans as they are, and in a watched call each operator packs them.
    """
    if block % 64 == 0 or is_watched(source):
        return Cells(source if is_compiling() else source.clone(), source.size(0), source.size(1), block)
    return packed_cells(Cells(source, source.size(0), source.size(1), block), q_len, kv_len)


@dataclass(frozen=True, eq=False)
class PreparedMask:
    """What `prepare_mask` returns. `shape` is [batch, head, query, key]; an axis of 1 broadcasts."""

    shape: tuple[int, int, int, int]
    device: torch.device
    _packed: Cells | Tensor  # the packed mask, or valid-key bits [batch, word] if it depends only on batch and key
    _source: Tensor | None  # the booleans, kept if a query or key axis of 1 may have to broadcast

    def _for_call(self, batch: int, heads: int, q_len: int, kv_len: int) -> Cells | Tensor:
        own_batch, own_heads, rows, columns = self.shape
        if isinstance(self._packed, Tensor) or self._source is not None:
            rows, columns = q_len if rows == 1 else rows, kv_len if columns == 1 else columns
        if own_batch not in (1, batch) or heads % max(own_heads, 1) or (rows, columns) != (q_len, kv_len):
            wanted = (batch, heads, q_len, kv_len)
            raise ValueError(f"flashkiln: the mask has shape {self.shape}, which does not broadcast to {wanted}")
        if self._source is not None and self.shape[2:] != (q_len, kv_len):
            return _prepare_cells(self._source, 1, q_len, kv_len)
        if isinstance(self._packed, Cells) and self._packed.block % 64:
            return _prepare_cells(self._packed.data, self._packed.block, q_len, kv_len)
        return self._packed


def prepare_mask(mask: Tensor, *, block: int = 1, lengths: tuple[int, int] | None = None) -> PreparedMask:
    """Pack a boolean mask into bits, and find the tiles that it wholly hides or shows. The result can be reused.

    Args:
        mask: [batch, head, query, key], true where the key is visible. Leading axes may be left out, and any axis may
            be 1. Its number of heads must divide that of q.
        block: makes this a block mask, in which each element stands for a square of this many queries and keys. With a
            multiple of 64, it runs as a `BlockLayout` of a copy of the booleans.
        lengths: the numbers of queries and keys, if the last squares are cut short.
    """
    check_mask_type("the mask", mask)
    if isinstance(block, tuple | list):
        raise NotImplementedError(f"flashkiln: block is {block}; blocks are square, so it must be one whole number")
    if not hasattr(block, "__index__"):
        raise ValueError(f"flashkiln: block is {block!r}; it must be a whole number")
    block = operator.index(block)
    if mask.dtype != torch.bool or mask.dim() > 4 or block < 1:
        given = f"{tuple(mask.shape)}, {mask.dtype}, with block {block}"
        raise ValueError(
            f"flashkiln: the mask is {given}; it must be boolean, with at most 4 axes and a positive block"
        )
    device = check_devices(mask=mask)
    mask = mask[(None,) * (4 - mask.dim())]
    q_len, kv_len = lengths or (block * mask.size(2), block * mask.size(3))
    if any(size not in (1, -(-n // block)) or n < 0 for size, n in zip(mask.shape[2:], (q_len, kv_len), strict=True)):
        raise ValueError(f"flashkiln: lengths is {lengths}, which {tuple(mask.shape[2:])} blocks of {block} do not fit")
    shape = (mask.size(0), mask.size(1), q_len, kv_len)
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])]  # a broadcast axis is packed once
    if block == 1 and mask.shape[1:] == (1, 1, kv_len) and kv_len > 1:
        return PreparedMask(shape, device, pack_bits(mask[:, 0, 0]), None)
    is_open = block == 1 and 1 in (q_len, kv_len)
    return PreparedMask(shape, device, _prepare_cells(mask, block, q_len, kv_len), mask.clone() if is_open else None)
